"""Parses a log's rows, a chunk at a time, into each GPU's readings. Any other line is counted."""

from __future__ import annotations

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.cells import Floats, read_numbers
from guard_telemetry.inputs.names import NUMBERED, Column
from guard_telemetry.inputs.table import Chunk, Table, Texts
from guard_telemetry.power.logs.clock import Clock
from guard_telemetry.power.logs.columns import (
    FIELDS,
    LOST,
    READINGS,
    UNREADABLE,
    GpuColumns,
    columns_by_gpu,
)
from guard_telemetry.power.series import Indices, Mask, Values

ORIGIN = "origin"  # each row's host or UUID, kept as a reading until the GPUs are told apart
MOST_GPUS_OF_A_HOST = 16
_NO_PLACEHOLDER = r"(?i)^\s*(?!n/?a\b|unknown|err|none|null|gpu is|gpu req)\w"
_CARD_NAME = re.compile("NVIDIA|[GR]TX|Tesla|Quadro")
_MOST_WATTS_OF_A_CARD = 2000
_MEAN = "avg|mean|^average"
_NO_ROW = "there is no readable time, GPU index or reading; write times like 2026-01-31 12:00:00"
_QUANTITY = re.compile(r"(?:p|gpu[ _]?|cuda:|card)?([+.]?\d[\d.,' ]*?(?:e[+-]?\d+)?) *([a-z%°]*)")
_PLACEHOLDER = re.compile(r"|-|n/?a|nan|null|none|err!|unknown error|not supported|p32|\[[^\]]*\]")
_LOST = re.compile(r"gpu is lost|gpu requires reset")


class GpuRows(NamedTuple):
    """One GPU's part of a chunk."""

    number: int | None
    card: GpuColumns
    in_chunk: Indices
    in_log: Indices
    readings: dict[str, NDArray[Any]]


class RowParser:
    def __init__(self, table: Table) -> None:
        self.found = table.find_columns()
        self._table, self._rows = table, 0
        # nvidia-smi prints a field as often as the query names it, and that is no second GPU.
        draws = [c for c in self.found.get("power_w", []) if c.name == "power.draw [W]"]
        for column in draws[1:]:
            if table.first_cells(column) == table.first_cells(draws[0]):
                self.found["power_w"].remove(column)
        self.cards = columns_by_gpu(self.found)
        self.clock = Clock(table, self.found)
        self.unreadable_cells = 0
        self._cells: dict[int, CellParser] = {}
        self._index, self._identity = self._find_gpu_column()
        self.codes: defaultdict[int, dict[str, int]] = defaultdict(dict)
        self.origin = self._find_origin()
        self.meanings = dict(self.clock.meanings)
        self.quantities = set(self.clock.quantities)
        for number, card in self.cards.items():
            for name, columns in card.items():
                meaning = name if number is None else f"{name} of GPU {number}"
                self.meanings |= {column.place: meaning for column in columns}
                self.quantities |= {column.place for column in columns if name in READINGS}
        self.meanings |= {c.place: "gpu" for c in (self._index, self._identity) if c}
        self.quantities |= {c.place for c in (self._index, self._identity, self.origin) if c}
        self.kinds = {f"kind {column.place}": column for column in self._find_kinds()}
        self.quantities |= {column.place for column in self.kinds.values()}
        if self._identity:
            self._table.note("the log has no index column: GPUs are numbered as they first appear")
        if any(column.known_as == NUMBERED for column in self.found.get("power_w", [])[:1]):
            self._table.note(
                "the columns that name only a GPU were read as its power; --columns says otherwise"
            )

    def parse(self, chunk: Chunk) -> Iterator[GpuRows]:
        unreadable = np.zeros(chunk.size, np.int32)
        has_reading = np.zeros(chunk.size, bool)
        readings: dict[int | None, dict[str, NDArray[Any]]] = {}
        for number, card in self.cards.items():
            is_lost = np.zeros(chunk.size, bool)
            readings[number] = {"lost": is_lost.view(np.uint8)}
            for name in card.keys() & READINGS.keys():
                values = np.full(chunk.size, np.nan)
                for column in card[name]:
                    cells = self._read(chunk, name, column)
                    is_lost |= cells == LOST
                    is_bad = (cells == UNREADABLE) | (cells > FIELDS[name].highest)
                    unreadable += is_bad
                    is_known = ~is_bad & (cells > 0 if name == "power_w" else cells >= 0)
                    np.copyto(values, cells, where=is_known & np.isnan(values))
                has_reading |= ~np.isnan(values)
                readings[number][name] = np.nan_to_num(values) if name == "asleep" else values
            if self.origin:
                readings[number][ORIGIN] = self._numbered(chunk, self.origin, _NO_PLACEHOLDER)
            readings[number] |= {k: self._numbered(chunk, c, "") for k, c in self.kinds.items()}
        numbers = self._gpu_numbers(chunk)
        is_row = has_reading | (unreadable == 0) if numbers is None else numbers % 1 == 0
        is_row &= self.clock.read(chunk)
        self._keep(chunk, is_row)
        self.unreadable_cells += int(unreadable[is_row].sum())
        rows, places = np.flatnonzero(is_row), np.cumsum(is_row) - 1 + self._rows
        self._rows += len(rows)
        if numbers is None:
            groups = [(number, number, rows) for number in self.cards if len(rows)]
        else:
            indices = numbers[rows]
            groups = [(int(n), None, rows[indices == n]) for n in pd.unique(indices)]
        for number, key, ours in groups:
            picked = {name: values[ours] for name, values in readings[key].items()}
            yield GpuRows(number, self.cards[key], ours, places[ours], picked)

    def _keep(self, chunk: Chunk, is_row: Mask) -> None:
        others = np.flatnonzero(~is_row).tolist()
        self._table.count(-len(others), len(others))
        for row in others:
            self._table.reject(chunk.line_numbers[row], chunk.line(row), _NO_ROW)
        self.clock.keep(is_row)

    def _read(self, chunk: Chunk, name: str, column: Column) -> Floats:
        if column.place not in self._cells:
            scale = self._power_scale(chunk, column) if name == "power_w" else column.scale
            self._cells[column.place] = CellParser(name, scale, self._table.decimal)
        return self._cells[column.place].read(chunk.cells[column.place])

    def _power_scale(self, chunk: Chunk, column: Column) -> float | None:
        """NVML gives milliwatts, and scripts often write them under a name with no unit."""
        if self._table.first_row[column.place].endswith(" W"):
            return None
        if column.scale:
            return column.scale
        watts = CellParser("power_w").read(chunk.cells[column.place][:1000])
        watts = watts[watts > 0]
        if not watts.size or np.median(watts) <= _MOST_WATTS_OF_A_CARD:
            return None
        is_milliwatts = np.percentile(watts, 90) > FIELDS["power_w"].highest
        self._table.note(
            f"{self._table.labels[column.place]!r} is too large for one card's watts, and was read "
            f"as {'mW' if is_milliwatts else 'W'}; --columns can call it power[W] or power[mW]"
        )
        return 1e-3 if is_milliwatts else None

    def refuse_summaries(self, time_s: Values) -> None:
        """Rows that each sum up a span of time are samples only if the spans are adjacent."""
        names = {column.known_as for columns in self.found.values() for column in columns}
        if not any(re.search(f"energy|joules|emissions|{_MEAN}", name) for name in names):
            return
        step_s = np.median(np.diff(times_s)) if len(times_s := np.unique(time_s)) > 1 else np.inf
        runtimes = [c for c in self.found.get("time", [])[1:] if c.known_as == "runtime"]
        durations = self.found.get("duration", []) + runtimes
        spans = {column: self._first_values(column, "duration") for column in durations}
        means = [c for c in self.found.get("power_w", [])[:1] if re.search(_MEAN, c.known_as)]
        sums = self.found.get("energy_j", [c for c in self.found.get("sum", []) if c.scale])
        for mean, energy in zip(means, sums, strict=False):
            watts = self._first_values(mean, "power_w").clip(1)
            spans[energy] = np.median(self._first_values(energy, "sum") / watts, keepdims=True)
        for column, lengths_s in spans.items():
            is_uneven = 5 * np.sum(np.diff(lengths_s) < -step_s / 4) > len(lengths_s)
            is_apart = bool(np.median(lengths_s) < 0.75 * step_s)
            if column in durations and 30 <= step_s < np.inf:  # a step, or the time so far?
                guesses_s = (lengths_s, np.diff(np.unique(lengths_s), prepend=0))
                is_apart = all(np.median(abs(each - step_s)) > step_s / 20 for each in guesses_s)
            if "emissions" in names or (np.median(lengths_s) >= 1 and (is_apart or is_uneven)):
                raise InputError(
                    f"{self._table.source} is a summary, going by {column.name!r}: each row sums "
                    "up a run, so add up its energy, or record the GPU during a run"
                )

    def _find_kinds(self) -> list[Column]:
        table, named = self._table, self._table.schema.find_columns(self._table.labels)
        # `origin` tells hosts and cards apart, unless --columns ignores them.
        origins = {column.place for name in ("host", "uuid") for column in named.get(name, [])}
        kinds = table.kind_columns(origins | self.quantities | self.clock.texts)
        if not self._index:  # labels such as a100-0 and a100-1 are left to parse.py
            kinds = [c for c in kinds if not _is_numbered(set(table.first_cells(c)))]
        return [] if "format_version" in self.found else kinds

    def _first_values(self, column: Column, name: str) -> Floats:
        return CellParser(name, column.scale).parse(self._table.first_cells(column))

    def _find_gpu_column(self) -> tuple[Column | None, Column | None]:
        """The column of GPU indices or, failing that, one of UUIDs or bus ids."""
        if None not in self.cards:
            return None, None
        identities = self.found.get("uuid", []) + self.found.get("bus_id", [])
        for column in self.found.get("gpu", []):
            cell = self._table.first_row[column.place]
            indices = self._first_values(column, "gpu")
            counts_up = len(indices) > MOST_GPUS_OF_A_HOST and np.all(np.diff(indices) == 1)
            if counts_up and column.known_as in ("index", "idx"):  # it numbers the rows
                continue
            if indices[0] != UNREADABLE or (indices >= 0).any():
                return column, None
            if re.match(r"GPU-|[\dA-Fa-f]+:", cell):
                identities.append(column)
            elif " " in cell:
                self.cards[None].setdefault("name", [column])
        return None, next(iter(identities), None)

    def _find_origin(self) -> Column | None:
        """The column of hosts or UUIDs, which shows whether rows of several GPUs are mixed."""
        if "format_version" in self.found:
            return None
        kinds = ["host", "uuid"] if self._index or self._identity else ["host", "gpu"]
        if "gpu" in kinds and any(_CARD_NAME.search(cell) for cell in self._table.first_row):
            kinds.append("name")
        columns = (column for kind in kinds for column in self.found.get(kind, []))
        return next((c for c in columns if c.number is None and c != self._identity), None)

    def _gpu_numbers(self, chunk: Chunk) -> Floats | None:
        if self._index is not None:
            indices = self._read(chunk, "gpu", self._index)
            return np.where((indices >= 0) & (indices <= FIELDS["gpu"].highest), indices, np.nan)
        return self._numbered(chunk, self._identity, r"[\d/]") if self._identity else None

    def _numbered(self, chunk: Chunk, column: Column, pattern: str) -> Floats:
        """Number the cells that have this pattern as they first appear. Others are placeholders."""
        codes, distinct = pd.factorize(chunk.cells[column.place])
        known = self.codes[column.place]
        numbers = [
            known.setdefault(text.strip(), len(known)) if re.search(pattern, text) else np.nan
            for text in map(str, distinct)
        ]
        return np.asarray(np.array(numbers, np.float64)[codes])


class CellParser:
    """Turns cells such as `112.5 W`, `P2` or `[N/A]` into our units, parsing each text once."""

    def __init__(self, name: str, scale: float | None = None, decimal: str | None = ".") -> None:
        self._field, self._scale, self._decimal = FIELDS[name], scale or 1.0, decimal

    def read(self, cells: pd.Series) -> Floats:
        if cells.dtype.kind in "iuf":
            values = cells.to_numpy(np.float64)
            return np.where((values < 0) | np.isinf(values), UNREADABLE, values * self._scale)
        codes, distinct = pd.factorize(cells.values)
        return np.asarray(self.parse(list(map(str, distinct.tolist())))[codes])

    def parse(self, cells: list[str]) -> Floats:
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


def _is_numbered(cells: set[str]) -> bool:
    return len(cells) > 1 and all(cell[-1:].isdigit() for cell in cells)
