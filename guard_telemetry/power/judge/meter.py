"""A log's energy, sample by sample."""

from __future__ import annotations

import numpy as np

from guard_telemetry.power.energy import step_energy_j
from guard_telemetry.power.series import Series


class Meter:
    """Energy and measured time up to each sample. No step spans a gap."""

    def __init__(self, gpu: Series) -> None:
        has_power = ~np.isnan(gpu["power_w"])
        power_w, steps_s = gpu["power_w"][has_power].astype(float), gpu.steps_s(has_power)
        self.energy_j, self.measured_s = np.zeros(len(gpu)), np.zeros(len(gpu))
        ends = np.flatnonzero(has_power)[1:]
        self.energy_j[ends] = step_energy_j(power_w[:-1], power_w[1:], steps_s)
        self.measured_s[ends] = steps_s
        np.cumsum(self.energy_j, out=self.energy_j)
        np.cumsum(self.measured_s, out=self.measured_s)
