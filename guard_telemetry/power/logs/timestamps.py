"""Turns a column of timestamps, however they are spelled, into seconds.

Cells that differ only in their digits share one pattern match, and numpy does the arithmetic.
"""

from __future__ import annotations

import contextlib
import math
import re
from datetime import date
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
DAY_S = 86_400
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
_DATES = (
    r"(?P<year>0000)[-/.]?(?P<month>00)[-/.]?(?P<day>00)",
    r"(?P<year>0000)[-/.](?P<month>00?)[-/.](?P<day>00?)",
    r"(?P<day>00?)(?P<unordered>[-/.])(?P<month>00?)[-/.](?P<year>0000|00)",
    r"(?P<day>00?)[-. ]+(?P<name>[a-z]{3})[a-z]*[-., ]+(?P<year>0000|00)",
    r"(?P<name>[a-z]{3})[a-z.]* +(?P<day>00?),? +(?P<year>0000)",
)
_FRACTION = r"(?:[.,](?P<fraction>0+))?"
_CLOCK = (
    rf"(?P<hour>00?):(?P<minute>00)(?::(?P<second>00){_FRACTION})?\s*(?P<half>am|pm)?\s*"
    r"(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<zone_hour>00):?(?P<zone_minute>00)?)?"
)
_PATTERNS = [
    re.compile(rf"\s*{pattern}\s*", re.IGNORECASE)
    for pattern in (
        *(rf"{_WEEKDAY}{day}(?:t|_|,?\s+){_CLOCK}" for day in _DATES),
        _CLOCK,
        rf"(?P<minute>00):(?P<second>00)(?=[.,]){_FRACTION}",  # what Excel makes of nvidia-smi's
        rf"(?P<count>0{{1,19}}){_FRACTION}",
    )
]


class Timestamps:
    """Parses one column, block after block. Only differences between its results mean anything."""

    def __init__(self) -> None:
        self.took_the_nearer_date = False
        self._date: tuple[int | None, int | None] | None = None
        self._day = 0
        self._last_s: float | None = None
        self._period_s = 0  # of a clock with no date
        self._count_unit_s: float | None = None

    def parse(self, cells: NDArray[np.bytes_]) -> Floats:
        """Seconds, or NaN for a cell that is no time."""
        codes = np.ascontiguousarray(cells).view(np.uint8).reshape(len(cells), -1)
        digits = codes - np.uint8(ord("0"))
        shapes = codes - digits * (digits < 10)
        seconds, dates = np.full(len(cells), np.nan), np.zeros(len(cells))
        texts = shapes.view(cells.dtype).ravel()
        if (shapes == shapes[0]).all():
            groups: list[Any] = [slice(None)]
        else:
            order = np.argsort(texts, kind="stable")
            groups = np.split(order, np.flatnonzero(texts[order][1:] != texts[order][:-1]) + 1)
        for rows in groups:
            shape = texts[rows][0].decode("latin-1")
            if match := next(filter(None, (p.fullmatch(shape) for p in _PATTERNS)), None):
                seconds[rows], dates[rows] = self._read(match, digits[rows])
        known = np.flatnonzero(~np.isnan(seconds))
        if known.size:
            seconds[known] = self._unwrap(seconds[known] + DAY_S * self._days(dates[known]))
        return seconds

    def _read(self, match: re.Match[str], digits: NDArray[np.uint8]) -> tuple[Floats, Floats]:
        """Seconds into the day, and the date as the number YYYYMMDD, negative if it may be DDMM."""
        parts = {name: text for name, text in match.groupdict().items() if text}

        def number(name: str) -> Floats:
            total = np.zeros(len(digits))
            for column in range(*match.span(name)) if name in parts else ():
                total = total * 10 + digits[:, column]
            return total

        fraction = number("fraction") / 10.0 ** len(parts.get("fraction", ""))
        if "count" in parts:
            count = number("count") + fraction
            if self._count_unit_s is None:
                self._count_unit_s = _unit_s(count[0], len(parts.get("fraction", "")))
            return count * self._count_unit_s, np.zeros(len(digits))
        hour, minute, second = number("hour"), number("minute"), number("second")
        is_valid = (hour < 24) & (minute < 60) & (second <= 60)
        if "half" in parts:
            hour = hour % 12 + (12 if parts["half"].lower() == "pm" else 0)
        zone_s = number("zone_hour") * 3600 + number("zone_minute") * 60
        seconds = hour * 3600 + minute * 60 + second + fraction
        seconds += zone_s if parts.get("sign") == "-" else -zone_s
        month = number("month")
        if (name := parts.get("name", "").lower()) in _MONTHS:
            month += _MONTHS.index(name) + 1
        year = number("year") + (2000 if len(parts.get("year", "")) == 2 else 0)
        if "year" not in parts:
            self._period_s = DAY_S if "hour" in parts else 3600
        dates = (year * 100 + month) * 100 + number("day")
        return np.where(is_valid, seconds, np.nan), -dates if "unordered" in parts else dates

    def _days(self, dates: Floats) -> Floats:
        """Days since the first date. 01/02 to 02/02 is read the way that makes the smaller step."""
        starts = np.flatnonzero(np.diff(dates, prepend=np.inf))
        days: list[float] = []
        for code in dates[starts].astype(int).tolist():
            year, month, day = abs(code) // 10_000, abs(code) // 100 % 100, abs(code) % 100
            readings = (
                _ordinal(year, month, day),
                _ordinal(year, day, month) if code < 0 else None,
            )
            if readings == (None, None):
                days.append(math.nan if code else self._day)
                continue
            pairs = zip(readings, self._date or readings, strict=True)
            steps = {now - before for now, before in pairs if now and before}
            self.took_the_nearer_date |= len(steps) > 1
            self._day += min(steps, key=abs, default=0)
            self._date = readings
            days.append(self._day)
        return np.repeat(days, np.diff(starts, append=len(dates)))

    def _unwrap(self, seconds: Floats) -> Floats:
        if not self._period_s or np.isnan(seconds).any():
            return seconds
        first_s = seconds[0] if self._last_s is None else self._last_s
        seconds = np.unwrap(np.append(first_s, seconds), period=self._period_s)[1:]
        self._last_s = seconds[-1]
        return seconds


def _unit_s(count: float, decimals: int) -> float:
    """The unit of a bare number: a spreadsheet's days, or Unix time down to nanoseconds."""
    if 36_500 < count < 73_000 and decimals >= 5:
        return DAY_S
    return next((unit for unit in (1e-9, 1e-6, 1e-3) if count * unit > 1e8), 1.0)


def _ordinal(year: int, month: int, day: int) -> int | None:
    with contextlib.suppress(ValueError):
        return date(year, month, day).toordinal()
    return None
