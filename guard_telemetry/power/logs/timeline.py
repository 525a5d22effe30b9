"""Gives each GPU's rows a time that never falls, and says what had to be assumed for it."""

from __future__ import annotations

import numpy as np

from guard_telemetry.errors import InputError
from guard_telemetry.power.series import Log, Series, Values


def set_times(log: Log, has_times: bool, interval_s: float | None) -> None:
    """Replace the clock readings in each `time_s` with seconds since the log's start."""
    too_coarse = has_times and any(_is_coarse(gpu.time_s) for gpu in log.gpus)
    if not has_times or (too_coarse and interval_s):
        for gpu in log.gpus:
            gpu.time_s = np.arange(len(gpu)) * (interval_s or 1.0)
            gpu.has_times = interval_s is not None
        if interval_s is None:
            log.notes.append(
                "the log has no times: pass --interval S (dmon's default is 1) to get durations, "
                "energy and a verdict"
            )
        return
    if too_coarse:
        log.notes.append(
            "several samples share each timestamp and were spread evenly; --interval S overrides"
        )
    steps_back = swaps = 0
    for gpu in log.gpus:
        steps_s = np.diff(gpu.time_s)
        if np.count_nonzero(steps_s < 0) > 2 * np.count_nonzero(steps_s > 0):  # newest first
            gpu.time_s, steps_s = gpu.time_s[::-1], -steps_s[::-1]
            gpu.readings = {name: values[::-1] for name, values in gpu.readings.items()}
        if (steps_s < 0).any():
            swaps += _put_swapped_rows_back(gpu)
            steps_s = np.diff(gpu.time_s)
        if count := np.count_nonzero(steps_s < 0):
            steps_back = max(steps_back, int(count))
            gpu.time_s = gpu.time_s[0] + np.append(0, np.cumsum(np.maximum(steps_s, 0)))
        if too_coarse:
            gpu.time_s = _spread(gpu.time_s)
    start_s = min(gpu.time_s[0] for gpu in log.gpus)
    for gpu in log.gpus:
        # Unix time in a float is good to a fraction of a microsecond; 3 s must not be 2.9999999.
        gpu.time_s = np.round(gpu.time_s - start_s, 5)
    if swaps:
        log.notes.append(f"{swaps} pair(s) of rows were out of order, and were put back")
    if steps_back:
        log.notes.append(f"the clock steps back {steps_back} time(s); those steps count as no time")
    gaps_s = max((_gaps_s(gpu) for gpu in log.gpus), key=np.sum)
    if gaps_s.size:
        log.notes.append(
            f"{gaps_s.size} gap(s) of {gaps_s.sum():.0f} s in all count toward no energy or mean"
        )


def _put_swapped_rows_back(gpu: Series) -> int:
    """Two swapped rows make a step back between two long steps; a clock that is set does not."""
    steps_s = np.diff(gpu.time_s)
    usual_s = np.median(np.abs(steps_s))
    before_s, back_s, after_s = steps_s[:-2], steps_s[1:-1], steps_s[2:]
    is_swap = (back_s < 0) & (np.minimum(before_s, after_s) + back_s > usual_s / 2)
    firsts, order = np.flatnonzero(is_swap) + 1, np.arange(len(gpu))
    order[firsts], order[firsts + 1] = firsts + 1, firsts
    gpu.time_s = gpu.time_s[order]
    gpu.readings = {name: values[order] for name, values in gpu.readings.items()}
    return len(firsts)


def _gaps_s(gpu: Series) -> Values:
    steps_s = np.diff(gpu.time_s)
    return steps_s[steps_s > gpu.longest_step_s]


def _is_coarse(time_s: Values) -> bool:
    return bool(5 * np.count_nonzero(np.diff(time_s) == 0) > max(len(time_s), 5))


def _spread(time_s: Values) -> Values:
    firsts = np.flatnonzero(np.diff(time_s, prepend=-np.inf))
    if len(firsts) < 3:
        raise InputError("the log's timestamps hardly change; give its --interval in seconds")
    rows, stamps_s = np.arange(len(time_s)), time_s[firsts]
    # The first and last stamps cover only part of their tick, so they go by the others' pace.
    pace_s = np.median(np.diff(stamps_s)[1:] / np.diff(firsts)[1:])
    knots_s = [stamps_s[1] - pace_s * firsts[1], *stamps_s[1:]]
    knots_s.append(stamps_s[-1] + pace_s * (len(rows) - firsts[-1]))
    return np.asarray(np.interp(rows, np.append(firsts, len(rows)), knots_s))
