"""The times at which this process stood still, as in a paused container. They are no hang."""

from __future__ import annotations

from collections import deque

LATE_S = 1.0
FREEZES_KEPT = 64


class Freezes:
    """A thread calls `note` at least once a period. If it comes late, the process was frozen."""

    def __init__(self, period_s: float, now_s: float) -> None:
        self._longest_gap_s = period_s + LATE_S
        self._noted_s = now_s
        self._spans: deque[tuple[float, float]] = deque(maxlen=FREEZES_KEPT)

    def note(self, now_s: float) -> None:
        if now_s - self._noted_s > self._longest_gap_s:
            self._spans.append((self._noted_s, now_s))
        self._noted_s = now_s

    def frozen_s(self, since_s: float) -> float:
        return sum(max(0.0, end_s - max(begin_s, since_s)) for begin_s, end_s in self._spans)
