"""Reads a request trace: JSON lines, a CSV table or a web server's access log."""

from __future__ import annotations

import csv
import itertools
import json
import re
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TextIO

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.text import open_text
from guard_telemetry.replay.cells import UNITS_S, CellError, is_time, read_counts, read_times
from guard_telemetry.replay.columns import find_columns
from guard_telemetry.replay.records import Request

MAX_REQUESTS = 5_000_000
MAX_LINE_CHARS = 1_000_000
MAX_SPAN_S = 400 * 86400
_MAX_TITLE_LINES = 30

_COMMENT = re.compile(r"//|```|#(?![A-Z/0]+[!?]|N/A|#+[,;\t\n])")  # not a spreadsheet's #DIV/0!
_LOG_TIME = re.compile(r"\[(\d\d/[A-Za-z]{3}/\d{4}:[\d:.]+(?: [+-]\d{4})?)\]")

_Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class ReadOptions:
    """What a file may leave unsaid. The lengths are for a trace that has none."""

    input_tokens: int = 1000
    output_tokens: int = 250
    time_unit: str | None = None
    decimal: str | None = None
    date_order: str | None = None


@dataclass(frozen=True)
class Trace:
    """Requests in order of arrival and numbered so, with what had to be assumed about them."""

    requests: list[Request]
    notes: list[str]


@dataclass
class _Table:
    lines: array[int] = field(default_factory=lambda: array("L"))
    times: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    hash_ids: list[tuple[int, ...]] = field(default_factory=list)
    unit: str | None = None
    decimal: str | None = None


class _LineError(ValueError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def read_trace(path: str, options: ReadOptions | None = None) -> Trace:
    try:
        with open_text(path) as file:
            table = _read_table(_lines(file))
        if not table.times:
            raise InputError(f"{path} holds no request: give a trace with a row for each")
        try:
            return _trace(table, options or ReadOptions())
        except CellError as error:
            raise _LineError(table.lines[error.row], str(error)) from None
    except _LineError as error:
        raise InputError(f"{path}, {error}") from None


def _lines(file: TextIO) -> _Lines:
    """The numbered lines that hold something."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), 1):
        if len(line) == MAX_LINE_CHARS or "\0" in line:
            raise _LineError(number, "this is not a text trace: save it as CSV or JSON lines")
        if number > MAX_REQUESTS + _MAX_TITLE_LINES:
            raise _LineError(number, f"the limit is {MAX_REQUESTS:,} requests: split the trace")
        if _COMMENT.match(line):
            if number == 1 and "," in line and find_columns(_names(line, ",")):
                yield number, line  # a header, as numpy writes it
        elif line.strip(' \t\n,;|"\x1a\xa0'):
            yield number, line.lstrip("\ufeff")


def _read_table(lines: _Lines) -> _Table:
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    if not head:
        return _Table()
    if head[0][1].lstrip().startswith("{"):
        return _read_json(itertools.chain(head, lines))
    if re.match(r"\s*\[\s*(\{|$)", head[0][1]):
        raise _LineError(head[0][0], "this is a JSON array: make JSON lines of it with jq -c '.[]'")
    if (log_time := _LOG_TIME.search(head[0][1])) and log_time[0] != head[0][1].strip():
        return _read_access_log(itertools.chain(head, lines))
    for place, (_, line) in enumerate(head):
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            names, rest = _names(line, delimiter), head[place + 1 :]
            # Of two lines in a row that name a time, the first is a title.
            if find_columns(names) and not (rest and find_columns(_names(rest[0][1], delimiter))):
                return _read_csv(itertools.chain(rest, lines), delimiter, names)
            is_whole = len(names) == 3 or not any(mark in line for mark in ",;\t|")
            if place == 0 and is_whole and is_time(names[0]):
                names = ["time", "input", "output"][: len(names)]
                return _read_csv(itertools.chain(head, lines), delimiter, names)
    raise _LineError(
        head[0][0],
        "found no column of arrival times: start the file with a header such as "
        "timestamp,input_tokens,output_tokens",
    )


def _names(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in line.replace('"', "").split(delimiter)]


def _read_csv(lines: _Lines, delimiter: str, names: list[str]) -> _Table:
    columns = find_columns(names)
    assert columns is not None
    time_at, unit, date_at, input_at, output_at, hashes_at = columns
    # Beside a comma that separates cells, only a point can be the decimal mark.
    table = _Table(unit=unit, decimal="." if delimiter == "," and len(names) > 1 else None)
    number, width = 0, len(names)

    def texts() -> Iterator[str]:
        nonlocal number
        for number, line in lines:  # noqa: B007 - names the row that the csv module reads
            yield line

    try:
        for row in csv.reader(texts(), delimiter=delimiter if width > 1 else "\x1f", strict=True):
            if (len(row) < width and any(names[len(row) :])) or any(map(str.strip, row[width:])):
                raise _LineError(number, f"it has {len(row)} cells, not {width}: mend or remove it")
            time = row[time_at].strip()
            if time == names[time_at]:  # the header again, where two files were joined
                continue
            table.lines.append(number)
            table.times.append(time if date_at is None else _dated(row[date_at], time))
            if input_at is not None:
                table.inputs.append(sys.intern(row[input_at].strip()))
            if output_at is not None:
                table.outputs.append(sys.intern(row[output_at].strip()))
            if hashes_at is not None:
                table.hash_ids.append(tuple(map(hash, re.findall(r"[\w-]+", row[hashes_at]))))
    except csv.Error as error:
        raise _LineError(number, f"this is not CSV ({error}): check its quotes") from None
    return table


def _dated(date: str, time: str) -> str:
    return f"{date.strip()} {time}" if ":" in time[:3] else time


def _read_json(lines: _Lines) -> _Table:
    table = _Table(decimal=".")
    columns: list[tuple[str, list[str]]] = []
    for number, line in lines:
        try:
            row = json.loads(line)
            if not columns:
                names = list(row)
                if not (found := find_columns(names)):
                    raise KeyError("timestamp")
                table.unit, places = found.unit, (found.time, found.input, found.output)
                lists = (table.times, table.inputs, table.outputs)
                columns = [
                    (names[n], c) for n, c in zip(places, lists, strict=True) if n is not None
                ]
            for name, cells in columns:
                cells.append(str(row[name]).strip())
            hash_ids = row.get("hash_ids") or []
            if not isinstance(hash_ids, list):
                raise TypeError
            hash(ids := tuple(hash_ids))
        except KeyError as error:
            raise _LineError(number, f"it has no {error}: mend or remove it") from None
        except (ValueError, TypeError, RecursionError):
            raise _LineError(
                number,
                'expected a whole request on one line, as in {"timestamp": 0, "hash_ids": [1]}',
            ) from None
        table.hash_ids.append(ids)
        table.lines.append(number)
    return table


def _read_access_log(lines: _Lines) -> _Table:
    table = _Table()
    for number, line in lines:
        if not (match := _LOG_TIME.search(line)):
            raise _LineError(number, "it has no [day/month/year:time]: mend or remove it")
        table.lines.append(number)
        table.times.append(match[1])
    return table


def _trace(table: _Table, options: ReadOptions) -> Trace:
    decimal, notes = options.decimal or table.decimal, []
    times, are_numbers = read_times(table.times, decimal, options.date_order)
    first, last = min(times), max(times)
    unit = "s"
    if are_numbers:
        stated = options.time_unit or _unix_unit(first) or table.unit
        unit = stated or "s"
        if not stated:
            notes.append("Arrival times are read as seconds; --time-unit says otherwise.")
    if (last - first) * UNITS_S[unit] > MAX_SPAN_S:
        middle = sorted(times)[len(times) // 2]
        row = times.index(first if middle - first > last - middle else last)
        raise CellError(
            row,
            f"{table.times[row]!r} makes the trace over 400 days long: check it and --time-unit",
        )
    if not are_numbers and len(times) >= 20 and not any(time % 60 for time in times):
        notes.append("The times have no seconds, which makes gaps that the traffic did not have.")
    lengths = []
    for cells, side, default in (
        (table.inputs, "input", options.input_tokens),
        (table.outputs, "output", options.output_tokens),
    ):
        lengths.append(read_counts(cells, decimal) if cells else [default] * len(times))
        if not cells:
            notes.append(f"The trace has no {side} lengths: each is {default} (--{side}-tokens).")
    (inputs, outputs), unit_s = lengths, UNITS_S[unit]
    hash_ids = table.hash_ids or [()] * len(times)
    requests = [
        Request(n, (times[row] - first) * unit_s, inputs[row], outputs[row], hash_ids[row])
        for n, row in enumerate(sorted(range(len(times)), key=times.__getitem__))
    ]
    return Trace(requests, notes)


def _unix_unit(value: float) -> str | None:
    """The unit in which `value` is a Unix time between 2001 and 2096."""
    return next((u for u in ("s", "ms", "us", "ns") if 1e9 <= value * UNITS_S[u] < 4e9), None)
