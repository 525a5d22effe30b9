"""Chooses the column that holds the time, and the one that gives it a date."""

from __future__ import annotations

import re
from collections.abc import Collection

import pandas as pd

from guard_telemetry.inputs.names import Column, words_of
from guard_telemetry.inputs.table import Found, Table
from guard_telemetry.inputs.times import Spelling, known_unit_s, spelling_of

_YEAR = re.compile(r"(?<![\w:])20\d\d(?![\w:])")
_DIGITS_OF_A_DATE = re.compile(r"20\d\d[01]\d[0-3]\d")


def choose_times(
    table: Table, found: Found, vague_names: Collection[str]
) -> tuple[Column | None, Column | None]:
    """The time, and its date if it is a time of day. A date gives itself away under any name."""
    row, named_dates = table.first_row, found.get("date", [])
    columns = [Column(at, None, None, "", name) for at, name in enumerate(table.names)]
    columns = [column for column in columns if column.name != "_"]
    dates = [column for column in columns if _is_date(row[column.place])]
    stamps = [column for column in dates if ":" in row[column.place]]
    if not (named := found.get("time", []) + named_dates or stamps):
        return None, None
    time = named[0]
    if time.known_as in vague_names and named_dates and ":" in row[named_dates[0].place]:
        return named_dates[0], None
    if _is_date(row[time.place]) and ":" not in row[time.place]:
        clocks = named + _called(columns, "time", "hour", "clock")
        return next(((c, time) for c in clocks if _is_clock(table, c)), (time, None))
    days = [column for column in _called(columns, "date", "day") if ":" not in row[column.place]]
    if _is_clock(table, time):
        for date in named_dates + [day for day in days if day in dates]:
            if date.place != time.place:
                return time, date
    lacks_date = _is_clock(table, time) or not is_stamp(table, time)
    if lacks_date and days and days[0].place != time.place:
        table.note(
            f"{days[0].name!r} was not read as the date of {time.name!r}: if the file spans days, "
            "write its times like 2026-01-31 12:00:00"
        )
    return time, None


def is_stamp(table: Table, column: Column) -> bool:
    """Whether it holds moments, and not some count of seconds."""
    cell = table.first_row[column.place]
    return ":" in cell or bool(known_unit_s(pd.to_numeric(cell, errors="coerce"), None))


def _is_date(cell: str) -> bool:
    is_spelled_out = _YEAR.search(cell) and spelling_of([cell]) is Spelling.DATE
    return bool(is_spelled_out or _DIGITS_OF_A_DATE.fullmatch(cell))


def _is_clock(table: Table, column: Column) -> bool:
    return spelling_of(table.first_cells(column)) is Spelling.CLOCK


def _called(columns: list[Column], *words: str) -> list[Column]:
    return [column for column in columns if set(words).intersection(words_of(column.name))]
