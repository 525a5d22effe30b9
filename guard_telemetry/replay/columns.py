"""Finds the columns of a trace by the names that public traces and logs give them."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from guard_telemetry.replay.cells import UNITS_S

# Column names, in lower case and letters only. The first of each that a file has is used.
_TIME = (
    "arrivedat arrivaltime arrival requesttimestamp timestamp ts starttime createdat datetime "
    "timelocal timeiso time date t"
)
_INPUT = (
    "inputlength contexttokens numprefilltokens inputtokens prompttokens requesttokens "
    "promptlength promptlen inputlen isl input prompt"
)
_OUTPUT = (
    "outputlength generatedtokens numdecodetokens outputtokens completiontokens responsetokens "
    "completionlength outputlen osl output completion"
)
_UNIT_NAMES = {"": None, "utc": None, "sec": "s", "seconds": "s", **{u: u for u in UNITS_S}}


class Columns(NamedTuple):
    time: int
    unit: str | None  # of the times, where the names imply one
    date: int | None  # where it stands apart from the time
    input: int | None
    output: int | None
    hash_ids: int | None


def find_columns(names: Sequence[str]) -> Columns | None:
    """None if these names are no header: they have no time, or are a title like `Date: 1.5.25`."""
    if any(name[:1].isdigit() or re.search(r"\d[-/:.]\d", name) for name in names):
        return None
    found = [re.sub("[^a-z]", "", name.lower()) for name in names]

    def place(known: str) -> int | None:
        return next((found.index(name) for name in known.split() if name in found), None)

    for name, (suffix, unit) in itertools.product(_TIME.split(), _UNIT_NAMES.items()):
        if (time := place(name + suffix)) is not None:
            is_mooncake = name == "timestamp" and "inputlength" in found
            unit = unit or ("ms" if is_mooncake else None)
            date = None if name == "date" else place("date")
            return Columns(time, unit, date, place(_INPUT), place(_OUTPUT), place("hashids"))
    return None
