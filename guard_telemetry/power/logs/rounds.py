"""Tells apart GPUs that were logged with no index, and checks that no two things pass for one."""

from __future__ import annotations

import numpy as np
import pandas as pd

from guard_telemetry.errors import InputError
from guard_telemetry.power.logs.rows import MOST_GPUS_OF_A_HOST, OWNER
from guard_telemetry.power.series import Indices, Log, Series, Values

_LEAST_BUSY_PCT = 90
_LONGEST_STEP_IN_A_ROUND_S = 2.0  # a script may start nvidia-smi anew for each GPU
_LEAST_DIFFERENCE_W = 1.0
_ROWS_COMPARED = 10_000


def split_rounds(log: Log, interval_s: float | None) -> list[Series]:
    """The rows of several GPUs come in rounds of one each."""
    (whole,) = log.gpus
    steps_s = np.diff(whole.time_s)
    if len(steps_s) < 3:
        return log.gpus
    longest_s, usual_s = np.percentile(steps_s, (97, 25), method="higher")
    places = _places_in_rounds(steps_s, longest_s / 3)
    if places is None and usual_s < _LONGEST_STEP_IN_A_ROUND_S and (size := _period(whole)):
        # Rounds may have hardly a pause between them, so the watts must agree.
        places = _places_in_rounds(steps_s, (longest_s + usual_s) / 2 + 1e-4)
        if places is None or places.max() + 1 != size:
            log.notes.append(
                f"the log has no index column and was read as one GPU, but its watts repeat every "
                f"{size} rows: if they are {size} GPUs, add index to the query"
            )
            return log.gpus
    if places is None:
        return log.gpus
    size = int(places.max()) + 1
    if not np.any(whole.time_s % 1):
        if interval_s:
            return log.gpus
        raise InputError(
            f"{log.source} has {size} rows for each time and no index column: if they are "
            f"{size} GPUs, add index to the query; if they are one, give its --interval"
        )
    log.notes.append(f"the log has no index column: its bursts of rows were read as {size} GPUs")
    return [
        Series(
            number,
            whole.time_s[places == number],
            {name: values[places == number] for name, values in whole.readings.items()},
        )
        for number in range(size)
    ]


def refuse_mixed_gpus(log: Log, column: str) -> None:
    """A host may be renamed or a card replaced, but two that overlap in time are two GPUs."""
    for gpu in log.gpus:
        owners = gpu.readings.pop(OWNER, np.full(len(gpu), np.nan))
        order = pd.Series(gpu.time_s if gpu.time_s.any() else np.arange(len(gpu)))
        spans = order.groupby(owners).agg(["min", "max"]).sort_values("min")
        if (spans["min"] < spans["max"].shift()).any():
            raise InputError(
                f"{log.source} mixes the rows of several GPUs, going by {column!r}: split it by "
                "that column or give each GPU its own index; to read them as one, call it _ in "
                "--columns"
            )


def has_several_kinds(gpu: Series, kinds: Values) -> bool:
    """Whether the rows of other kinds give other watts for the moments of the commonest kind.

    A label such as idle and load does not: its rows take turns, and each has a moment of its own.
    """
    if kinds.min() == kinds.max():
        return False
    rows = pd.DataFrame({"at": gpu.time_s, "watts": gpu["power_w"]})
    is_usual = kinds == np.bincount(kinds.astype(int)).argmax()
    if lacks_times := rows["at"][is_usual].duplicated().mean() > 0.1:
        rows["at"] = np.arange(len(rows), dtype=float)
    usual, others = (rows[part].dropna().sort_values("at") for part in (is_usual, ~is_usual))
    if min(len(usual), len(others)) < 3:
        return False
    step = usual["at"].diff().median()
    starts_over = rows["at"].diff().min() < -step and rows["at"].diff().median() > 0
    reach = step * (0.6 if starts_over or lacks_times else 0.25)
    pairs = pd.merge_asof(others, usual, on="at", direction="nearest", tolerance=reach)
    gap = (pairs["watts_x"] / pairs["watts_y"] - 1).abs()
    return bool(gap.notna().mean() > 0.9 and gap.median() > (0 if starts_over else 0.1))


def note_doubtful_indices(log: Log) -> None:
    """A column named `gpu` may as well hold the utilization."""
    sizes = [len(gpu) for gpu in log.gpus]
    is_percent = any(_LEAST_BUSY_PCT <= (gpu.number or 0) <= 100 for gpu in log.gpus)
    if len(sizes) > 1 and (2 * np.median(sizes) < max(sizes) or is_percent):
        log.notes.append(
            "the GPUs' indices look like readings: if the column that was read as gpu is no "
            "index, call it _ or util in --columns"
        )


def _places_in_rounds(steps_s: Values, pause_s: float) -> Indices | None:
    """Each row's place in its round, if nearly all rounds between pauses have the same size."""
    firsts = np.flatnonzero(np.append(True, steps_s > pause_s))
    sizes = np.diff(firsts, append=len(steps_s) + 1)
    size = int(np.median(sizes))
    if len(sizes) < 2 or not 1 < size <= MOST_GPUS_OF_A_HOST or np.mean(sizes[:-1] == size) < 0.9:
        return None
    return np.asarray((np.arange(len(steps_s) + 1) - np.repeat(firsts, sizes)) % size)


def _period(series: Series) -> int | None:
    """How many rows apart the watts are far more alike than those of neighbouring rows."""
    power_w = np.nan_to_num(series["power_w"][:_ROWS_COMPARED])

    def difference_w(rows: int) -> float:
        return float(np.mean(np.abs(power_w[rows:] - power_w[:-rows])))

    if (neighbours_w := difference_w(1)) < _LEAST_DIFFERENCE_W:
        return None
    sizes = range(2, min(MOST_GPUS_OF_A_HOST, len(power_w) // 3) + 1)
    return next((size for size in sizes if difference_w(size) < neighbours_w / 2), None)
