"""The result of a replay as one JSON document, and as a plot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from guard_telemetry.config import Settings
from guard_telemetry.errors import InputError, import_extra
from guard_telemetry.power.energy import kwh_per_year
from guard_telemetry.power.model import ASSUMPTIONS, profile_document
from guard_telemetry.replay.energy import Deployment, Outcome, longest_gap_s
from guard_telemetry.replay.fleet import Fleet, Latencies, ServingStats

REPORT_FORMAT = 1
_NEGLIGIBLE_SHARE = 0.001

Report = dict[str, Any]

_ALWAYS, _TAIL, _OTHER_TAIL, _OFF = "#d55e00", "#0072b2", "#9ecae9", "#444444"
_STEPS = 240


def build_report(
    service: ServingStats,
    fleet: Fleet,
    deployment: Deployment,
    window_s: float,
    outcomes: Sequence[Outcome],
    notes: Sequence[str] = (),
) -> Report:
    def per_second(count: int) -> float | None:
        return count / service.duration_s if service.duration_s else None

    policies = [_policy(outcome, outcomes, window_s, deployment) for outcome in outcomes]
    gap_s = longest_gap_s(service, window_s)
    saves = any(p["saved_frac"] >= _NEGLIGIBLE_SHARE for p in policies if p["tail_s"] is not None)
    saving = _saving(policies) if saves else _no_saving(gap_s, deployment)
    return {
        "format": REPORT_FORMAT,
        "modelled": True,
        "requests": service.requests,
        "completed": service.completed,
        "rejected": len(service.rejected),
        "input_tokens": service.input_tokens,
        "output_tokens": service.output_tokens,
        "duration_s": service.duration_s,
        "busy_s": sum(engine.busy_s for engine in service.engines) / len(service.engines),
        "window_s": window_s,
        "longest_gap_s": gap_s,
        "requests_per_s": per_second(service.completed),
        "input_tokens_per_s": per_second(service.input_tokens),
        "output_tokens_per_s": per_second(service.output_tokens),
        "ttft_s": _percentiles(service.ttft),
        "inter_token_s": _percentiles(service.inter_token),
        "reused_tokens": service.reused_tokens,
        "cache_hit_frac": service.reused_tokens / (service.input_tokens or 1),
        "retractions": service.retractions,
        "engines": [
            {
                "role": engine.role.value,
                "requests": engine.requests,
                "passes": engine.passes,
                "busy_s": engine.busy_s,
                "peak_kv_used_frac": engine.peak_blocks / fleet.config.kv_blocks,
            }
            for engine in service.engines
        ],
        "gpus": len(service.engines) * deployment.gpus_per_engine,
        "profile": profile_document(deployment.profile),
        "interval_s": deployment.interval_s,
        "price_per_kwh": deployment.price_per_kwh,
        "policies": policies,
        "tail_saves_energy": saves,
        "conclusion": f"{_cost(policies)} {saving}",
        "assumptions": [*ASSUMPTIONS, "a year is this window over and over"],
        "notes": [*notes, *_warnings(service, fleet)],
    }


def headline_policy(policies: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The tail that the conclusion names: the default if it was tried, or else the shortest."""
    return next((p for p in policies if p["tail_s"] == Settings.idle_tail_s), policies[-2])


def check_plot_path(path: str) -> None:
    """Fail now, and not after a long replay."""
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"cannot tell what to write to {path}: end it with .png, .svg or .pdf")
    if not Path(path).parent.is_dir():
        raise InputError(f"cannot write {path}: make its folder first")
    import_extra("matplotlib.figure", "plot")


def plot(report: Report, outcomes: Sequence[Outcome], title: str, path: str) -> None:
    height = 5 + 0.3 * len(outcomes)
    figure = import_extra("matplotlib.figure", "plot").Figure((9, height), layout="constrained")
    over_time, per_year = figure.subplots(2, height_ratios=(3.5, 0.5 + 0.3 * len(outcomes)))
    cards = f"{report['gpus']} \N{MULTIPLICATION SIGN} {report['profile']['name']}"
    figure.suptitle(f"{title} on {cards}: modelled, not measured", parse_math=False)
    policies = report["policies"]
    colours = {
        headline_policy(policies)["policy"]: _TAIL,
        "always poll": _ALWAYS,
        "guard off": _OFF,
    }
    _draw_power(over_time, [o for o in outcomes if o.name in colours], colours, report)
    bars = per_year.barh(
        [policy["policy"] for policy in policies],
        [policy["modelled_kwh_per_year"] for policy in policies],
        color=[colours.get(policy["policy"], _OTHER_TAIL) for policy in policies],
    )
    per_year.bar_label(bars, [_label(policy) for policy in policies], padding=4)
    per_year.set_xlabel("modelled energy (kWh a year)")
    per_year.margins(x=0.35)
    per_year.invert_yaxis()
    for axes in (over_time, per_year):
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130)


def _percentiles(latencies: Latencies) -> dict[str, float | None]:
    return {
        "mean": latencies.mean_s(),
        **{f"p{p}": latencies.percentile_s(p) for p in (50, 90, 99)},
    }


def _policy(
    outcome: Outcome, outcomes: Sequence[Outcome], window_s: float, deployment: Deployment
) -> dict[str, Any]:
    always, off = outcomes[0], outcomes[-1]
    yearly_kwh = kwh_per_year(outcome.energy_j / window_s)
    extra_kwh = round(kwh_per_year((outcome.energy_j - off.energy_j) / window_s), 6) + 0
    return {
        "policy": outcome.name,
        "tail_s": None if outcome.tail_s == math.inf else outcome.tail_s,
        "copies": outcome.copies,
        "idle_skips": outcome.idle_skips,
        "idle_state_s": outcome.idle_s,
        "modelled_mean_power_w": outcome.energy_j / window_s,
        "modelled_energy_j": outcome.energy_j,
        "modelled_kwh_per_year": yearly_kwh,
        "modelled_cost_per_year": yearly_kwh * deployment.price_per_kwh,
        "modelled_extra_kwh_per_year": extra_kwh,
        "modelled_extra_cost_per_year": extra_kwh * deployment.price_per_kwh,
        "saved_frac": round(1 - outcome.energy_j / always.energy_j, 9) + 0
        if always.energy_j
        else 0,
    }


def _cost(policies: Sequence[dict[str, Any]]) -> str:
    """Against no guard, which is what a stock engine has."""
    tail, shortest = headline_policy(policies), policies[-2]
    extra_kwh, least_kwh = (p["modelled_extra_kwh_per_year"] for p in (tail, shortest))
    cost = (
        f"In the model, a {tail['tail_s']:g} s tail uses {extra_kwh:,.0f} kWh a year more than no "
        f"guard, which costs {tail['modelled_extra_cost_per_year']:,.0f}."
    )
    if shortest["tail_s"] == 0 and round(least_kwh) < round(extra_kwh):
        cost += f" Set VLLM_E2_GUARD_SAVE=on, for a tail of 0, and that is {least_kwh:,.0f} kWh."
    return cost


def _saving(policies: Sequence[dict[str, Any]]) -> str:
    always, tail = policies[0], headline_policy(policies)
    saved_kwh = always["modelled_kwh_per_year"] - tail["modelled_kwh_per_year"]
    return (
        f"Against a reader that never parks, a {tail['tail_s']:g} s tail saves {saved_kwh:,.0f} "
        f"kWh a year ({tail['saved_frac']:.1%})."
    )


def _no_saving(gap_s: float, deployment: Deployment) -> str:
    card = deployment.profile
    if card.awake.power_w <= card.idle.power_w:
        return "The tail saves nothing: this card draws no more when it is polled than when idle."
    needed_s = min(deployment.tails_s) + card.step_down_s
    little, few = ("nothing", "no") if gap_s <= needed_s else ("under 0.1%", "hardly any")
    return (
        f"The tail saves {little}: this traffic has {few} gaps in which the GPU could idle. That "
        f"takes over {needed_s:g} s of quiet, and the longest gap is {gap_s:.1f} s."
    )


def _warnings(service: ServingStats, fleet: Fleet) -> list[str]:
    warnings = []
    if service.rejected:
        largest = max(r.input_tokens + r.output_tokens for r in service.rejected)
        warnings.append(
            f"{len(service.rejected):,} of the requests can never fit in the KV cache of "
            f"{fleet.config.kv_tokens:,} tokens, and were left out. The first arrives at "
            f"{service.rejected[0].arrival_s:g} s, and the largest has {largest:,} tokens: "
            "raise --kv-blocks."
        )
    if (service.ttft.percentile_s(50) or 0) > 5:
        warnings.append(
            "Most requests wait over 5 s for a first token, so the modelled engine is overloaded. "
            "If yours is not, raise --speedup or --engines."
        )
    return warnings


def _draw_power(
    axes: Any, outcomes: Sequence[Outcome], colours: dict[str, str], report: Report
) -> None:
    window_s = report["window_s"]
    units = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
    unit, unit_s = next((u for u in units if window_s >= 3 * u[1]), units[-1])
    edges_s = [n * window_s / _STEPS for n in range(_STEPS + 1)]
    for outcome in outcomes:
        steps_j = (
            sum(gpu.usage(*step).energy_j for gpu in outcome.gpus) for step in pairwise(edges_s)
        )
        axes.stairs(
            [step_j * report["gpus"] / len(outcome.gpus) / edges_s[1] for step_j in steps_j],
            [edge_s / unit_s for edge_s in edges_s],
            baseline=None,
            label=outcome.name,
            color=colours[outcome.name],
            linestyle=":" if outcome.tail_s is None else "-",
            linewidth=1.5,
        )
    axes.set(xlabel=unit, ylabel="modelled power (W)", xlim=(0, window_s / unit_s))
    axes.set_ylim(bottom=0)
    axes.legend(ncols=3, frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1))


def _label(policy: dict[str, Any]) -> str:
    extra_kwh = policy["modelled_extra_kwh_per_year"]
    extra = f"  ({extra_kwh:+,.0f} over no guard)" if round(extra_kwh) else ""
    return f"{policy['modelled_kwh_per_year']:,.0f}{extra}"
