"""Turns a column of readings, such as `112.5 W`, `P2` or `[N/A]`, into numbers in our units."""

from __future__ import annotations

import math
import re
import unicodedata

import numpy as np
import pandas as pd

from guard_telemetry.inputs.numbers import Floats, Texts, read_numbers
from guard_telemetry.power.logs.columns import LOST, UNREADABLE, Field

_QUANTITY = re.compile(r"(?:p|gpu[ _]?|cuda:|card)?([+.]?\d[\d.,' ]*?(?:e[+-]?\d+)?) *([a-z%°]*)")
_PLACEHOLDER = re.compile(r"|-|n/?a|nan|null|none|err!|unknown error|not supported|p32|\[[^\]]*\]")
_LOST = re.compile(r"gpu is lost|gpu requires reset")


class Cells:
    """Logs repeat themselves, so each spelling in a chunk is parsed once."""

    def __init__(self, field: Field, scale: float | None = None, decimal: str | None = ".") -> None:
        self._field, self._scale, self._decimal = field, scale or 1.0, decimal

    def read(self, cells: pd.Series) -> Floats:
        if cells.dtype.kind in "iuf":
            values = cells.to_numpy(np.float64)
            return np.where((values < 0) | np.isinf(values), UNREADABLE, values * self._scale)
        codes, spellings = pd.factorize(cells.values)
        return np.asarray(self._parse(list(map(str, spellings.tolist())))[codes])

    def read_one(self, cell: str) -> float:
        return float(self._parse([cell])[0])

    def _parse(self, cells: list[str]) -> Floats:
        texts = [unicodedata.normalize("NFKC", cell[:100]).strip().lower() for cell in cells]
        if self._field.words is not None:
            return np.array([self._field.words.get(text, 0.0) for text in texts])
        parts = [match.groups() if (match := _QUANTITY.fullmatch(t)) else ("", "") for t in texts]
        values = self._numbers(np.array([digits for digits, _ in parts], object))
        scales = {**self._field.units, "": self._scale}
        values *= [scales.get(unit, np.nan) for _, unit in parts]
        for place, text in enumerate(texts):
            if text == "p32" or math.isnan(values[place]):
                unknown = math.nan if _PLACEHOLDER.fullmatch(text) else UNREADABLE
                values[place] = LOST if _LOST.search(text) else unknown
        return values

    def _numbers(self, digits: Texts) -> Floats:
        """`1.695` and `1,695` have a decimal mark, unless the reading comes in whole units."""
        is_whole = self._field.is_whole or self._scale < 1
        if not is_whole and "," not in "".join(digits):
            return read_numbers(digits, ".")[0]
        point, comma = read_numbers(digits, None)
        if not is_whole:
            return np.asarray(np.fmin(point, comma))
        return np.where(~np.isnan(point) & (self._decimal == "."), point, np.fmax(point, comma))
