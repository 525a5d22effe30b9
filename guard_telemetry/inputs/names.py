"""Finds what each column means from its name, as in `gpu0_power_mw` or `Power (W)`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

UNITS_S = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_OTHER_SPELLINGS = {
    "ns": "nsec nanos nanosecond nanoseconds",
    "us": "\u03bcs \u00b5s usec micros microsecond microseconds",
    "ms": "msec msecs millis millisec millisecond milliseconds",
    "s": "sec secs second seconds",
    "min": "mins minutes",
    "h": "hr hrs hours",
    "d": "days",
}
TIME_UNITS = UNITS_S | {
    word: UNITS_S[unit] for unit, words in _OTHER_SPELLINGS.items() for word in words.split()
}
TIME_FILLERS = "utc local iso iso8601 unix epoch wall"
NUMBERED = "numbered"  # stands for a name that holds nothing but a number, such as GPU0

_BRACKETS = re.compile(r"\s*[\[(]([^\])]*)[\])]$")
_WORD = re.compile(r"iso8601|[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+|[^\W_]+|%")
_DEVICES = {"gpu", "gpus", "cuda", "nvidia", "dev", "devices"}
_MOST_NAMES_SHOWN = 12


class Column(NamedTuple):
    place: int
    scale: float | None  # turns the unit in its name into ours
    number: int | None  # in its name: the 1 of gpu1_power
    known_as: str
    name: str


class Vocabulary:
    """The names of each meaning, the best first, and the units that may follow them.

    Case and punctuation count for nothing. A name also fits, though less well, once its number and
    the `fillers` are left out.
    """

    def __init__(
        self, meanings: Mapping[str, tuple[str, Mapping[str, float]]], fillers: str
    ) -> None:
        self._units = {meaning: units for meaning, (_, units) in meanings.items()}
        self._all_units = {unit for units in self._units.values() for unit in units}
        self._fillers = set(fillers.split())
        self._known: dict[str, tuple[int, str, str, str]] = {}
        for meaning, (names, units) in meanings.items():
            for name in names.split():
                key = "".join(words_of(name))
                for unit in ("", *units):
                    self._known.setdefault(key + unit, (len(self._known), meaning, name, unit))

    def find(self, names: Sequence[str]) -> dict[str, list[Column]]:
        """For each meaning that some name has, its columns, the best first."""
        fits = (fit for place, name in enumerate(names) if (fit := self._fit(place, name)))
        found: dict[str, list[Column]] = {}
        for _, _, meaning, column in sorted(fits):
            found.setdefault(meaning, []).append(column)
        return found

    def _fit(self, place: int, name: str) -> tuple[bool, int, str, Column] | None:
        stem, bracket = (*_BRACKETS.split(name.strip()), "")[:2]
        stated = "%" if "%" in bracket else bracket.strip().lower()
        words = words_of(stem)
        if not words or len(numbers := [word for word in words if word.isdecimal()]) > 1:
            return None
        number = int(numbers[0][:9]) if numbers else None
        core = "".join(word for word in words if word not in self._fillers and word not in numbers)
        bare = stated or (NUMBERED if numbers and _DEVICES.intersection(words) else "")
        for is_loose, key in ((False, "".join(words)), (True, core or bare)):
            if key not in self._known:
                continue
            rank, meaning, known_as, unit = self._known[key]
            units = self._units[meaning]
            if stated in units or stated not in self._all_units:
                scale = units.get(stated) or units.get(unit) or units.get(known_as)
                return is_loose, rank, meaning, Column(place, scale, number, known_as, name)
        return None


def listed(names: Iterable[str]) -> str:
    """Names for a message, which a file of hundreds of sensors must not swamp."""
    shown = [name[:40] for name in names if name]
    more = len(shown) - _MOST_NAMES_SHOWN
    return ", ".join(shown[:_MOST_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


class ColumnUse(NamedTuple):
    """What a reader made of a file's columns."""

    used: list[tuple[str, str]]  # each column's name, and what it was taken for
    ignored: list[str]

    def document(self) -> dict[str, object]:
        used = [{"column": name, "meaning": meaning} for name, meaning in self.used]
        return {"used": used, "ignored": self.ignored}

    def sentence(self) -> str:
        used = ", ".join(f"{name[:40]} as {meaning}" for name, meaning in self.used)
        return f"Read {used}." + (f" Ignored {listed(self.ignored)}." if self.ignored else "")


def words_of(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name.replace("GPU", "Gpu"))]
