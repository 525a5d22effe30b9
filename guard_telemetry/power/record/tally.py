"""Running totals of one GPU, so that a live table left open for weeks holds no history."""

from __future__ import annotations

from collections import Counter

from guard_telemetry.power.energy import longest_step_s, step_energy_j
from guard_telemetry.power.sample import Sample


class Tally:
    def __init__(self, interval_s: float) -> None:
        self.energy_j: float | None = None
        self.min_power_w: float | None = None
        self.max_power_w: float | None = None
        self.pstates: Counter[int] = Counter()
        self.xids: set[int] = set()
        self._longest_step_s, self._measured_s = longest_step_s(interval_s), 0.0
        self._last: tuple[float, float] | None = None  # seconds and watts

    @property
    def mean_power_w(self) -> float | None:
        return self.energy_j / self._measured_s if self.energy_j else self.min_power_w

    def add(self, time_s: float, sample: Sample) -> None:
        self.xids.update(sample.xids)
        if sample.pstate is not None:
            self.pstates[sample.pstate] += 1
        if (power_w := sample.power_w) is None:
            return
        if self._last and (step_s := time_s - self._last[0]) <= self._longest_step_s:
            self.energy_j = (self.energy_j or 0.0) + step_energy_j(self._last[1], power_w, step_s)
            self._measured_s += step_s
        self._last = time_s, power_w
        self.min_power_w = min(power_w, self.min_power_w or power_w)
        self.max_power_w = max(power_w, self.max_power_w or power_w)
