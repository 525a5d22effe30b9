"""Turns a column of a trace into numbers, however a spreadsheet or a log spelled them.

`1,234` and `01/02/2024` each have two readings. The whole column decides between them, and where it
cannot, the user is asked.
"""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from datetime import datetime, timezone
from functools import partial

MAX_TOKENS = 100_000_000
UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}

_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?\s*(?P<half>[ap]m)?"
    r"\s*(?:z|utc|gmt)?\s*(?:(?P<sign>[+-])(?P<zone_h>\d\d):?(?P<zone_min>\d\d)?)?"
)
_DATE = r"(?P<a>\d{1,4}|[a-z]{3,9})[-/. ]+(?P<b>\d\d?|[a-z]{3,9})[-/., ]+(?P<c>\d{1,4})"
_MOMENT = re.compile(rf"\[?(?:[a-z]{{3}}, )?{_DATE}(?:[t :,_]+{_CLOCK})?\]?")
_TIME_OF_DAY = re.compile(r"(\d+):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:_\d{3})+(?:\.\d*)?")
_MARKS = {
    ".": str.maketrans(dict.fromkeys(",' \u2019", "_")),
    ",": str.maketrans({**dict.fromkeys(".' \u2019", "_"), ",": "."}),
}


class CellError(ValueError):
    def __init__(self, row: int, problem: str) -> None:
        super().__init__(problem)
        self.row = row


def read_counts(cells: Sequence[str], decimal: str | None) -> list[int]:
    """`decimal` is the decimal mark, where that is known."""
    try:
        counts = list(map(int, cells))
        if min(counts) >= 0 and max(counts) <= MAX_TOKENS:
            return counts
    except ValueError:
        pass
    readings = [partial(_count, decimal=mark) for mark in decimal or ".,"]
    expected = f"a whole number of tokens from 0 to {MAX_TOKENS:,}"
    return list(map(int, _read(cells, readings, expected, "--decimal")))


def read_times(
    cells: Sequence[str], decimal: str | None, date_order: str | None
) -> tuple[list[float], bool]:
    """The column's values, and whether they are bare numbers, whose unit is yet to be applied."""
    first = cells[0].lower()
    if _TIME_OF_DAY.fullmatch(first):
        return _past_midnight(_read(cells, [_time_of_day], "a time like the first row's")), False
    if moment := _MOMENT.fullmatch(first):
        is_plain = len(moment["a"]) > 2 or moment["b"].isalpha() or "." in first[:3]
        orders = [date_order] if date_order else ["dmy"] if is_plain else ["dmy", "mdy"]
        readings = [partial(_moment, order=order) for order in orders]
        expected = "a date and time like the first row's"
        return _read(cells, readings, expected, "--date-order", relative=True), False
    expected = "a number, or a date and time such as 2025-01-31 09:00:00.250"
    readings = [partial(_number, decimal=mark) for mark in decimal or ".,"]
    return _read(cells, readings, expected, "--decimal"), True


def is_time(cell: str) -> bool:
    try:
        read_times([cell], None, "dmy")
    except CellError as error:
        return "two ways" in str(error) or bool(_MOMENT.fullmatch(cell.lower()))
    return True


def _read(
    cells: Sequence[str],
    readings: Sequence[Callable[[str], float]],
    expected: str,
    option: str = "",
    relative: bool = False,
) -> list[float]:
    columns, furthest = [], 0
    for reading in readings:
        values: list[float] = []
        try:
            for cell in cells:
                values.append(reading(cell))
        except (ValueError, OverflowError):
            furthest = max(furthest, len(values))
        else:
            columns.append(values)
    if not columns:
        raise CellError(furthest, f"{cells[furthest][:40]!r} is not {expected}")
    one, other = columns[0], columns[-1]
    if one != other:
        shift = one[0] - other[0] if relative else 0.0
        for row, cell in enumerate(cells):
            if abs(one[row] - other[row] - shift) > 1e-4:
                raise CellError(row, f"{cell[:40]!r} can be read two ways: say which with {option}")
    return one


def _number(text: str, decimal: str) -> float:
    plain = unicodedata.normalize("NFKC", text).translate(_MARKS[decimal])
    if ("_" in plain and not _GROUPED.fullmatch(plain)) or not math.isfinite(value := float(plain)):
        raise ValueError(text)
    return value


def _count(text: str, decimal: str) -> float:
    value = _number(text, decimal)
    if not value.is_integer() or not 0 <= value <= MAX_TOKENS:
        raise ValueError(text)
    return value


def _time_of_day(text: str) -> float:
    if not (match := _TIME_OF_DAY.fullmatch(text)):
        raise ValueError(text)
    return float(int(match[1]) * 3600 + int(match[2]) * 60) + float(match[3].replace(",", "."))


def _past_midnight(times_s: list[float]) -> list[float]:
    """A log that has no dates is in order, but for the step back at each midnight."""
    steps_back = [n for n in range(1, len(times_s)) if times_s[n] < times_s[n - 1]]
    if any(times_s[n - 1] - times_s[n] < 12 * 3600 for n in steps_back):
        return times_s
    days, midnights, result = 0, set(steps_back), []
    for n, time_s in enumerate(times_s):
        days += n in midnights
        result.append(time_s + days * 86400)
    return result


def _moment(text: str, order: str) -> float:
    """Seconds since 1970. A time with no zone is taken as UTC, which has no summer time."""
    if not (match := _MOMENT.fullmatch(text.lower())):
        raise ValueError(text)
    a, b, c = match.group("a", "b", "c")
    if a.isdigit() and len(a) == 4:
        year, month, day = a, b, c
    elif a.isalpha() or (order == "mdy" and b.isdigit()):
        month, day, year = a, b, c
    else:
        day, month, year = a, b, c
    hour = int(match["hour"] or 0)
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"] == "pm")
    second = float((match["second"] or "0").replace(",", "."))
    if second >= 61:
        raise ValueError(text)
    minute = datetime(
        int(year) + 2000 * (len(year) <= 2),
        int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1,
        int(day),
        hour,
        int(match["minute"] or 0),
        tzinfo=timezone.utc,
    )
    zone_s = int(match["zone_h"] or 0) * 3600 + int(match["zone_min"] or 0) * 60
    return minute.timestamp() + second - (-zone_s if match["sign"] == "-" else zone_s)
