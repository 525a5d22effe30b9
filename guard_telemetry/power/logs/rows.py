"""Parses a log's lines, a block at a time, into arrays. A line that is no row is counted."""

from __future__ import annotations

import itertools
import re
import unicodedata
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from guard_telemetry.errors import InputError
from guard_telemetry.power.logs.columns import FIELDS, READINGS, UNREADABLE, Cells, scale_of
from guard_telemetry.power.logs.layout import Layout, as_header
from guard_telemetry.power.logs.timestamps import Timestamps

_TEXT_WIDTHS = {"time": 48, "date": 24, "xids": 2, "workload": 2, "source": 10}
_NOT_A_ROW = re.compile(r"[\s,;|\"]*|\s*```.*")


@dataclass
class Block:
    lines: list[str]
    values: dict[str, NDArray[Any]]  # by field, one entry per line


class RowParser:
    def __init__(self, layout: Layout, source: str) -> None:
        self.skipped_rows = 0
        self.first_skipped = ""
        self.unreadable_cells = 0
        self.timestamps = Timestamps()
        self._layout, self._source = layout, source
        self._places = {field: places[0] for field, places in layout.fields.items()}
        self._cells: dict[int, dict[str, float]] = {}
        self._numbers: dict[str, list[int]] = {}
        for field in (*READINGS, "gpu", "elapsed_s"):
            # A card may give average or instant power where it gives no power.draw.
            has_stand_ins = field == "power_w" and "format_version" not in layout.fields
            for place in layout.fields.get(field, [])[: None if has_stand_ins else 1]:
                self._cells[place] = Cells(FIELDS[field], scale_of(layout.names[place]))
                self._numbers.setdefault(field, []).append(place)
        identity = self._places.get("uuid", self._places.get("slot"))
        self.numbers_gpus_itself = "gpu" not in self._places and identity is not None
        if self.numbers_gpus_itself and identity is not None:
            self._cells[identity] = _FirstComeNumbers()
            self._numbers["gpu"] = [identity]
        self._texts = {name: self._places[name] for name in _TEXT_WIDTHS if name in self._places}

    def parse(self, lines: list[str]) -> Block | None:
        if self._layout.separator is None:
            for heading in {line for line in lines if "#" in line}:
                self.reject(heading)
            lines = [line for line in lines if "#" not in line]
        if (table := self._load(lines, as_plain=True)) is None:
            lines = [row for line in lines if (row := self._mended(line))]
            if (table := self._load(lines, as_plain=False)) is None:
                for line in lines:
                    self.reject(line)
                return None
        values = {field: _as_bytes(table[f"c{at}"]) for field, at in self._texts.items()}
        unreadable = np.zeros(len(lines), int)
        is_row = np.zeros(len(lines), bool)
        for field, places in self._numbers.items():
            for place in reversed(places):
                cells = table[f"c{place}"].copy()
                is_bad = (cells < 0) | (cells > FIELDS[field].highest)
                unreadable += is_bad
                cells[is_bad | (cells == 0) if field == "power_w" else is_bad] = np.nan
                is_row |= ~np.isnan(cells)
                stand_in = values.get(field)
                values[field] = (
                    cells if stand_in is None else np.where(np.isnan(cells), stand_in, cells)
                )
        is_row |= unreadable == 0
        if "elapsed_s" in values:
            if "time" in values:  # a spreadsheet's row of totals has a sum here, but no timestamp
                starts = values["time"].astype("S4").view(np.uint8).reshape(-1, 4)
                is_row &= (starts - np.uint8(ord("0")) < 10).any(axis=1)
            values["time"] = values.pop("elapsed_s")
        elif "time" in values:
            if "date" in values:
                values["time"] = np.char.add(np.char.add(values["date"], b" "), values["time"])
            values["time"] = self.timestamps.parse(values["time"])
        if "time" in values:
            is_row &= ~np.isnan(values["time"])
        if "gpu" in values:
            is_row &= values["gpu"] == np.floor(values["gpu"])
        self.unreadable_cells += int(unreadable[is_row].sum())
        if not is_row.all():
            for line in itertools.compress(lines, ~is_row):
                self.reject(line)
            lines = list(itertools.compress(lines, is_row))
            values = {field: column[is_row] for field, column in values.items()}
        return Block(lines, values) if lines else None

    def cells_of(self, line: str) -> dict[str, str]:
        cells = self._layout.split(line)
        return {field: cells[at] for field, at in self._places.items() if at < len(cells)}

    def reject(self, line: str) -> None:
        """Count a line that is no row, unless it is blank or the header."""
        if _NOT_A_ROW.fullmatch(line):
            return
        layout, header = self._layout, as_header(line) if re.search("[a-z]{3}", line) else None
        if header is not None and header.fields != layout.fields:
            raise InputError(
                f"{self._source} changes its columns at {line[:60]!r}; split it in two there"
            )
        if header is None and not layout.is_heading(line):
            self.skipped_rows += 1
            self.first_skipped = self.first_skipped or line

    def _mended(self, line: str) -> str | None:
        """The line as numpy can take it, if it has a cell for each column."""
        layout, width = self._layout, len(self._layout.names)
        if layout.separator and '"' not in line and line.count(layout.separator) == width - 1:
            cells = None
        elif len(cells := layout.split(line)) != width:
            has_spare_separators = len(cells) > width and not any(cells[width:])
            if not has_spare_separators and len(cells) != width - layout.names[-1:].count(""):
                self.reject(line)
                return None
            cells = [*cells, ""][:width]
        if _NOT_A_ROW.fullmatch(line):
            return None
        if cells is None or layout.separator is None:
            return line
        return layout.separator.join('"' + cell.replace('"', '""') + '"' for cell in cells)

    def _load(self, lines: list[str], as_plain: bool) -> NDArray[Any] | None:
        if not lines:
            return None
        converters: dict[Any, Any] = {at: cells.__getitem__ for at, cells in self._cells.items()}
        # Files with other separators have been through a spreadsheet, where 1.695 may be 1695.
        if as_plain and self._layout.separator in (",", None):
            for place, cell in enumerate(self._layout.split(lines[0])):
                is_plain = re.fullmatch(r"\d+(\.\d+)?", cell) and place in converters
                if is_plain and self._is_unscaled_number(place):
                    del converters[place]
        # Bytes are the quicker to work on, but cannot hold all that a cell may contain.
        kind = "S" if as_plain else "U"
        types = dict.fromkeys(self._cells, "f8")
        types |= {at: f"{kind}{_TEXT_WIDTHS[field]}" for field, at in self._texts.items()}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)  # of a block with blank lines only
                table: NDArray[Any] = np.loadtxt(
                    lines,
                    [(f"c{at}", types.get(at, "U1")) for at in range(len(self._layout.names))],
                    comments=None,
                    delimiter=self._layout.separator,
                    converters=converters,
                    quotechar='"' if self._layout.separator else None,
                    encoding="utf-8",
                    ndmin=1,
                )
        except ValueError:
            return None
        return table if len(table) == len(lines) else None

    def _is_unscaled_number(self, place: int) -> bool:
        return self._cells[place]["7"] == 7 if isinstance(self._cells[place], Cells) else False


def _as_bytes(cells: NDArray[Any]) -> NDArray[Any]:
    if cells.dtype.kind == "S":
        return cells
    texts = (unicodedata.normalize("NFKC", cell) for cell in cells.tolist())
    return np.array([text.encode("ascii", "replace") for text in texts], f"S{cells.itemsize // 4}")


class _FirstComeNumbers(dict[str, float]):
    """Numbers the GPUs of a log that tells them apart only by UUID or bus id."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def __missing__(self, cell: str) -> float:
        if not re.search(r"[\d/]", cell):
            return UNREADABLE
        self[cell] = self._numbers.setdefault(cell.strip(), len(self._numbers))
        return self[cell]
