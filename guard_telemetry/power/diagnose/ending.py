"""How a card ends its watch. That is what is diagnosed: at first it may still be stepping down."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from guard_telemetry.power.diagnose.observation import Observation
from guard_telemetry.power.judge.card import describe_level, find_loss, is_geforce
from guard_telemetry.power.judge.idle_state import classify
from guard_telemetry.power.judge.load import CUDA_PSTATES
from guard_telemetry.power.judge.wakeups import burst_starts_s, fixed_period
from guard_telemetry.power.sample import DESKTOP_MIB
from guard_telemetry.power.series import Mask, Series, median

State = Literal["idle", "awake", "busy", "lost", "unknown"]
STEP_DOWN_S = 20.0  # no card needs longer than this
_LATE_S = 10.0


class Ending:
    def __init__(self, seen: Observation, all_gpus: Sequence[Series]) -> None:
        self.seen, self.gpu, self.settings = seen, seen.series, seen.settings
        self.states, time_s = classify(self.gpu), self.gpu.time_s
        self.late: Mask = time_s >= time_s[-1] - min(_LATE_S, (time_s[-1] - time_s[0]) / 3)
        self.loss = find_loss(self.gpu, all_gpus)
        self.state = self._state()
        busy_s = time_s[self.states.busy]
        self.quiet_s = float(time_s[-1] - (busy_s[-1] if busy_s.size else time_s[0]))
        self.has_process = bool(self.level("compute_processes") or seen.processes)
        # In a container, memory may be all that shows of a process.
        holds_memory = (self.level("memory_used_mib") or 0) > DESKTOP_MIB
        self.has_context = self.has_process or (holds_memory and not self.settings.display_active)
        self.bursts_s = time_s[:0] if self._only_draws() else burst_starts_s(self.gpu, self.states)
        self.period = fixed_period(self.bursts_s, time_s[0], time_s[-1], self.gpu.interval_s)

    def level(self, reading: str) -> float | None:
        return median(self.gpu[reading][self.late])

    @property
    def is_stepping_down(self) -> bool:
        """Whether it worked or woke too recently for its being awake to mean anything."""
        has_just_woken = np.any(self.bursts_s > self.gpu.time_s[-1] - STEP_DOWN_S)
        return bool(has_just_woken or (self.states.busy.any() and self.quiet_s < STEP_DOWN_S))

    @property
    def summary(self) -> str:
        parts = [describe_level(self.gpu, self.late)]
        if (utilization_pct := self.level("utilization_pct")) is not None:
            parts.append(f"{utilization_pct:.0f}% utilization")
        nothing = "suspended" if self.state == "idle" else "no readings"
        return ", ".join(filter(None, parts)) or nothing

    @property
    def may_be_a_desktop(self) -> bool:
        has_no_model = (self.level("memory_used_mib") or 0) < 4 * DESKTOP_MIB
        shows_cuda = self.has_process or self.level("pstate") in CUDA_PSTATES
        return is_geforce(self.gpu) and has_no_model and not shows_cuda

    def _only_draws(self) -> bool:
        """Whether all its work is a desktop's blips, which are neither requests nor a probe."""
        gpu, display_active = self.gpu, self.settings.display_active
        worked = self.states.busy.any() or np.isin(gpu["pstate"], CUDA_PSTATES).any()
        would_show = display_active is None and gpu.has("pstate") and gpu.has("memory_used_mib")
        return bool(display_active or would_show) and self.may_be_a_desktop and not worked

    def _state(self) -> State:
        """`verify` passes a card that only its CUDA context holds up; those watts count here."""
        states, judged = self.states, self.late & self.states.judged
        if self.loss:
            return "lost"
        if states.busy[self.late].mean() > 0.5:
            return "busy"
        if not (judged & ~states.busy).any():
            return "unknown"
        return "idle" if (states.idle & ~states.boosted)[judged].mean() > 0.5 else "awake"
