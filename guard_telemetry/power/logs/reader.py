"""Reads a recording, or a log from `nvidia-smi --query-gpu` or `nvidia-smi dmon`."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, TextIO

import numpy as np

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.text import open_text
from guard_telemetry.power.logs.columns import FIELDS, READINGS, Cells
from guard_telemetry.power.logs.layout import Layout, find_layout
from guard_telemetry.power.logs.rows import Block, RowParser
from guard_telemetry.power.logs.timeline import set_times
from guard_telemetry.power.record.recording import FORMAT_VERSION
from guard_telemetry.power.series import Log, Series

MAX_FILE_BYTES = 4 << 30
MAX_ROWS = 10_000_000
MAX_GPUS = 64
MAX_LINE_LENGTH = 1 << 16
_MAX_SKIPPED_BEFORE_A_ROW = 1000
_BLOCK_CHARACTERS = 1 << 20
_WIDE = ("time", "energy_j")  # too large for float32's seven digits


def read_log(
    path: str | os.PathLike[str],
    columns: list[str] | None = None,
    interval_s: float | None = None,
) -> Log:
    """Read `path`, or standard input for `-`.

    `columns` serves a log with no header, and `interval_s` one with no times.
    """
    path = os.fspath(path)
    source = "standard input" if path == "-" else path
    size_bytes = os.path.getsize(path) if path != "-" and os.path.isfile(path) else 0
    if size_bytes > MAX_FILE_BYTES:
        raise InputError(f"{source} is over {MAX_FILE_BYTES >> 30} GiB; split it")
    with open_text(path) as file:
        blocks = _blocks(file, source)
        lines, unfinished = next(blocks)
        head = [*lines, unfinished]
        if not any(line.strip() for line in head):
            raise InputError(f"{source} is empty; give a recording or an nvidia-smi log")
        layout, first_row = find_layout(head, columns, source)
        if first_row > len(lines):
            unfinished = ""
        likely_rows = size_bytes * len(head) / sum(len(line) + 1 for line in head)
        if likely_rows > 0.9 * MAX_ROWS and _count_lines(path) - first_row > MAX_ROWS:
            raise _too_many_rows(source)
        reader = _Reader(layout, source)
        for rows, rest in itertools.chain([(lines[first_row:], unfinished)], blocks):
            reader.add(rows, rest)
    log = reader.finish()
    set_times(log, "time" in layout.fields or "elapsed_s" in layout.fields, interval_s)
    return log


def _blocks(file: TextIO, source: str) -> Iterator[tuple[list[str], str]]:
    """Blocks of whole lines. The last comes with what follows the file's last line end."""
    text, characters = file.read(_BLOCK_CHARACTERS), 0
    while True:
        if "\x1b" in text:
            text = re.sub(r"\x1b\[[\d;]*m", "", text)
        *lines, rest = text.split("\n")
        if max(len(rest), max(map(len, lines), default=0)) > MAX_LINE_LENGTH:
            raise InputError(
                f"{source} is not a GPU log: it has a line of over {MAX_LINE_LENGTH} characters"
            )
        if (characters := characters + len(text)) > MAX_FILE_BYTES:
            raise InputError(f"{source} is over {MAX_FILE_BYTES >> 30} GiB; split it")
        more = file.read(_BLOCK_CHARACTERS)
        yield lines, "" if more else rest
        if not more:
            return
        text = rest + more


class _Reader:
    """Sorts rows by GPU into buffers that grow in place, so that a large log is held only once."""

    def __init__(self, layout: Layout, source: str) -> None:
        self._layout, self._parser = layout, RowParser(layout, source)
        self._log = Log(source, [])
        self._buffers: dict[int | None, defaultdict[str, bytearray]] = {}
        self._gpus: dict[int | None, Series] = {}
        self._recent: list[str] = []
        self._lines = 0

    def add(self, lines: list[str], unfinished: str) -> None:
        self._recent = [*self._recent, *lines[-32:]][-32:]
        if unfinished and self._is_cut(unfinished):
            self._parser.reject(unfinished)
        elif unfinished:
            lines = [*lines, unfinished]
        self._lines += len(lines)
        if self._lines > MAX_ROWS:
            raise _too_many_rows(self._log.source)
        if block := self._parser.parse(lines):
            self._keep(block)
        elif not self._gpus and self._parser.skipped_rows > _MAX_SKIPPED_BEFORE_A_ROW:
            raise self._no_rows()

    def finish(self) -> Log:
        log, parser = self._log, self._parser
        if not self._gpus:
            raise self._no_rows()
        for number in sorted(self._gpus, key=lambda number: number or 0):
            gpu = self._gpus[number]
            arrays: dict[str, Any] = {
                name: np.frombuffer(buffer, np.float64 if name in _WIDE else np.float32)
                for name, buffer in self._buffers.pop(number).items()
            }
            gpu.time_s = arrays.pop("time")
            gpu.readings = {name: a for name, a in arrays.items() if not np.isnan(a).all()}
            log.gpus.append(gpu)
        log.skipped_rows = parser.skipped_rows
        notes = {
            f"skipped {parser.skipped_rows} unreadable row(s), the first being "
            f"{parser.first_skipped[:60]!r}": parser.skipped_rows,
            f"{parser.unreadable_cells} cell(s) hold no usable number, and count as "
            "unknown": parser.unreadable_cells,
            "the log has no index column: GPUs are numbered as they first "
            "appear": parser.numbers_gpus_itself,
            "the dates could be day first or month first, and were read the way that keeps them "
            "closest together": parser.timestamps.took_the_nearer_date,
            "the log has no power readings: add power.draw to the query, or p to dmon's "
            "-s": not any(gpu.has("power_w") for gpu in log.gpus),
        }
        log.notes = [note for note, applies in notes.items() if applies]
        return log

    def _keep(self, block: Block) -> None:
        values = block.values
        values.setdefault("time", np.zeros(len(block.lines)))
        numbers = values.get("gpu", np.full(len(block.lines), -1))
        for key in np.flatnonzero(np.bincount(numbers.astype(int) + 1)) - 1:
            number, rows = None if key < 0 else int(key), np.flatnonzero(numbers == key)
            if number not in self._gpus:
                self._meet(number, self._parser.cells_of(block.lines[rows[0]]))
            for name in values.keys() & {*READINGS, "time"}:
                column = values[name][rows].astype(np.float64 if name in _WIDE else np.float32)
                self._buffers[number][name] += column.tobytes()
        if "source" in values:
            words = set(values["source"].tolist())
            self._log.simulated |= any(word.strip().lower() == b"simulated" for word in words)
        for name in values.keys() & {"xids", "workload"}:
            for row in np.flatnonzero((values[name] != b"") & (values[name] != b" ")):
                cell = self._parser.cells_of(block.lines[row]).get(name, "")
                if name == "workload":
                    self._log.workload = _workload(cell) or self._log.workload
                elif (gpu := self._gpus.get(int(numbers[row]))) is not None:
                    gpu.xids += map(int, re.findall(r"(?<![.,\d])[0-9]{1,9}", cell))

    def _meet(self, number: int | None, cells: dict[str, str]) -> None:
        if len(self._gpus) == MAX_GPUS:
            raise InputError(f"{self._log.source} has over {MAX_GPUS} GPUs; split it by machine")
        numbers = Cells(FIELDS["power_limit_w"])
        if numbers[cells.get("format_version", "")] > FORMAT_VERSION:
            raise InputError(
                f"{self._log.source} was written by a newer powerlog; upgrade guard-telemetry"
            )
        limit_w = numbers[cells.get("power_limit_w", "")]
        text = {name: cell.removeprefix("'") for name, cell in cells.items()}
        self._log.label = self._log.label or text.get("label") or None
        self._buffers[number] = defaultdict(bytearray)
        self._gpus[number] = Series(
            number,
            np.empty(0),
            {},
            uuid=text.get("uuid") or None,
            name=text.get("name") or None,
            power_limit_w=limit_w if 0 < limit_w < math.inf else None,
        )

    def _is_cut(self, line: str) -> bool:
        """Whether a last line with no line end stops short of how the rows before it end."""

        def ending(row: str) -> str:
            return re.sub(r"\d", "0", "".join(self._layout.split(row)[-1:]))

        ours = ending(line)
        others = {ending(row) for row in self._recent if re.search(r"\d", row)}
        if ours in others or not others:
            return False
        if ours.lstrip("0") and ours.lstrip("0") in {other.lstrip("0") for other in others}:
            return False
        return any(other.lstrip("0").startswith(ours.lstrip("0")) for other in others) and not any(
            other.isdigit() and len(other) <= len(ours) for other in others
        )

    def _no_rows(self) -> InputError:
        if not (line := self._parser.first_skipped):
            return InputError(f"{self._log.source} has a header but no rows; record for longer")
        cells, width = self._layout.split(line), len(self._layout.names)
        cause = "has no readable time, GPU index or reading; write times like 2026-01-31 12:00:00"
        if len(cells) != width:
            cause = (
                f"has {len(cells)} cells for {width} columns; check the header and the separator"
            )
        return InputError(f"{self._log.source} has no readable row: {line[:60]!r} {cause}")


def _count_lines(path: str) -> int:
    """Far quicker than parsing, so that a log past the limit is refused early."""
    with open(path, "rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))


def _too_many_rows(source: str) -> InputError:
    return InputError(f"{source} has over {MAX_ROWS:,} rows; split it")


def _workload(cell: str) -> dict[str, Any] | None:
    """The figures that `cycle` left in a cell, without anything that is no figure."""
    try:
        document = json.loads(cell, parse_constant=lambda _: None)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict):
        return None
    return {
        name: value if isinstance(value, int | float) and 0 <= value < 1e15 else None
        for name, value in document.items()
    }
