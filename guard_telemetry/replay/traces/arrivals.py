"""Works out when a trace's requests arrived, and says what had to be assumed for it."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd

from guard_telemetry.errors import InputError
from guard_telemetry.inputs import times
from guard_telemetry.inputs.names import UNITS_S
from guard_telemetry.inputs.numbers import Floats
from guard_telemetry.inputs.times import DAY_S, HOUR_S, Spelling
from guard_telemetry.replay.records import EngineConfig
from guard_telemetry.replay.trace import MAX_SPAN_S, ReadOptions
from guard_telemetry.replay.traces.columns import A_TIME, Columns

_SHORTEST_TRACE_S, _MOST_REQUESTS_PER_S = 10, 200
_MOST_SPREADSHEET_DAYS = 32  # as seconds, too short a trace to say anything of idling


def read_arrivals_s(
    columns: Columns, options: ReadOptions, hash_tokens: int | None, notes: list[str]
) -> Floats:
    """Seconds since the first arrival, in the order of the rows."""
    cells = columns.cells["time"]
    spelling = times.spelling_of(cells[:1])
    if spelling is None or spelling is Spelling.MINUTES:  # which has lost its hours
        raise columns.error("time", 0, f"is not {A_TIME}")
    readings = times.read_times(cells, spelling, options.decimal or columns.table.decimal)
    unit_s = 1.0
    if spelling is Spelling.NUMBER:
        values = columns.settle("time", readings, A_TIME, "--decimal")
        unit_s = _unit_s(columns, values, options, hash_tokens, notes)
    else:
        if order := options.date_order or ("dmy" if "." in cells[0][:3] else None):
            readings = [readings[times.DATE_ORDERS.index(order)]]
        kind = "a date and time" if spelling is Spelling.DATE else "a time"
        values = columns.settle("time", readings, f"{kind} like the first row's", "--date-order")
        if spelling is Spelling.CLOCK:
            values = _with_days(values, notes)
        if len(values) >= 20 and not np.any(values % 60):
            notes.append(
                "The times have no seconds, which makes gaps that the traffic did not have."
            )
    if "duration" in columns.cells:
        took = [re.sub(r"[^ -~]+", "u", cell) for cell in columns.cells["duration"]]
        took_s = pd.to_timedelta(took, errors="coerce").total_seconds().to_numpy()
        values = values - columns.settle("duration", [took_s], "a duration such as 1m5s", "")
        notes.append("A request is logged as it ends, so its duration was taken off its time.")
    first, last = float(values.min()), float(values.max())
    if (last - first) * unit_s > MAX_SPAN_S:
        middle = float(np.sort(values)[len(values) // 2])
        row = int(values.argmin() if middle - first > last - middle else values.argmax())
        problem = "makes the trace over 400 days long: check it and --time-unit"
        raise columns.error("time", row, problem)
    return (values - first) * unit_s


def _with_days(times_s: Floats, notes: list[str]) -> Floats:
    with_days_s = times.past_midnight(times_s)
    steps_s = np.diff(with_days_s)
    if np.all(steps_s > -HOUR_S) or np.all(steps_s <= 0):  # oldest first, or newest
        return with_days_s
    if np.ptp(times_s) < DAY_S:
        notes.append(
            "The times have no dates and go back by hours, so they were read as one day's; "
            "add a date column if they are of several."
        )
    return times_s


def _unit_s(
    columns: Columns,
    values: Floats,
    options: ReadOptions,
    hash_tokens: int | None,
    notes: list[str],
) -> float:
    if options.time_unit:
        return UNITS_S[options.time_unit]
    column = columns.found["time"]
    if unit_s := times.known_unit_s(values.min(), column.scale, column.name):
        return unit_s
    is_dated = times.SPREADSHEET_DAYS[0] < values.min() < times.SPREADSHEET_DAYS[1]
    if is_dated and np.any(values % 1) and np.ptp(values) < _MOST_SPREADSHEET_DAYS:
        notes.append("Arrival times are read as a spreadsheet's days; --time-unit says otherwise.")
        return DAY_S
    names = [columns.found[name].known_as for name in ("time", "input") if name in columns.found]
    is_bailians = {"chat_id", "parent_chat_id"} <= set(columns.table.labels)
    unit = "seconds"
    if names == ["timestamp", "input_length"] and not is_bailians:
        # Mooncake's trace is in whole milliseconds. Bailian's has the same names, with seconds.
        signs = hash_tokens == EngineConfig.hash_tokens, not np.any(values % 1)
        span_s = float(np.ptp(values)) * UNITS_S["ms"]
        may_be_ms = span_s >= max(_SHORTEST_TRACE_S, len(values) / _MOST_REQUESTS_PER_S)
        if all(signs) and may_be_ms:
            return UNITS_S["ms"]
        if any(signs):
            unit = "milliseconds"
        elif may_be_ms:
            raise InputError(
                f"the times of {columns.table.source} may be milliseconds, as in Mooncake's "
                "trace, or seconds, as in Bailian's: say which with --time-unit"
            )
    notes.append(f"Arrival times are read as {unit}; --time-unit says otherwise.")
    return UNITS_S["s" if unit == "seconds" else "ms"]
