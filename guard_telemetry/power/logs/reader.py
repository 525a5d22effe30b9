"""Reads a power log: a recording, or what nvidia-smi, another tool or someone's script wrote."""

from __future__ import annotations

import json
import math
import os
import re
from collections import defaultdict
from typing import Any

import numpy as np

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.detect import open_table
from guard_telemetry.inputs.names import listed
from guard_telemetry.inputs.table import Chunk, Subject, Table, Texts
from guard_telemetry.power.logs import rounds
from guard_telemetry.power.logs.clock import set_times
from guard_telemetry.power.logs.columns import FIELDS, find_columns
from guard_telemetry.power.logs.metrics import expand_prometheus, join_metrics
from guard_telemetry.power.logs.rows import Cells, GpuRows, RowParser
from guard_telemetry.power.logs.tools import TOOLS
from guard_telemetry.power.record.recording import FORMAT_VERSION
from guard_telemetry.power.series import Log, Series

MAX_GPUS = 64
POWER_LOG = Subject(
    row_noun="sample",
    max_rows=10_000_000,
    max_line_chars=1 << 16,
    skips_bad_rows=True,
    find_columns=find_columns,
    essentials=("power_w", "time", "gpu"),
    tools=TOOLS,
    expand=expand_prometheus,
    lacks="this is not a GPU log: it has no column such as power_w, power.draw or watts",
    example="timestamp,index,power.draw,utilization.gpu",
)
# Any other reading is a float32, whose seven digits the energy counter would pass.
_TYPES = {"row": np.int32, "lost": np.uint8, "energy_j": np.float64}
_OF_THE_FILE = ("label", "format_version")
_SHARE_OF_POWER = re.compile(r"power.*(%|percent)", re.IGNORECASE)
_REMARKS = ("source", "workload", "xids")  # a recording's columns that are no readings


def read_log(
    path: str | os.PathLike[str],
    columns: list[str] | None = None,
    interval_s: float | None = None,
) -> Log:
    """Read `path`, or standard input for `-`.

    `columns` names the columns in place of any header, and `interval_s` serves a log with no times.
    """
    table = join_metrics(open_table(os.fspath(path), POWER_LOG, columns))
    parser = RowParser(table)
    log = _Reader(table, parser).read()
    if log.gpus[0].number is None:
        log.gpus = rounds.split_rounds(log, interval_s)
    if parser.owner:
        rounds.refuse_mixed_gpus(log, parser.owner.name)
    rounds.note_doubtful_indices(log)
    set_times(log, bool(parser.clock.meanings), interval_s)
    return log


class _Reader:
    """Sorts rows by GPU into buffers that grow in place, so that a large log is held only once."""

    def __init__(self, table: Table, parser: RowParser) -> None:
        self._table, self._parser = table, parser
        self._places = {name: columns[0].place for name, columns in parser.found.items()}
        self._log = Log(table.source, [])
        self._buffers: dict[int | None, defaultdict[str, bytearray]] = {}
        self._gpus: dict[int | None, Series] = {}

    def read(self) -> Log:
        remarks = {self._places[name] for name in _REMARKS if name in self._places}
        parser = self._parser
        for chunk in self._table.chunks(parser.clock.texts, parser.quantities | remarks):
            sources, workloads, xids = (self._spellings(chunk, name) for name in _REMARKS)
            self._log.simulated |= any(source.strip().lower() == "simulated" for source in sources)
            for cell in workloads:
                self._log.workload = _workload(cell) or self._log.workload
            for rows in parser.parse(chunk):
                if rows.number not in self._gpus:
                    self._meet(rows, chunk.row(rows.in_chunk[0]))
                for name, values in (*rows.readings.items(), ("row", rows.in_log)):
                    column = values.astype(_TYPES.get(name, np.float32))
                    self._buffers[rows.number][name] += column.tobytes()
                if xids:
                    self._keep_xids(chunk.texts(self._places["xids"])[rows.in_chunk], rows.number)
        if not self._gpus:
            raise self._table.no_rows()
        return self._finish()

    def _finish(self) -> Log:
        log, table, parser = self._log, self._table, self._parser
        seconds = parser.clock.seconds()
        for number in sorted(self._gpus, key=lambda number: number or 0):
            gpu = self._gpus[number]
            arrays: dict[str, Any] = {
                name: np.frombuffer(buffer, _TYPES.get(name, np.float32))
                for name, buffer in self._buffers.pop(number).items()
            }
            gpu.time_s = seconds[arrays.pop("row")]
            if (is_lost := arrays.pop("lost")).any():
                arrays["lost"] = is_lost.astype(np.float32)
            gpu.readings = {name: a for name, a in arrays.items() if not np.isnan(a).all()}
            for name, column in parser.kinds.items():
                if rounds.has_several_kinds(gpu, gpu.readings.pop(name)):
                    raise table.several_kinds(column, parser.codes[column.place])
            log.gpus.append(gpu)
        if "format_version" not in self._places:  # a recording's columns need no telling
            parser.refuse_runs(log.gpus[0].time_s)
            log.columns = table.column_use(parser.meanings)
        log.skipped_rows = table.skipped_rows
        log.notes = table.notes()
        if count := parser.unreadable_cells:
            log.notes.append(f"{count} cell(s) hold no usable number, and count as unknown")
        self._scale_fractions()
        if not any(gpu.has("power_w") for gpu in log.gpus):
            log.notes.append(f"the log has no power readings; {self._why_no_power()}")
        return log

    def _why_no_power(self) -> str:
        labels = self._table.labels
        if share := next(filter(_SHARE_OF_POWER.search, labels), None):
            return f"{share!r} is a percentage of the card's limit: log its watts too"
        may_be_one = "power_w" not in self._places and len(self._parser.meanings) < len(labels)
        return (
            f"its columns are {listed(labels)}: add power.draw to the query or p to dmon's -s"
            + ", or name the column with --columns" * may_be_one
        )

    def _scale_fractions(self) -> None:
        """Some scripts write a utilization of 95% as 0.95."""
        name = "utilization_pct"
        gpus = [gpu for gpu in self._log.gpus if gpu.has(name)]
        if not gpus or (column := self._parser.found[name][0]).scale:
            return
        if column.known_as in (name, "utilization.gpu", "sm"):
            return
        highest = max(np.nanmax(gpu[name]) for gpu in gpus)
        if highest <= 1 and any(np.any(gpu[name] % 1 > 0) for gpu in gpus):
            for gpu in gpus:
                gpu.readings[name] = gpu[name] * 100
            self._log.notes.append(
                f"{column.name!r} never passes 1, and was read as a fraction; --columns can call "
                "it util[%]"
            )

    def _meet(self, rows: GpuRows, row: list[str]) -> None:
        if len(self._gpus) == MAX_GPUS:
            raise InputError(
                f"{self._log.source} has over {MAX_GPUS} GPUs; split it by machine or, if its "
                "index counts rows, call that column _ in --columns"
            )
        places = {name: at for name, at in self._places.items() if name in _OF_THE_FILE}
        places |= {name: columns[0].place for name, columns in rows.card.items()}
        text = {name: row[place].removeprefix("'") for name, place in places.items()}
        version = text.get("format_version", "")
        if Cells("format_version").parse([version])[0] > FORMAT_VERSION:
            raise InputError(
                f"{self._log.source} was written by a newer powerlog; upgrade guard-telemetry"
            )
        limit_w = math.nan
        for column in rows.card.get("power_limit_w", []):
            limit_w = Cells("power_limit_w", column.scale).parse([row[column.place]]).item()
        self._log.label = self._log.label or text.get("label") or None
        self._buffers[rows.number] = defaultdict(bytearray)
        self._gpus[rows.number] = Series(
            rows.number,
            np.empty(0),
            {},
            uuid=text.get("uuid") or None,
            name=text.get("name") or None,
            power_limit_w=limit_w if 0 < limit_w <= FIELDS["power_limit_w"].highest else None,
        )

    def _spellings(self, chunk: Chunk, name: str) -> list[str]:
        if name not in self._places:
            return []
        return [str(cell) for cell in chunk.cells[self._places[name]].unique() if cell]

    def _keep_xids(self, cells: Texts, number: int | None) -> None:
        text = " ".join(map(str, filter(None, cells)))
        self._gpus[number].xids += map(int, re.findall(r"(?<![.,\d])[0-9]{1,9}", text))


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
