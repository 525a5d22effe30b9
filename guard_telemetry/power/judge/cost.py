"""What idling costs: a card's floor, the watts above it, and both if the watch lasted a year."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from guard_telemetry.power.energy import kwh_per_year
from guard_telemetry.power.judge.idle_state import States
from guard_telemetry.power.judge.meter import Meter
from guard_telemetry.power.judge.wakeups import at_floor, wakeups
from guard_telemetry.power.series import Series, known, median

_OF_THE_WORST_CARD = ("watched_s", "wakeups", "awake_s")


@dataclass(kw_only=True)
class IdleCost:
    """A card that never idled has no known floor, and only its whole draw is priced."""

    watched_s: float | None = None
    idle_floor_w: float | None = None
    above_floor_w: float | None = None  # the mean over the whole watch, any load included
    wakeups: int | None = None
    awake_s: float | None = None
    floor_kwh_per_year: float | None = None
    above_floor_kwh_per_year: float | None = None
    kwh_per_year: float | None = None
    floor_cost_per_year: float | None = None
    above_floor_cost_per_year: float | None = None
    cost_per_year: float | None = None


def idle_cost(gpu: Series, states: States, price_per_kwh: float | None = None) -> IdleCost:
    def yearly(power_w: float | None) -> tuple[float | None, float | None]:
        if power_w is None:
            return None, None
        kwh = kwh_per_year(power_w)
        return round(kwh, 1), None if price_per_kwh is None else round(kwh * price_per_kwh, 2)

    cost, floor = IdleCost(), at_floor(gpu, states)
    if states.bar is not None:
        cost.wakeups = len(wakeups(gpu, states))
    if gpu.has_times:
        steps_s = gpu.steps_s()
        cost.watched_s = round(float(steps_s.sum()), 3)
        awake_s = steps_s[(states.judged & ~floor)[:-1]].sum()
        cost.awake_s = None if states.bar is None else round(float(awake_s), 3)
    if (asleep := gpu["asleep"] == 1).any():  # it is powered off, and so gives no reading
        gpu = replace(gpu, readings={"power_w": np.where(asleep, 0, gpu["power_w"])})
    if states.frozen_sensor or cost.watched_s == 0 or (mean_w := _mean_w(gpu)) is None:
        return cost
    if (floor_w := median(gpu["power_w"][floor])) is not None:
        cost.idle_floor_w = round(floor_w, 2)
        cost.above_floor_w = round(max(0.0, mean_w - floor_w), 2)
    cost.floor_kwh_per_year, cost.floor_cost_per_year = yearly(cost.idle_floor_w)
    cost.above_floor_kwh_per_year, cost.above_floor_cost_per_year = yearly(cost.above_floor_w)
    cost.kwh_per_year, cost.cost_per_year = yearly(mean_w)
    return cost


def total_cost(costs: Sequence[IdleCost]) -> IdleCost:
    """A figure that is unknown for one card is unknown for all together."""
    total = IdleCost()
    for name in (field.name for field in fields(IdleCost)):
        if None not in (values := [getattr(cost, name) for cost in costs]):
            figure = max(values) if name in _OF_THE_WORST_CARD else round(sum(values), 2)
            setattr(total, name, figure)
    return total


def _mean_w(gpu: Series) -> float | None:
    """As if the watch came round again: one more step leads from its last sample to its first."""
    power_w, meter = known(gpu["power_w"]), Meter(gpu)
    if not (time_s := meter.measured_s[-1] + gpu.interval_s) or not power_w.size:
        return median(power_w)
    return float((meter.energy_j[-1] + np.mean(power_w[[0, -1]]) * gpu.interval_s) / time_s)
