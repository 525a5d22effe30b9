"""Detects the format of a power log or a trace, and opens it as a table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.cells import time_format_of
from guard_telemetry.inputs.delimited import (
    DelimitedTable,
    find_header,
    find_rows,
    has_rows,
    is_mostly_numbers,
)
from guard_telemetry.inputs.names import listed
from guard_telemetry.inputs.records import DEEPEST_KEY, RecordTable, parse_indented_json, parse_json
from guard_telemetry.inputs.table import BLANK, COMMENT, JSON_STARTS, Block, Lines, Schema, Table

_CONTROL = re.compile("[\x01-\x07\x0e-\x19]")
_DOCKERS_LOG = '{"log":'  # which wraps each line of a program's output
_NOT_READ = {
    r"RAM \d+/\d+MB \(lfb": "tegrastats' output, which is not read: save time and power as CSV",
    r"# TYPE \S+ gauge": "one scrape of /metrics, with no history: save Prometheus's query_range",
    r"ROCm System Management": "rocm-smi's output, which is not read: save time and power as CSV",
    r"Serving Benchmark Result": "a benchmark's summary: save each request with --save-detailed",
    r"^Metric,avg,": "a benchmark's summary: give AIPerf's profile_export.jsonl",
    r"^<!(DOCTYPE|doctype) html": "a web page: download the raw file",
}


def open_table(path: str, schema: Schema, columns: list[str] | None = None) -> Table:
    """`columns` names each column in order, in place of any header."""
    if columns and not schema.find_columns(columns):
        raise InputError(
            f"--columns names nothing that can be read; write it as in --columns {schema.example}"
        )
    lines = Lines(path, schema.max_rows, schema.max_line_chars)
    table = _find_table(lines, _first_block(lines, schema), schema, columns)
    if not table.labels:
        raise table.no_rows() if table.skipped_rows else _no_columns(lines, schema)
    if columns:
        table.rename(columns)
    if not schema.find_columns(table.names):
        raise _no_columns(lines, schema, table.labels, table.first_row)
    return table


def _find_table(lines: Lines, block: Block, schema: Schema, columns: list[str] | None) -> Table:
    head = block.head
    first = next((line for line in head if not COMMENT.match(line)), "")
    if re.match(r"\s*\[\s*(\{|$)", first):
        problem = "this is a JSON array: make JSON lines of it with jq -c '.[]'"
        raise lines.error(block.first_number, problem)
    if first.rstrip() == "{":
        block = block.after(head.index(first))
        return RecordTable(lines, schema, block, partial(parse_indented_json, schema))
    # A table's title may be a line of JSON, and a script may print a line or two before its JSON.
    objects = [place for place, line in enumerate(head) if line.lstrip().startswith(JSON_STARTS)]
    others = ["" if place in objects else line for place, line in enumerate(head)]
    header = find_header(others, schema)
    if header and len(header.names) > 1 and has_rows(others, header):
        cells = header.split(head[header.first_row])
        if columns and len(cells) == len(columns) > len(header.names) and cells[-1]:
            header = header._replace(names=columns)  # as when a logger's times hold a comma
        return DelimitedTable(lines, schema, block, header)
    is_json = first.lstrip().startswith(JSON_STARTS) or 2 * len(objects) > len(head)
    if not is_json or first.startswith(_DOCKERS_LOG):
        for pattern, parse in schema.tools.items():
            if pattern.search(block.text):
                return RecordTable(lines, schema, block, parse)
    if is_json:
        return RecordTable(lines, schema, block.after(objects[0]), partial(parse_json, schema))
    for known, what in _NOT_READ.items():
        if re.search(known, block.text[:100_000]):
            raise InputError(f"{lines.source} is {what}")
    rows = find_rows(head, len(columns) if columns else None)
    if columns and rows:
        return DelimitedTable(lines, schema, block, rows)
    cells = rows.split(first) if rows else []
    usual = ["time", "input", "output"][: len(cells)]  # the usual columns of a trace
    if rows and len(cells) in (1, 3) and schema.find_columns(usual) and time_format_of(cells[:1]):
        return DelimitedTable(lines, schema, block, rows._replace(names=usual))
    if header:
        return DelimitedTable(lines, schema, block, header)
    words = cells if cells[1:] else first.split()
    if (rows := find_rows(head, max(len(words), 2))) and rows.first_row and rows.names[1:]:
        below = [cell for line in head[rows.first_row :] for cell in rows.split(line)]
        raise _no_columns(lines, schema, rows.names, below)
    numbers = [cell for cell in words if ":" not in cell]
    if is_mostly_numbers(cells) and _can_be_named(numbers) and not lines.zeros_at:
        remedy = f"name its columns in order, as in --columns {schema.example}"
        raise InputError(f"{lines.source} has no header; {remedy}")
    raise _no_columns(lines, schema)


def _first_block(lines: Lines, schema: Schema) -> Block:
    """The first block, without its leading blank lines."""
    block = next(lines.blocks, Block(1, ""))
    # Among enough random bytes, some line passes for a header and some for rows.
    is_binary = lines.zeros_at and len(_CONTROL.findall(block.text[:2000])) >= 10
    if not is_binary and (blank := BLANK.match(block.text)) and blank.end() < len(block.text):
        return block.after(blank[0].count("\n"))
    if lines.zeros_at:
        raise _no_columns(lines, schema)
    raise InputError(f"{lines.source} is empty: it holds no {schema.row_noun}")


def _no_columns(
    lines: Lines, schema: Schema, names: Sequence[str] = (), row: Sequence[str] = ()
) -> InputError:
    if lines.zeros_at and not names:
        return lines.error(lines.zeros_at, "this is not a text file: save it as CSV or JSON lines")
    found = f"; its columns are {listed(names)!r}" if names else ""
    remedy = f"give a table with columns such as {schema.example}"
    if any(cell.startswith("{'") for cell in row):
        remedy = f"JSON is read only {DEEPEST_KEY} levels deep, so flatten it"
    elif _can_be_named(row):
        remedy = f"name them in order, as in --columns {schema.example}"
    return lines.error(1, f"{schema.no_columns_message}{found}; {remedy}")


def _can_be_named(row: Sequence[str]) -> bool:
    """Whether --columns can help: some cell holds a number or a time, and little else."""
    return any(re.fullmatch(r"\W?\d[\d\s.,:/TZe+-]*\D{0,5}", cell) for cell in row)
