"""Decides, from one live reading after another, whether an idle engine's GPU has recovered."""

from __future__ import annotations

from guard_telemetry.power.judge.idle_state import IDLE_PSTATE, IDLE_SM_CLOCK_MHZ
from guard_telemetry.power.sample import Sample

LASTING_S = 3.0  # cards blip up and down, so a change counts once it has held this long
_WORKING_PSTATE = 2  # only cards that step down with a model loaded have it
_BUSY_PCT = 50
_ABOVE_BEST_IDLE = 1.5


class HotIdle:
    """`is_hot` is True only on evidence, and None where the readings allow no verdict."""

    def __init__(self, within_s: float) -> None:
        self.is_hot: bool | None = None
        self._within_s = within_s
        self._best_idle_w: float | None = None
        self._steps_down = False
        self._latest: bool | None = None
        self._latest_since_s = 0.0

    def observe(self, now_s: float, sample: Sample, idle_s: float | None, engines: int) -> None:
        """`idle_s` is how long all the GPU's engines have been idle; None if it has no engine."""
        if idle_s is None:
            self.is_hot = self._latest = None
            return
        looks_hot = self._looks_hot(sample, engines) if idle_s > 0 else False
        if looks_hot is not self._latest:
            self._latest, self._latest_since_s = looks_hot, now_s
        if idle_s < self._within_s:
            self.is_hot = False
        elif now_s - self._latest_since_s >= LASTING_S:
            self.is_hot = looks_hot

    def _looks_hot(self, sample: Sample, engines: int) -> bool | None:
        # Levels are learnt only with an engine loaded: what a bare CUDA context costs is no fault.
        if sample.power_w is not None:
            self._best_idle_w = min(sample.power_w, self._best_idle_w or sample.power_w)
        if sample.status == "asleep" or (sample.pstate or 0) >= IDLE_PSTATE:
            self._steps_down = True
            return False
        if (sample.utilization_pct or 0) >= _BUSY_PCT:
            # A spinning collective, unless some other program is at work there.
            return None if (sample.compute_processes or 0) > engines else True
        self._steps_down |= sample.pstate == _WORKING_PSTATE or "GeForce" in (sample.gpu.name or "")
        if self._steps_down and sample.pstate is not None:
            return sample.pstate <= _WORKING_PSTATE
        if sample.sm_clock_mhz is not None and sample.sm_clock_mhz <= IDLE_SM_CLOCK_MHZ:
            return False
        if sample.power_w and sample.power_w > _ABOVE_BEST_IDLE * (self._best_idle_w or 0.0):
            return True
        return None
