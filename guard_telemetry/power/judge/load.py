"""Tells which samples show a load, and which only look like one: a blip, or a kernel that spins."""

from __future__ import annotations

import numpy as np

from guard_telemetry.power.logs.columns import PHASE_LOAD
from guard_telemetry.power.sample import IDLE_PSTATE
from guard_telemetry.power.series import Mask, Series, is_flat, known, median, runs

BUSY_PCT, PINNED_PCT = 5, 95
CUDA_PSTATES = (1, 2)  # where a context puts a GeForce card; graphics put it in P0, P3 or P5
CONTEXT_MIB = 200  # less than most CUDA contexts take
LONGEST_BLIP_S = 2.0
POWER_LAG_S = 1.0  # most cards give the mean of the last second
_BLIP_PCT, _BLIP_W = 25, 40.0  # more than drawing a window takes
_GRAPHICS_BLIP_W = 80.0  # a large card that leaves P8 for a moment, and not for CUDA's P2
_MOST_SPINNING_W = 200.0  # for a card whose limit is not known


def find_load(gpu: Series) -> Mask:
    utilization = gpu["utilization_pct"]
    # At idle clocks, drawing a desktop is enough to show some utilization.
    busy = (utilization >= BUSY_PCT) & ~(gpu["pstate"] >= IDLE_PSTATE)
    if gpu.has("power_w"):
        busy &= ~_blips(gpu, busy)
        low_w, high_w = np.nanmin(gpu["power_w"]), np.nanmax(gpu["power_w"])
        if high_w > max(1.8 * low_w, low_w + 30):
            busy |= np.isnan(utilization) & (gpu["power_w"] > (low_w + high_w) / 2)
    requested = gpu["phase"] == PHASE_LOAD
    if np.any(requested & (busy | (utilization > 0))):
        # `cycle` knows when its requests ended: a few bursts after that are what keeps a card up.
        later = gpu.time_s > gpu.time_s[requested][-1] + 2
        if later.any() and busy[later].mean() < 0.3:
            busy &= ~later
        busy |= requested
    return busy


def find_spin(gpu: Series, busy: Mask) -> int | None:
    """Where a last stretch begins that shows 100% like a load, but at low, flat power."""
    if not (gpu["utilization_pct"][-1] >= PINNED_PCT and gpu.has("power_w")):
        return None
    power_w, requested = gpu["power_w"], gpu["phase"] == PHASE_LOAD
    level_w = median(power_w[-5:]) or 0.0
    is_other = requested | (gpu["utilization_pct"] < PINNED_PCT)
    is_other |= np.abs(power_w - level_w) > max(3, 0.1 * level_w)
    first = int(np.flatnonzero(is_other)[-1]) + 1 if is_other.any() else 0
    is_long = first < len(gpu) and gpu.time_s[-1] - gpu.time_s[first] >= 10
    if not (is_long and is_flat(power_w[first:], 0.05)):
        return None
    if gpu.power_limit_w is not None and level_w >= 0.5 * gpu.power_limit_w:
        return None
    # A light, steady load looks the same, so one more sign is needed.
    load_w = known(power_w[:first][busy[:first]])
    follows_load = requested.any() or (load_w.size and np.percentile(load_w, 90) > 1.8 * level_w)
    uses_no_memory = np.all(gpu["memory_utilization_pct"][first:] <= 1)
    uses_no_memory |= np.all(gpu["memory_used_mib"][first:] < CONTEXT_MIB)
    rest_w = known(power_w[:first][~busy[:first]])
    adds_little = rest_w.size >= 5 and level_w / 1.5 <= np.percentile(rest_w, 10) < level_w / 1.05
    is_low = gpu.power_limit_w is not None or level_w <= _MOST_SPINNING_W
    return first if follows_load or (is_low and (uses_no_memory or adds_little)) else None


def allowance_w(level_w: float) -> float:
    """The most that still counts as this level: a card that is warm from its load leaks more."""
    return 1.2 * level_w + 3


def _blips(gpu: Series, used: Mask) -> Mask:
    """Short runs of slight utilization that leave the power where it was, as on a desktop."""
    if not used.any():
        return used
    time_s, power_w, (firsts, lasts) = gpu.time_s, gpu["power_w"], runs(used)
    floor_w = allowance_w(float(np.nanpercentile(power_w, 10)))
    is_graphics = np.any(gpu["pstate"] >= IDLE_PSTATE) & ~np.isin(gpu["pstate"], CUDA_PSTATES)
    most_w = np.maximum(floor_w, np.where(is_graphics, _GRAPHICS_BLIP_W, _BLIP_W))
    is_slight = (power_w <= most_w) & (gpu["utilization_pct"] < _BLIP_PCT)
    afters = np.minimum(np.searchsorted(time_s, time_s[lasts] + POWER_LAG_S), len(gpu) - 1)
    is_blip = np.logical_and.reduceat(~used | is_slight, firsts) & (power_w[afters] <= floor_w)
    is_blip &= time_s[lasts] - time_s[firsts] <= LONGEST_BLIP_S
    blips = np.zeros(len(gpu), bool)
    blips[used] = np.repeat(is_blip, lasts - firsts + 1)
    return blips
