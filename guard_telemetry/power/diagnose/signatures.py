"""Matches how a card ends against the known ways of not idling."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import numpy as np

from guard_telemetry.power.diagnose.causes import Finding
from guard_telemetry.power.diagnose.ending import STEP_DOWN_S, Ending
from guard_telemetry.power.judge.card import (
    DISPLAY_PSTATE,
    EMPTY_MIB,
    holds_context,
    is_geforce,
    is_workstation,
)
from guard_telemetry.power.judge.idle_state import USUAL_IDLE_W
from guard_telemetry.power.judge.load import CUDA_PSTATES, PINNED_PCT
from guard_telemetry.power.sample import DESKTOP_MIB, IDLE_PSTATE
from guard_telemetry.power.series import is_flat, known, median

_HIGH_IDLE_SHARE = 0.11  # a card in P8 draws about 6% of its limit
_ABOVE_EQUALS = 1.7
# For a log that gives no power limit: the lowest that each kind of card is sold with.
_LOWEST_LIMITS_W = {
    r"\bG?[HB][128]00\b": 350.0,
    r"\b(A[18]00|V100|A40|L40S?)\b": 250.0,
    r"RTX [345]0[89]0(?!.*Laptop)": 320.0,
}
_KNOWN_TO_BOOST = re.compile(r"\bL40S\b")
_DESKTOP_PROGRAMS = re.compile(r"mpv|vlc|totem|kodi|obs|firefox.*|RDD Process|chrom(e|ium).*")


def find_causes(card: Ending, all_cards: Sequence[Ending]) -> list[Finding]:
    """The likeliest first, and each signature once."""
    if card.loss:
        return [Finding.of("gpu_lost", card.loss)]
    if _spins(card):
        return [_spin(card)]
    if card.state == "busy" and not card.period:
        return []
    found: dict[str, Finding] = {}
    for finding in (*_wakers(card), *_high_floor(card, all_cards), *_on_the_host(card)):
        found.setdefault(finding.signature, finding)
    return list(found.values())


def _spins(card: Ending) -> bool:
    """Nobody diagnoses under load, so a watch needs less evidence of a spin than `verify` does."""
    if card.states.spinning_from is not None:
        return True
    gpu, power_w = card.gpu, card.level("power_w")
    utilization_pct = known(gpu["utilization_pct"])
    usual_w = (w for kind, w in _LOWEST_LIMITS_W.items() if re.search(kind, gpu.name or ""))
    limit_w = gpu.power_limit_w or next(usual_w, None)
    if not (card.state == "busy" and limit_w and power_w and utilization_pct.size):
        return False
    is_pinned = bool(np.percentile(utilization_pct, 10) >= PINNED_PCT)
    return is_pinned and power_w < 0.45 * limit_w and is_flat(gpu["power_w"], 0.05)


def _spin(card: Ending) -> Finding:
    shows_holders = card.gpu.has("compute_processes") or card.gpu.has("memory_used_mib")
    if shows_holders and not (card.has_context or holds_context(card.gpu)[-1]):
        return Finding.of("stuck_utilization", f"{card.summary}, flat, with no process at all")
    evidence = f"{card.summary}, flat and far below full load"
    return Finding.of("spinning_kernel", evidence, card.seen.processes)


def _wakers(card: Ending) -> Iterator[Finding]:
    if period := card.period:
        bursts = f"{period.bursts} short bursts, one every {period.period_s:.1f} s"
        if card.has_context or not card.gpu.has("compute_processes"):
            yield Finding.of("health_probe", bursts, card.seen.processes, period.period_s)
            return
        if card.settings.persistence_mode is False:
            evidence = f"{bursts}, with no compute process"
            yield Finding.of("monitor_wakeups", evidence, card.seen.holders, period.period_s)
            return
    if card.state == "awake" and not card.is_stepping_down:
        yield from _held_awake(card)


def _held_awake(card: Ending) -> Iterator[Finding]:
    settings, summary = card.settings, card.summary
    set_mhz, default_mhz = settings.application_clock_mhz, settings.default_application_clock_mhz
    is_empty = bool(np.all(card.gpu["memory_used_mib"][card.late] < EMPTY_MIB))
    yield from _display(card)
    if card.seen.clocks_are_set or (set_mhz and default_mhz and set_mhz > default_mhz):
        yield Finding.of("fixed_clocks", f"{summary}, with clocks set by an administrator")
    elif card.has_context or not (card.gpu.has("compute_processes") or is_empty):
        yield _held_by_a_process(card)
    elif settings.persistence_mode is False:
        evidence = f"{summary}, with no compute process"
        yield Finding.of("monitor_wakeups", evidence, card.seen.holders)
    elif not settings.display_active:
        yield Finding.of("fixed_clocks", f"{summary}, with no compute process and no display")


def _display(card: Ending) -> Iterator[Finding]:
    # A load that the card never came down from is the likelier cause, where nothing else is known.
    is_left_up = card.states.busy.any() and not card.gpu.has("pstate")
    if card.settings.display_active:
        yield Finding.of("display", f"{card.summary}, with a display active")
    elif card.settings.display_active is None and card.may_be_a_desktop and not is_left_up:
        yield Finding.of("display", f"{card.summary}; the log shows no process, and a display fits")


def _held_by_a_process(card: Ending) -> Finding:
    gpu, bar, cost_w = card.gpu, card.states.bar, card.states.context_cost_w
    held = "with a CUDA context" if card.has_process or cost_w else "with no record of processes"
    evidence = f"{card.summary}, {held}" + (f", which added {cost_w:.0f} W" if cost_w else "")
    steps_down = not gpu.name and bar and bar.reading in ("pstate", "mem_clock_mhz", "pcie_gen")
    if _needs_no_model(card) or _KNOWN_TO_BOOST.search(gpu.name or ""):
        signature = "context_boost"
    elif is_workstation(gpu):
        signature = "held_by_memory"
    else:
        signature = "periodic_device_work" if is_geforce(gpu) or steps_down else "context_boost"
    return Finding.of(signature, evidence, card.seen.processes)


def _needs_no_model(card: Ending) -> bool:
    """Whether a context holds the card up with no model in it, as a video player's does."""
    gpu, names = card.gpu, [process.name or "" for process in card.seen.processes]
    if names and all(map(_DESKTOP_PROGRAMS.fullmatch, names)):
        return True
    up = card.states.judged & ~card.states.busy & (card.states.boosted | ~card.states.idle)
    has_context = holds_context(gpu) | np.isin(gpu["pstate"], CUDA_PSTATES)
    bare = up & has_context & (gpu["memory_used_mib"] <= DESKTOP_MIB)
    if is_geforce(gpu):
        return bool(bare[-1]) and card.level("pstate") in (*CUDA_PSTATES, None)
    return bool(bare[-1] or gpu.steps_s()[bare[:-1]].sum() > STEP_DOWN_S)


def _high_floor(card: Ending, all_cards: Sequence[Ending]) -> Iterator[Finding]:
    power_w, name = card.level("power_w") or 0.0, card.gpu.name
    equals_w = median(
        np.array(
            [
                other.level("power_w")
                for other in all_cards
                if other is not card
                and (other.gpu.name, other.state) == (name, "idle")
                and other.has_context >= card.has_context
            ],
            float,
        )
    )
    is_settled = card.state == "idle" or not (card.period or card.is_stepping_down)
    is_settled &= not (card.has_context and card.level("pstate") in CUDA_PSTATES)
    is_unequal = name and is_settled and equals_w and power_w > _ABOVE_EQUALS * equals_w + 3
    most_w = max(USUAL_IDLE_W, _HIGH_IDLE_SHARE * (card.gpu.power_limit_w or 350.0))
    is_high = (card.level("pstate") or 0) >= IDLE_PSTATE and power_w > most_w
    rests_in_p5 = card.state == "idle" and card.level("pstate") == DISPLAY_PSTATE
    if rests_in_p5 or (card.settings.display_active and (is_high or is_unequal)):
        yield from _display(card)
    elif is_unequal:
        yield Finding.of("fixed_clocks", f"{card.summary}, where its equals draw {equals_w:.0f} W")
    elif is_high:
        yield Finding.of("high_idle_power", card.summary)


def _on_the_host(card: Ending) -> Iterator[Finding]:
    if spinning := [process for process in card.seen.processes if process.spins]:
        use = ", ".join(f"{process.cpu_pct:.0f}%" for process in spinning)
        yield Finding.of("cpu_spin", f"no GPU load, and {use} of a CPU core", spinning)
    holders = card.seen.holders or card.seen.processes
    if card.settings.may_suspend and holders and not np.any(card.gpu["asleep"] == 1):
        yield Finding.of("held_open", "it may suspend, and never did", holders)
