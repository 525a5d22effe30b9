"""Runs side by side: what each draws at rest, what it served, and what that saves in a year."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from guard_telemetry.power.energy import kwh_per_year
from guard_telemetry.power.judge.load import find_load
from guard_telemetry.power.judge.meter import Meter
from guard_telemetry.power.judge.summary import summarize
from guard_telemetry.power.judge.verdict import Verdict, judge
from guard_telemetry.power.logs.columns import PHASE_LOAD
from guard_telemetry.power.series import Log


@dataclass
class Serving:
    """What `powerlog cycle` measured. Joules are those of all recorded GPUs during the load."""

    requests: float | None = None
    output_tokens: float | None = None
    tokens_per_s: float | None = None
    joules_per_token: float | None = None
    first_token_s: float | None = None
    first_token_p95_s: float | None = None
    first_token_after_idle_s: float | None = None


@dataclass
class Run:
    file: str
    label: str | None
    simulated: bool
    gpu_count: int
    verdict: Verdict
    recovery_s: float | None  # of the slowest card
    duration_s: float | None
    mean_power_w: float | None
    energy_j: float | None
    idle_power_w: float | None
    xids: list[int]
    serving: Serving | None
    notes: list[str]
    idle_saved_w: float | None = None  # against the first run
    saved_kwh_per_year: float | None = None
    saved_cost_per_year: float | None = None


def describe(log: Log, within_s: float) -> Run:
    judgement, total = judge(log, within_s), summarize(log, most_phases=0).total
    times_s = [gpu.recovery_s for gpu in judgement.gpus if gpu.recovery_s is not None]
    is_back = all(
        gpu.recovery_s is not None or gpu.verdict == "recovered" for gpu in judgement.gpus
    )
    levels_w = [gpu.idle_power_w for gpu in judgement.gpus]
    return Run(
        file=log.source,
        label=log.label,
        simulated=log.simulated,
        gpu_count=len(log.gpus),
        verdict=judgement.verdict,
        recovery_s=max(times_s) if times_s and is_back else None,
        duration_s=total.duration_s,
        mean_power_w=total.mean_power_w,
        energy_j=total.energy_j,
        idle_power_w=None if None in levels_w else round(sum(filter(None, levels_w)), 2),
        xids=log.xids,
        serving=serving_of(log),
        notes=log.remarks,
    )


def add_savings(runs: list[Run], idle_hours_per_day: float, price_per_kwh: float) -> None:
    first = runs[0]
    for run in runs[1:]:
        if run.gpu_count != first.gpu_count:
            run.notes.append(
                f"it has {run.gpu_count} GPU(s) and the first run {first.gpu_count}, so no saving "
                "is given"
            )
        elif run.simulated != first.simulated:
            run.notes.append("a simulated run and a measured one give no saving")
        elif first.idle_power_w is None or run.idle_power_w is None:
            run.notes.append("a saving needs idle power, so both runs must end with no load")
        else:
            run.idle_saved_w = round(first.idle_power_w - run.idle_power_w, 2)
            saved_kwh = kwh_per_year(run.idle_saved_w, idle_hours_per_day)
            run.saved_kwh_per_year = round(saved_kwh, 1)
            run.saved_cost_per_year = round(saved_kwh * price_per_kwh, 2)
            if "inconclusive" in (first.verdict, run.verdict):
                run.notes.append("a run is inconclusive, so its idle power may not have settled")


def serving_of(log: Log) -> Serving | None:
    if (figures := log.workload) is None:
        return None
    tokens, load_s = figures.get("output_tokens"), figures.get("load_s")
    load_w = _load_power_w(log)
    return Serving(
        requests=figures.get("requests"),
        output_tokens=tokens,
        tokens_per_s=round(tokens / load_s, 2) if tokens and load_s else None,
        joules_per_token=round(load_w * load_s / tokens, 4)
        if tokens and load_s and load_w
        else None,
        first_token_s=figures.get("first_token_s"),
        first_token_p95_s=figures.get("first_token_p95_s"),
        first_token_after_idle_s=figures.get("first_token_after_idle_s"),
    )


def _load_power_w(log: Log) -> float | None:
    """Unknown if a card gave no power, or if none showed the load: the server is elsewhere."""
    total_w = 0.0
    for gpu in log.gpus:
        rows, meter = np.flatnonzero(gpu["phase"] == PHASE_LOAD), Meter(gpu)
        if not rows.size or not (time_s := np.ptp(meter.measured_s[rows])):
            return None
        total_w += float(np.ptp(meter.energy_j[rows]) / time_s)
    return total_w if any(find_load(gpu).any() for gpu in log.gpus) else None
