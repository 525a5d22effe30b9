"""Finds a card's loads, and after each one the first sample of lasting idle state."""

from __future__ import annotations

import numpy as np

from guard_telemetry.power.judge.idle_state import States
from guard_telemetry.power.judge.load import LONGEST_BLIP_S
from guard_telemetry.power.series import Indices, Mask, Series, Values, runs

LASTING_S = 3.0
_EPSILON_S = 1e-6


class Loads:
    """Each load's first and last busy sample. Pauses too short to idle in are part of the load."""

    def __init__(self, gpu: Series, states: States) -> None:
        firsts, lasts = runs(states.busy)
        if firsts.size:
            is_break = gpu.time_s[firsts[1:] - 1] - gpu.time_s[lasts[:-1]] >= LASTING_S
            firsts, lasts = firsts[np.append(True, is_break)], lasts[np.append(is_break, True)]
        self.firsts, self.lasts = firsts, lasts
        self.nexts = np.append(firsts[1:], len(gpu))[: len(lasts)]  # where the pause after it ends
        self._stretches = IdleRuns(gpu, states.idle, states.judged)
        self.backs = self._stretches.recoveries(lasts, self.nexts)

    def late_count(self, within_s: float) -> int:
        """After how many loads, the last one aside, the card was seen awake for longer."""
        # A card that idled in time may since have been woken, and have idled again.
        lasting = np.append(self._stretches.lasting, 0)
        firsts = lasting[np.searchsorted(lasting[:-1], self.lasts, "right")]
        untils = np.where(self.backs < 0, self.nexts, firsts) - 1
        rows = np.searchsorted(self._stretches.rows, [self.lasts[:-1], untils[:-1]])
        return int(np.sum(np.diff(self._stretches.seen_s[rows], axis=0) > within_s))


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
        self._sample_s = min(gpu.interval_s, 1.0)
        self._awake_from_s, self._awake_to_s = self.seen_s[firsts], self.seen_s[lasts]
        is_long = self._awake_to_s - self._awake_from_s + self._sample_s > LONGEST_BLIP_S + 0.05
        self._excursion_lasts = self.rows[lasts[is_long]]
        self._is_long = is_long

    def overdue_s(self, within_s: float, after_load: bool) -> float | None:
        """How long the card was seen awake, if that is evidence that it missed the deadline."""
        if not self._awake_to_s.size:
            return None
        from_s, to_s = self._awake_from_s, self._awake_to_s
        idled_s = self.seen_s[np.searchsorted(self.rows, self.lasting[:1])]
        ends_s = np.minimum(to_s + self._sample_s, self.seen_s[-1])
        is_first_wait = to_s < (idled_s[0] if idled_s.size else np.inf)
        # With no load to count from, a wake-up is timed from its own start.
        is_relapse = self._is_long & (from_s <= within_s) & after_load
        is_late = (ends_s > within_s + _EPSILON_S) & (is_first_wait | is_relapse)
        if is_late.any():
            return float(ends_s[is_late][-1])
        awake_s = ends_s - from_s
        # Once it has idled, one short waking in a long log is not being stuck.
        worst_s = awake_s.sum() if awake_s.sum() > self.seen_s[-1] / 2 else awake_s.max()
        return float(worst_s) if worst_s > within_s else None

    def recoveries(self, after: Indices, before: Indices) -> Indices:
        """Between each pair of samples, where the idle state that lasts begins, or else -1."""
        # The ramp into the next load undoes nothing, and ends no earlier than that load begins.
        undone = np.append(-1, self._excursion_lasts)
        since = np.maximum(after, undone[np.searchsorted(undone, before) - 1])
        candidates = np.append(self.lasting, np.iinfo(np.intp).max)
        first = candidates[np.searchsorted(candidates, since, side="right")]
        return np.where(first < before, first, -1)
