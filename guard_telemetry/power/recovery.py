"""Finds a card's loads, and after each one the first sample of lasting idle state."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from guard_telemetry.power.series import Indices, Mask, Series, Values, runs

LASTING_S = 3.0
LONGEST_BLIP_S = 2.0
_EPSILON_S = 1e-6


@dataclass(frozen=True)
class Loads:
    """Each load's first and last busy sample. Pauses too short to idle in are part of the load."""

    firsts: Indices
    lasts: Indices

    @classmethod
    def of(cls, gpu: Series, busy: Mask) -> Loads:
        firsts, lasts = runs(busy)
        if not firsts.size:
            return cls(firsts, lasts)
        is_break = gpu.time_s[firsts[1:] - 1] - gpu.time_s[lasts[:-1]] >= LASTING_S
        return cls(firsts[np.append(True, is_break)], lasts[np.append(is_break, True)])


class IdleRuns:
    """The idle stretches of the samples in `rows`, on a clock that stands still in gaps."""

    def __init__(self, gpu: Series, idle: Mask, rows: Mask) -> None:
        self.rows = np.flatnonzero(rows)
        self.seen_s: Values = np.append(0.0, np.cumsum(gpu.steps_s(rows)))[: len(self.rows)]
        firsts, lasts = runs(idle[rows])
        is_lasting = self.seen_s[lasts] - self.seen_s[firsts] >= LASTING_S - _EPSILON_S
        self.lasting = self.rows[firsts[is_lasting]]
        firsts, lasts = runs(~idle[rows])
        # One sample of a slow log is no evidence of a long excursion.
        self.awake_s: Values = self.seen_s[lasts] - self.seen_s[firsts]
        is_long = self.awake_s + min(gpu.interval_s, 1.0) > LONGEST_BLIP_S + 0.05
        self._excursion_lasts = self.rows[lasts[is_long]]

    def recoveries(self, after: Indices, before: Indices) -> Indices:
        """Between each pair of samples, where the idle state that lasts begins, or else -1."""
        # The ramp into the next load undoes nothing, and ends no earlier than that load begins.
        undone = np.append(-1, self._excursion_lasts)
        since = np.maximum(after, undone[np.searchsorted(undone, before) - 1])
        candidates = np.append(self.lasting, np.iinfo(np.intp).max)
        first = candidates[np.searchsorted(candidates, since, side="right")]
        return np.where(first < before, first, -1)
