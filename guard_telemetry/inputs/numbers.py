"""Turns cells into numbers. `1,234` has two readings, and the caller chooses between them."""

from __future__ import annotations

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Texts = NDArray[Any]  # of str

_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:_\d{3})+(?:\.\d*)?")
_MARKS = {
    ".": str.maketrans(dict.fromkeys(",' \u2019", "_")),
    ",": str.maketrans({**dict.fromkeys(".' \u2019", "_"), ",": "."}),
}


def read_numbers(cells: Texts, decimal: str | None) -> list[Floats]:
    """One reading for each decimal mark that the file may have, with NaN where it does not fit."""
    as_written = _to_floats(cells)
    readings = []
    for mark in decimal or ".,":
        is_plain = ~np.isnan(as_written)
        if mark == ",":
            is_plain &= np.array(["." not in cell for cell in cells], bool)
        values = as_written.copy()
        values[~is_plain] = _to_floats([_ungrouped(cell, mark) for cell in cells[~is_plain]])
        readings.append(values)
    return readings


def _ungrouped(cell: str, decimal: str) -> str:
    text = unicodedata.normalize("NFKC", cell).strip().translate(_MARKS[decimal])
    return text.replace("_", "") if _GROUPED.fullmatch(text) else text


def _to_floats(cells: Texts | list[str]) -> Floats:
    values = np.asarray(pd.to_numeric(np.asarray(cells, object), errors="coerce"), np.float64)
    return np.where(np.isfinite(values), values, np.nan)
