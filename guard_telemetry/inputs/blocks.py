"""Has pandas parse a block of delimited rows, asking for each column in its cheapest type."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from guard_telemetry.inputs.layout import SPACES, Layout
from guard_telemetry.inputs.lines import Block
from guard_telemetry.inputs.table import LONGEST_TEXT, Chunk

# As strings, pandas would look for repeats among timestamps, which takes longer than parsing them.
_SHORT_TEXT = f"S{LONGEST_TEXT}"
_PLAIN_NUMBER = re.compile(r"\d+(\.\d+)?")


class BlockParser:
    def __init__(self, layout: Layout, texts: Collection[int], raw: Collection[int]) -> None:
        self._layout, self._texts = layout, texts
        self._places = {*texts, *raw}
        self._types = dict.fromkeys(texts, _SHORT_TEXT) | dict.fromkeys(raw, "object")
        self._endings: dict[str, str] = {}

    def add_quantity(self, place: int, sample: str, decimal: str | None, unit: str | None) -> None:
        """Plain numbers are parsed as such. Any other spelling is handed on once, as a category."""
        self._places.add(place)
        number = sample.removesuffix(f" {unit}")
        if decimal is None:  # pandas would make 20 of 20.000, even in a category
            self._types[place] = "object"
        elif not _PLAIN_NUMBER.fullmatch(number):
            self._types[place] = "category"
        elif number != sample:
            end = "\n" if place == len(self._layout.names) - 1 else self._layout.separator
            self._endings[f" {unit}{end}"] = end

    def parse(self, line_numbers: Sequence[int], rows: Block) -> Chunk:
        data = f"{rows.text}\n".encode()
        for with_unit, without in self._endings.items():
            data = data.replace(with_unit.encode(), without.encode())
        frame = pd.read_csv(
            io.BytesIO(data),
            sep=self._layout.separator,
            quoting=csv.QUOTE_NONE if self._layout.separator == SPACES else csv.QUOTE_MINIMAL,
            header=None,
            usecols=sorted(self._places),
            dtype=self._types,
            skipinitialspace=True,
            skip_blank_lines=False,
            na_filter=False,
            low_memory=False,
        )
        cells = dict(frame.items())
        for place in self._texts:
            texts = b"\n".join(cells[place].tolist()).decode(errors="replace").split("\n")
            cells[place] = pd.Series(np.array(texts, object), dtype=object, copy=False)

        def line(at: int) -> str:
            return rows.lines[at]

        return Chunk(line_numbers, line, cells, lambda at: self._layout.split(line(at)))


def count_if_regular(text: str, layout: Layout) -> int:
    """The number of lines, if each begins with a digit and has its separators; otherwise 0."""
    if layout.separator == SPACES or '"' in text:
        return 0
    codes, width = np.frombuffer(f"{text}\n".encode(), np.uint8), len(layout.names)
    is_end = codes == ord("\n")
    marks = np.flatnonzero(is_end | (codes == ord(layout.separator)))
    ends = marks[width - 1 :: width]
    is_even = len(marks) == width * np.count_nonzero(is_end) and is_end[ends].all()
    firsts = codes[np.append(0, ends[:-1] + 1)]
    return len(ends) if is_even and firsts.tobytes().isdigit() else 0
