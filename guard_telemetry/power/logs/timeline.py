"""Gives each GPU's rows a time that never falls, and says what had to be assumed for it."""

from __future__ import annotations

import numpy as np

from guard_telemetry.errors import InputError
from guard_telemetry.power.series import Log, Values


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
    steps_back = 0
    for gpu in log.gpus:
        steps_s = np.diff(gpu.time_s)
        is_newest_first = np.count_nonzero(steps_s < 0) > 2 * np.count_nonzero(steps_s > 0)
        # Two swapped rows step back by one step; a clock that is set goes further.
        if is_newest_first or 0 > steps_s.min(initial=0) > -1.5 * np.median(steps_s):
            order = np.s_[::-1] if is_newest_first else gpu.time_s.argsort(kind="stable")
            gpu.time_s, steps_s = gpu.time_s[order], np.diff(gpu.time_s[order])
            gpu.readings = {name: values[order] for name, values in gpu.readings.items()}
        if count := np.count_nonzero(steps_s < 0):
            steps_back = max(steps_back, int(count))
            gpu.time_s = gpu.time_s[0] + np.append(0, np.cumsum(np.maximum(steps_s, 0)))
        if too_coarse:
            gpu.time_s = _spread(gpu.time_s)
    start_s = min(gpu.time_s[0] for gpu in log.gpus)
    for gpu in log.gpus:
        # Unix time in a float is good to a fraction of a microsecond; 3 s must not be 2.9999999.
        gpu.time_s = np.round(gpu.time_s - start_s, 5)
    if steps_back:
        log.notes.append(f"the clock steps back {steps_back} time(s); those steps count as no time")
    gaps_s = max((np.diff(gpu.time_s) - gpu.steps_s() for gpu in log.gpus), key=np.sum)
    if gaps := np.count_nonzero(gaps_s):
        lost_s = gaps_s.sum()
        log.notes.append(f"{gaps} gap(s) of {lost_s:.0f} s in all count toward no energy or mean")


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
