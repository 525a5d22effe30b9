"""Decides, sample by sample, whether a card is under load and whether it is in its idle state.

No one column tells: the best evidence that the log has is used, and named.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from guard_telemetry.power.logs.columns import PHASE_LOAD
from guard_telemetry.power.series import Mask, Series, Values, is_flat, known, median

BUSY_PCT = 5
IDLE_PSTATE, DISPLAY_PSTATE = 8, 5  # a card that drives several displays may rest in P5
IDLE_SM_CLOCK_MHZ = 600  # cards idle at 135 to 544 MHz
IDLE_MEM_CLOCK_MHZ = 810  # GDDR steps down to this or lower; HBM never moves, and starts at 877
FULL_GDDR_CLOCK_MHZ = 5000  # no HBM runs this fast
CONTEXT_MIB = 200  # less than any CUDA context takes
_GEFORCE = re.compile(r"geforce|titan|gtx|rtx ?\d0[5-9]0", re.IGNORECASE)


@dataclass(frozen=True)
class Bar:
    """What counts as idle: `reading` at or below `limit`, or at or above it for a P-state."""

    reading: str
    limit: float
    description: str

    def is_met(self, values: Values) -> Mask:
        return values >= self.limit if self.reading == "pstate" else values <= self.limit


@dataclass(frozen=True)
class States:
    busy: Mask
    idle: Mask
    judged: Mask  # the samples that are busy, or have the reading that the bar needs
    bar: Bar | None
    spinning_from: int | None  # where a last stretch of full utilization at low, flat power begins
    reference_w: float | None  # the card's own level, before the load or in the baseline
    context_cost_w: float | None
    context_unknown: bool  # the bar comes from a card with no process, which now has one
    frozen_sensor: bool


def classify(
    gpu: Series, baseline: Series | None = None, max_idle_w: float | None = None
) -> States:
    frozen = _is_frozen(gpu)
    busy = find_load(gpu)
    if max_idle_w is not None:
        busy &= ~(np.isnan(gpu["utilization_pct"]) & (gpu["power_w"] <= max_idle_w))
    if (spinning_from := _spinning_from(gpu, busy)) is not None:
        busy[spinning_from:] = False
    before = np.arange(len(gpu)) < (np.argmax(busy) if busy.any() else len(gpu))
    held = _holds_context(gpu)
    bare_w, context_w = _level_w(gpu, before & ~held), _level_w(gpu, before & held)
    if not busy.any():
        # With no load to compare with, only a card that nothing holds is known to be at rest.
        is_free = gpu.has("compute_processes") or gpu.has("memory_used_mib")
        is_free = is_free and is_flat(gpu["power_w"][~held], 0.15)
        bare_w = bare_w if is_free and not np.any(gpu["memory_used_mib"][~held] > 1000) else None
        context_w = context_w if bare_w is not None else None

    cost_w = None
    reference_w, origin = (
        context_w or bare_w,
        "before the load" if busy.any() else "with no process",
    )
    bar = _state_bar(gpu, before, baseline)
    must_step_down = is_geforce(gpu) or (bar is not None and bar.limit == DISPLAY_PSTATE)
    if baseline is not None and (rest := _resting(baseline)).any():
        reference_w, origin = median(baseline["power_w"][rest]), "in the baseline"
        if bar and not must_step_down and _mostly_misses(bar, baseline, rest):
            bar = None
    elif bare_w and context_w and context_w > _allowance_w(bare_w) and not must_step_down:
        # An unnamed card whose power more than doubles may well be a GeForce that is kept awake.
        if gpu.name or context_w <= 2 * bare_w:
            cost_w, origin = context_w - bare_w, "with a bare CUDA context"
            if bar and not np.any(bar.is_met(gpu[bar.reading]) & held & ~before):
                bar = None
        else:
            reference_w = bare_w
    if max_idle_w is not None:
        bar = Bar("power_w", max_idle_w, f"{max_idle_w:g} W or less")
    elif bar is None and reference_w is not None:
        limit_w = _allowance_w(reference_w)
        bar = Bar("power_w", limit_w, f"{limit_w:.0f} W or less ({reference_w:.0f} W {origin})")
    if bar is not None and (not gpu.has(bar.reading) or (frozen and bar.reading == "power_w")):
        bar = None

    asleep = gpu["asleep"] == 1
    if bar is None and asleep.any():
        bar = Bar("pstate", IDLE_PSTATE, "suspended")
    values = gpu[bar.reading if bar else "nothing"]
    idle = ((bar.is_met(values) if bar else asleep) | asleep) & ~busy
    if spinning_from is not None:
        idle[spinning_from:] = False
    context_unknown = (
        bar is not None
        and bar.reading in ("power_w", "sm_clock_mhz")
        and not (must_step_down or baseline or max_idle_w or context_w)
        and bool(held[~before].any() and not np.any(idle & held))
    )
    judged = busy | asleep | ~np.isnan(values)
    return States(
        busy, idle, judged, bar, spinning_from, reference_w, cost_w, context_unknown, frozen
    )


def find_load(gpu: Series) -> Mask:
    utilization = gpu["utilization_pct"]
    # At idle clocks, drawing a desktop is enough to show some utilization.
    busy = (utilization >= BUSY_PCT) & ~(gpu["pstate"] >= IDLE_PSTATE)
    if gpu.has("power_w") and (is_blind := np.isnan(utilization)).any():
        low_w, high_w = np.nanmin(gpu["power_w"]), np.nanmax(gpu["power_w"])
        if high_w > max(1.8 * low_w, low_w + 30):
            busy |= is_blind & (gpu["power_w"] > (low_w + high_w) / 2)
    requested = gpu["phase"] == PHASE_LOAD
    if np.any(requested & (busy | (utilization > 0))):
        # `cycle` knows when its requests ended: a few bursts after that are what keeps a card up.
        later = gpu.time_s > gpu.time_s[requested][-1] + 2
        if later.any() and busy[later].mean() < 0.3:
            busy &= ~later
        busy |= requested
    return busy


def is_geforce(gpu: Series) -> bool:
    """Whether the card is known to step down with a model loaded. Data-centre cards have no P2."""
    if gpu.name and _GEFORCE.search(gpu.name):
        return True
    return bool(np.any(gpu["pstate"] == 2)) or (
        not gpu.name and bool(np.any(gpu["mem_clock_mhz"] >= FULL_GDDR_CLOCK_MHZ))
    )


def _state_bar(gpu: Series, before: Mask, baseline: Series | None) -> Bar | None:
    """The first of P-state, memory clock, SM clock and PCIe generation that this card lowers."""

    def seen(reading: str) -> Values:
        sources = [gpu] if baseline is None else [gpu, baseline]
        return known(np.concatenate([series[reading] for series in sources]))

    geforce = is_geforce(gpu)
    if gpu.has("pstate"):
        deepest = seen("pstate").max()
        rests_in_p5 = before.any() and not before.all() and median(gpu["pstate"][before]) == 5
        if deepest < IDLE_PSTATE and rests_in_p5:
            return Bar("pstate", DISPLAY_PSTATE, "P5, as before the load")
        if deepest >= IDLE_PSTATE or geforce:
            return Bar("pstate", IDLE_PSTATE, "P8")
    if gpu.has("mem_clock_mhz"):
        lowest, highest = seen("mem_clock_mhz").min(), seen("mem_clock_mhz").max()
        if geforce or lowest <= 405 or lowest <= min(IDLE_MEM_CLOCK_MHZ, highest / 2):
            limit = min(lowest, IDLE_MEM_CLOCK_MHZ)
            return Bar("mem_clock_mhz", limit, f"a memory clock of {limit:.0f} MHz")
    if gpu.has("sm_clock_mhz") and (geforce or seen("sm_clock_mhz").min() <= IDLE_SM_CLOCK_MHZ):
        description = f"an SM clock of {IDLE_SM_CLOCK_MHZ} MHz or less"
        return Bar("sm_clock_mhz", IDLE_SM_CLOCK_MHZ, description)
    if gpu.has("pcie_gen") and (lowest := seen("pcie_gen").min()) < min(3, seen("pcie_gen").max()):
        return Bar("pcie_gen", lowest, f"PCIe generation {lowest:.0f}")
    return None


def _allowance_w(level_w: float) -> float:
    """A card that is still warm from its load leaks more than it did before."""
    return 1.2 * level_w + 3


def _level_w(gpu: Series, rows: Mask) -> float | None:
    time_s = gpu.time_s[rows]
    if len(time_s) < 2 or time_s[-1] - time_s[0] < 1:
        return None
    return median(gpu["power_w"][rows])


def _holds_context(gpu: Series) -> Mask:
    if np.any(gpu["compute_processes"] > 0) or not gpu.has("memory_used_mib"):
        return gpu["compute_processes"] > 0
    memory_mib = gpu["memory_used_mib"]
    free_mib = np.nanmin(memory_mib)
    return memory_mib > (free_mib if free_mib < 1000 else 0) + CONTEXT_MIB


def _resting(gpu: Series) -> Mask:
    """A baseline's samples at rest: the later half of those after its load, or else before it."""
    busy, rows = np.flatnonzero(find_load(gpu)), np.arange(len(gpu))
    if not busy.size:
        return rows >= len(gpu) // 2
    after = rows > (busy[-1] + len(gpu)) // 2
    resting: Mask = after if after.sum() >= 3 else rows < busy[0]
    return resting


def _mostly_misses(bar: Bar, gpu: Series, rows: Mask) -> bool:
    values = known(gpu[bar.reading][rows])
    return bool(values.size and bar.is_met(values).mean() < 0.5)


def _is_frozen(gpu: Series) -> bool:
    def spread(reading: str) -> float:
        return float(np.ptp(known(gpu[reading]))) if gpu.has(reading) else 0.0

    is_constant = gpu.has("power_w") and len(gpu) >= 10 and spread("power_w") == 0
    return is_constant and (spread("temperature_c") >= 5 or spread("utilization_pct") >= 50)


def _spinning_from(gpu: Series, busy: Mask) -> int | None:
    """A kernel that waits shows 100% like a load, at well under the power of the load before."""
    if not (gpu["utilization_pct"][-1] >= 95 and gpu.has("power_w")):
        return None
    power_w = gpu["power_w"]
    level_w = median(power_w[-5:]) or 0.0
    is_other = (gpu["utilization_pct"] < 95) | (np.abs(power_w - level_w) > max(3, 0.1 * level_w))
    is_other |= gpu["phase"] == PHASE_LOAD
    first = int(np.flatnonzero(is_other)[-1]) + 1 if is_other.any() else 0
    load_w = known(power_w[:first][busy[:first]])
    follows_load = bool(load_w.size and np.percentile(load_w, 90) > 1.8 * level_w)
    follows_load = follows_load or bool(np.any(gpu["phase"] == PHASE_LOAD))
    is_low = gpu.power_limit_w is None or level_w < 0.5 * gpu.power_limit_w
    is_long = first < len(gpu) and gpu.time_s[-1] - gpu.time_s[first] >= 10
    return first if follows_load and is_low and is_long and is_flat(power_w[first:], 0.05) else None
