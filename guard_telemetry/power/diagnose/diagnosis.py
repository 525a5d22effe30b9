"""Matches what a card did against the known ways of not idling."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from guard_telemetry.power.diagnose.causes import CAUSES
from guard_telemetry.power.diagnose.observation import Observation
from guard_telemetry.power.diagnose.processes import Process
from guard_telemetry.power.judge.idle_state import (
    BUSY_PCT,
    CONTEXT_MIB,
    IDLE_PSTATE,
    IDLE_SM_CLOCK_MHZ,
    classify,
    is_geforce,
)
from guard_telemetry.power.series import Mask, Series, is_flat, known, median, runs

State = Literal["idle", "awake", "busy", "unknown"]
STEP_DOWN_S = 20.0  # no card needs longer than this
_WORKSTATION = re.compile(
    r"Tesla [KMPT]\d{1,2}\b|Quadro|RTX (A\d|PRO|\d[05]00 )|\b(A10G?|A40|L40?S?)\b"
)
_LAPTOP = re.compile(r"laptop|mobile|max-q|\bMX\d", re.IGNORECASE)
_HIGH_IDLE_SHARE, _HIGH_IDLE_W = 0.11, 30.0  # a card in P8 draws about 6% of its limit


@dataclass
class Finding:
    signature: str
    evidence: str
    cause: str
    remedy: str
    processes: list[Process]


@dataclass
class Diagnosis:
    gpu: int | None
    name: str | None
    state: State
    summary: str
    findings: list[Finding]
    processes: list[Process]
    xids: list[int]
    notes: list[str]


def diagnose(seen: Observation) -> Diagnosis:
    card = _Card(seen)
    findings = [
        Finding(signature, evidence, *CAUSES[signature], processes)
        for signature, evidence, processes in card.signatures()
    ]
    state, notes = card.state, []
    if state == "busy" and findings:
        state = "awake"
    elif state == "busy":
        notes.append("it is under load; diagnose it while no request is running")
    elif state == "unknown":
        notes.append("neither P-state nor clocks show whether it is idle")
    elif state == "awake" and card.quiet_s < STEP_DOWN_S:
        notes.append(f"a card may take {STEP_DOWN_S:g} s to step down; watch for longer to be sure")
    elif state == "awake" and not findings:
        notes.append("no known signature fits")
    gpu = seen.series
    return Diagnosis(
        gpu.number, gpu.name, state, card.summary, findings, seen.processes, gpu.xids, notes
    )


class _Card:
    """One card, judged by how it ends: at first it may still be stepping down from a load."""

    def __init__(self, seen: Observation) -> None:
        self._seen, self._gpu = seen, seen.series
        gpu, self._states = self._gpu, classify(seen.series)
        busy_s = gpu.time_s[self._states.busy]
        self.quiet_s = gpu.time_s[-1] - (busy_s[-1] if busy_s.size else gpu.time_s[0])
        last_s = min(10.0, (gpu.time_s[-1] - gpu.time_s[0]) / 3)
        self._late: Mask = gpu.time_s >= gpu.time_s[-1] - last_s
        self._power_w, self._pstate = self._level("power_w"), self._level("pstate")
        self._utilization_pct = self._level("utilization_pct")
        self._has_context = bool(self._level("compute_processes") or seen.processes) or (
            not self._seen.settings.display_active
            and (self._level("memory_used_mib") or 0) > 5 * CONTEXT_MIB
        )
        self.state = self._state()
        formats = {
            "pstate": "P{:.0f}",
            "sm_clock_mhz": "{:.0f} MHz",
            "power_w": "{:.0f} W",
            "utilization_pct": "{:.0f}% utilization",
        }
        levels = [(text, self._level(reading)) for reading, text in formats.items()]
        self.summary = ", ".join(text.format(level) for text, level in levels if level is not None)
        self.summary = self.summary or ("suspended" if self.state == "idle" else "no readings")

    def signatures(self) -> Iterator[tuple[str, str, list[Process]]]:
        seen, settings = self._seen, self._seen.settings
        if self.state == "busy":
            if self._spins():
                yield (
                    "spinning_kernel",
                    f"{self.summary}, flat and far below full load",
                    seen.processes,
                )
            return
        if (
            (bursts := _bursts(self._gpu))
            and settings.persistence_mode is False
            and not self._has_context
        ):
            yield "monitor_wakeups", f"{bursts}, with no compute process", seen.holders
        elif bursts and (self._has_context or not self._gpu.has("compute_processes")):
            yield "health_probe", bursts, seen.processes
        elif self.state == "awake" and (self.quiet_s >= STEP_DOWN_S or not self._states.busy.any()):
            yield from self._held_awake()
        if (self._pstate or 0) >= IDLE_PSTATE and self._idles_high():
            yield "display" if settings.display_active else "high_idle_power", self.summary, []
        if spinning := [process for process in seen.processes if process.spins]:
            use = ", ".join(f"{process.cpu_pct:.0f}%" for process in spinning)
            yield "cpu_spin", f"no GPU load, and {use} of a CPU core", spinning
        is_laptop = settings.may_suspend and _LAPTOP.search(self._gpu.name or "")
        holders = seen.holders or seen.processes
        if is_laptop and holders and not np.any(self._gpu["asleep"] == 1):
            yield "held_open", "it may suspend, and never did", holders

    def _held_awake(self) -> Iterator[tuple[str, str, list[Process]]]:
        seen, settings, name = self._seen, self._seen.settings, self._gpu.name or ""
        set_mhz, default_mhz = (
            settings.application_clock_mhz,
            settings.default_application_clock_mhz,
        )
        is_raised = bool(set_mhz and default_mhz and set_mhz > default_mhz)
        if settings.display_active:
            yield "display", f"{self.summary}, with a display active", []
        if seen.clocks_are_set or is_raised:
            yield "fixed_clocks", f"{self.summary}, with clocks set by an administrator", []
        elif self._has_context or not self._gpu.has("compute_processes"):
            held = "with a CUDA context" if self._has_context else "with no record of processes"
            signature, evidence = "context_boost", f"{self.summary}, {held}"
            if _WORKSTATION.search(name):
                signature = "held_by_memory"
            elif is_geforce(self._gpu) or (not name and self._steps_down()):
                signature = "periodic_device_work"
            elif self._states.context_cost_w:
                evidence += f", which added {self._states.context_cost_w:.0f} W"
            yield signature, evidence, seen.processes
        elif settings.persistence_mode is False:
            yield "monitor_wakeups", f"{self.summary}, with no compute process", seen.holders
        elif not settings.display_active:
            yield "fixed_clocks", f"{self.summary}, with no compute process and no display", []

    def _state(self) -> State:
        gpu, states = self._gpu, self._states
        if (self._level("asleep") or 0) > 0:
            return "idle"
        is_used = (self._utilization_pct or 0) >= BUSY_PCT and (self._pstate or 0) < IDLE_PSTATE
        if is_used or states.busy[self._late].mean() > 0.5:
            return "busy"
        if states.bar is not None and states.bar.reading != "power_w":
            judged = self._late & states.judged
            if judged.any():
                return "idle" if states.idle[judged].mean() > 0.5 else "awake"
        if (clock_mhz := self._level("sm_clock_mhz")) is not None:
            return "idle" if clock_mhz <= IDLE_SM_CLOCK_MHZ else "awake"
        if states.context_cost_w or (self._pstate == 0 and _WORKSTATION.search(gpu.name or "")):
            return "awake"
        if states.bar is not None and (judged := self._late & states.judged).any():
            return "idle" if states.idle[judged].mean() > 0.5 else "awake"
        return "unknown"

    def _steps_down(self) -> bool:
        bar = self._states.bar
        return bar is not None and bar.reading in ("pstate", "mem_clock_mhz", "pcie_gen")

    def _spins(self) -> bool:
        if self._states.spinning_from is not None:
            return True
        limit_w, utilization_pct = self._gpu.power_limit_w, known(self._gpu["utilization_pct"])
        if not (limit_w and self._power_w and utilization_pct.size):
            return False
        is_pinned = bool(np.percentile(utilization_pct, 10) >= 95)
        return is_pinned and self._power_w < 0.45 * limit_w and is_flat(self._gpu["power_w"], 0.05)

    def _idles_high(self) -> bool:
        limit_w = self._gpu.power_limit_w or 350.0
        return (self._power_w or 0) > max(_HIGH_IDLE_W, _HIGH_IDLE_SHARE * limit_w)

    def _level(self, reading: str) -> float | None:
        return median(self._gpu[reading][self._late])


def _bursts(gpu: Series) -> str | None:
    """Describes short bursts that come at a fixed period, too often for a card to step down."""
    recent = gpu.time_s >= gpu.time_s[-1] - 120
    time_s, power_w = gpu.time_s[recent], gpu["power_w"][recent]
    usual_w = median(power_w) or np.inf
    is_burst = (gpu["utilization_pct"][recent] >= BUSY_PCT) | (power_w > 1.25 * usual_w + 5)
    firsts, lasts = runs(is_burst)
    if len(firsts) < 2 or is_burst.mean() > 0.4:
        return None
    is_new = np.append(True, firsts[1:] - lasts[:-1] > 2)
    starts_s = time_s[firsts[is_new]]
    if len(starts_s) < 2:
        return None
    periods_s = np.diff(starts_s)
    period_s = float(np.median(periods_s))
    slack_s = max(0.2 * period_s, 1.5 * gpu.interval_s)
    is_regular = np.mean(np.abs(periods_s - period_s) <= slack_s) >= 0.8
    # A burst that was due and did not come means that these were no periodic ones.
    is_ongoing = max(starts_s[0] - time_s[0], time_s[-1] - starts_s[-1]) <= period_s + slack_s
    if is_regular and is_ongoing and period_s < STEP_DOWN_S:
        return f"{len(starts_s)} short bursts, one every {period_s:.1f} s"
    return None
