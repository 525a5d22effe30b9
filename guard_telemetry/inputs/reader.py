"""Opens a power log or a trace as a table, in whichever form it is."""

from __future__ import annotations

import re

from guard_telemetry.errors import InputError
from guard_telemetry.inputs import layout
from guard_telemetry.inputs.delimited import DelimitedTable
from guard_telemetry.inputs.lines import Block, Lines
from guard_telemetry.inputs.names import listed
from guard_telemetry.inputs.records import RecordTable, parse_json
from guard_telemetry.inputs.table import BLANK, COMMENT, Subject, Table

_CONTROL = re.compile("[\x01-\x07\x0e-\x19]")
_DOCKERS_LOG = '{"log":'  # which wraps each line of a program's output


def open_table(path: str, subject: Subject, columns: list[str] | None = None) -> Table:
    """`columns` names each column in order, in place of any header."""
    if columns and not subject.find_columns(columns):
        raise InputError(
            f"--columns names nothing that can be read; write it as in --columns {subject.example}"
        )
    lines = Lines(path, subject.max_rows, subject.max_line_chars)
    table = _find_table(lines, _first_block(lines, subject), subject, columns)
    if not table.labels:
        raise table.no_rows() if table.skipped_rows else _no_columns(lines, subject, [])
    if columns:
        table.rename(columns)
    if not subject.find_columns(table.names):
        raise _no_columns(lines, subject, table.labels)
    return table


def _find_table(lines: Lines, block: Block, subject: Subject, columns: list[str] | None) -> Table:
    head = block.head
    first = next((line for line in head if not COMMENT.match(line)), "")
    if re.match(r"\s*\[\s*(\{|$)", first):
        problem = "this is a JSON array: make JSON lines of it with jq -c '.[]'"
        raise lines.error(block.first_number, problem)
    # A table's title may be a line of JSON, and a script may print a line or two before its JSON.
    objects = [place for place, line in enumerate(head) if line.lstrip().startswith("{")]
    others = ["" if place in objects else line for place, line in enumerate(head)]
    header = layout.find_header(others, subject)
    if header and len(header.names) > 1 and layout.has_rows(others, header):
        cells = header.split(head[header.first_row])
        if columns and len(cells) == len(columns) > len(header.names) and cells[-1]:
            header = header._replace(names=columns)  # as when a logger's times hold a comma
        return DelimitedTable(lines, subject, block, header)
    is_json = first.lstrip().startswith("{") or 2 * len(objects) > len(head)
    if not is_json or first.startswith(_DOCKERS_LOG):
        for pattern, parse in subject.tools.items():
            if pattern.search(block.text):
                return RecordTable(lines, subject, block, parse)
    if is_json:
        return RecordTable(lines, subject, block.after(objects[0]), parse_json)
    rows = layout.find_rows(head, len(columns) if columns else None)
    if columns and rows:
        return DelimitedTable(lines, subject, block, rows)
    if rows and (names := subject.default_names(rows.split(first))):
        table = DelimitedTable(lines, subject, block, rows)
        table.rename(names)
        return table
    if header:
        return DelimitedTable(lines, subject, block, header)
    if unknown := layout.find_unknown_header(head):
        raise _no_columns(lines, subject, unknown.names)
    if rows and layout.is_mostly_numbers(rows.split(first)) and not lines.zeros_at:
        raise InputError(
            f"{lines.source} has no header; name its columns in order, as in "
            f"--columns {subject.example}"
        )
    raise _no_columns(lines, subject, [])


def _first_block(lines: Lines, subject: Subject) -> Block:
    """From its first line that holds something."""
    block = next(lines, Block(1, ""))
    # Among enough random bytes, some line passes for a header and some for rows.
    is_binary = lines.zeros_at and len(_CONTROL.findall(block.text[:2000])) >= 10
    if not is_binary and (blank := BLANK.match(block.text)) and blank.end() < len(block.text):
        return block.after(blank[0].count("\n"))
    if lines.zeros_at:
        raise _no_columns(lines, subject, [])
    raise InputError(f"{lines.source} is empty: it holds no {subject.row_noun}")


def _no_columns(lines: Lines, subject: Subject, names: list[str]) -> InputError:
    if lines.zeros_at and not names:
        problem = f"this is not a text {subject.noun}: save it as CSV or JSON lines"
        return lines.error(lines.zeros_at, problem)
    found = f"; its columns are {listed(names)!r}" if names else ""
    return lines.error(
        1, f"{subject.lacks}{found}; name them in order, as in --columns {subject.example}"
    )
