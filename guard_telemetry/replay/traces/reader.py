"""Reads a request trace: JSON lines, a table, or a server's own log."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.numbers import read_numbers
from guard_telemetry.inputs.reader import open_table
from guard_telemetry.inputs.table import Subject
from guard_telemetry.replay.records import EngineConfig, Request
from guard_telemetry.replay.trace import MAX_REQUESTS, MAX_TOKENS, ReadOptions, Trace
from guard_telemetry.replay.traces import access
from guard_telemetry.replay.traces.arrivals import read_arrivals_s
from guard_telemetry.replay.traces.columns import Columns, find_columns

TRACE = Subject(
    noun="trace",
    row_noun="request",
    max_rows=MAX_REQUESTS,
    max_line_chars=1_000_000,
    skips_bad_rows=False,
    find_columns=find_columns,
    essentials=("date", "input", "output", "hash_ids"),
    tools=access.TOOLS,
    expand=access.expand_benchmark,
    lacks="found no column of arrival times",
    example="timestamp,input_tokens,output_tokens",
)
_HASH_TOKENS = (EngineConfig.hash_tokens, 16, 32, 64, 128, 256, 1024)
_MEANINGS = {"time": "arrival time", "input": "input tokens", "output": "output tokens"}


def read_trace(path: str, options: ReadOptions | None = None) -> Trace:
    options = options or ReadOptions()
    columns = Columns(open_table(path, TRACE, options.columns))
    notes = [f"{note[0].upper()}{note[1:]}." for note in columns.table.notes()]
    is_server_log = "ran_model" in columns.found
    if "ran_model" in columns.cells:
        _keep_model_requests(columns, notes)
    inputs = _read_lengths(columns, "input", options.input_tokens, options)
    outputs = _read_lengths(columns, "output", options.output_tokens, options)
    hash_tokens = _hash_tokens(inputs, columns.id_counts) if "input" in columns.cells else None
    arrivals_s = read_arrivals_s(columns, options, hash_tokens, notes)
    steps_s = np.diff(np.unique(arrivals_s))
    is_even = len(steps_s) > 20 and np.ptp(steps_s) < steps_s[0] / 10
    if is_even and len(columns.found) == 1 < len(columns.table.names):
        notes.append("The rows are evenly spaced, like a metric's, but each counts as one request.")
    for side, default in (("input", options.input_tokens), ("output", options.output_tokens)):
        if side not in columns.cells:
            notes.append(f"The trace has no {side} lengths: each is {default} (--{side}-tokens).")
    if not options.hash_tokens and hash_tokens not in (None, EngineConfig.hash_tokens):
        notes.append(f"Going by the prompts, a hash id is {hash_tokens} tokens (--hash-tokens).")
    hash_ids = columns.hash_ids() or [()] * len(inputs)
    meanings = {column.place: _MEANINGS.get(name, name) for name, column in columns.found.items()}
    use = None if is_server_log else columns.table.column_use(meanings)
    del columns  # its cells take as much memory as the requests
    requests = [
        Request(n, arrivals_s.item(row), inputs[row], outputs[row], hash_ids[row])
        for n, row in enumerate(map(int, np.argsort(arrivals_s, kind="stable")))
    ]
    return Trace(requests, notes, use, options.hash_tokens or hash_tokens or Trace.hash_tokens)


def _keep_model_requests(columns: Columns, notes: list[str]) -> None:
    ran_model = columns.cells["ran_model"] != ""
    if ran_model.all():
        return
    if ran_model.any():
        notes.append(
            f"{np.count_nonzero(~ran_model):,} logged request(s) ran no model and were left out: "
            "those that were no POST, failed, or managed the server."
        )
        columns.keep(ran_model)
    elif "/" in columns.cells["time"][0][:3]:  # behind a web server, any route may run a model
        notes.append("No logged request is a POST that was served, so every one of them counts.")
    else:
        raise InputError(
            f"{columns.table.source} holds no request that ran the model: give a longer log"
        )


def _read_lengths(columns: Columns, side: str, default: int, options: ReadOptions) -> list[int]:
    if side not in columns.cells:
        return [default] * len(columns.cells["time"])
    codes, cells = pd.factorize(columns.cells[side])
    readings = [
        np.where((values % 1 == 0) & (values >= 0) & (values <= MAX_TOKENS), values, np.nan)[codes]
        for values in read_numbers(cells, options.decimal or columns.table.decimal)
    ]
    expected = f"a whole number of tokens from 0 to {MAX_TOKENS:,}"
    return list(columns.settle(side, readings, expected, "--decimal").astype(int).tolist())


def _hash_tokens(inputs: list[int], id_counts: Sequence[int]) -> int | None:
    """The tokens for which an id stands, if one size fits nearly every prompt."""
    counts = np.asarray(id_counts)
    if not counts.any():
        return None
    tokens, counts = np.array(inputs)[counts > 0], counts[counts > 0]
    fits = (size for size in _HASH_TOKENS if np.mean(np.abs(tokens / size - counts) < 1) >= 0.9)
    return next(fits, None)
