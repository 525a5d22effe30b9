"""Drives the real idle policy in virtual time, the way the reader's thread does."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from guard_telemetry.idle import Action, IdlePolicy
from guard_telemetry.replay.service import Span


@dataclass(frozen=True)
class Polling:
    copies: int
    idle_skips: int
    interval_s: float
    runs: list[Span]  # the first and last copy between two rests

    def copy_times_s(self) -> Iterator[float]:
        """The first copy after a rest is made at once, and the others keep the cadence."""
        for first_s, last_s in self.runs:
            yield first_s
            later = math.ceil((last_s - first_s) / self.interval_s - 1e-6)
            yield from (last_s - n * self.interval_s for n in reversed(range(later)))


def predict_polling(
    busy: Sequence[Span], end_s: float, interval_s: float, tail_s: float
) -> Polling:
    """What a reader that starts at time 0 does until `end_s`, beside an engine that is `busy`."""
    policy, runs = IdlePolicy(interval_s, tail_s, 0.0), []
    first_copy_s = last_copy_s = math.inf
    for marks, (from_s, until_s) in enumerate(_stretches(busy, end_s, tail_s)):
        is_busy = marks % 2 == 1  # a step makes one mark as it begins, and one as it ends
        now_s = from_s if policy.resting else policy.wake_at_s()
        while now_s < until_s:
            while (action := policy.advance(now_s, marks, is_busy)) is not Action.WAIT:
                if action is Action.FENCE:
                    policy.fence_passed()
                else:
                    policy.copy_read()
                    first_copy_s, last_copy_s = min(first_copy_s, now_s), now_s
            if policy.resting:
                runs.append((first_copy_s, last_copy_s))
                first_copy_s = math.inf
            elif first_copy_s < math.inf:
                policy.jump_polls(until_s, is_busy)
            now_s = policy.wake_at_s()
    if first_copy_s < math.inf:
        runs.append((first_copy_s, last_copy_s))
    return Polling(policy.polls, policy.idle_skips(end_s), interval_s, runs)


def _stretches(busy: Sequence[Span], end_s: float, tail_s: float) -> Iterator[Span]:
    """Quiet and busy in turn. No tail can run out within a shorter gap, so those count as busy."""
    quiet_from_s, busy_from_s = 0.0, None
    for start_s, stop_s in busy:
        if busy_from_s is None or start_s - quiet_from_s >= tail_s:
            if busy_from_s is not None:
                yield busy_from_s, quiet_from_s
            yield quiet_from_s, start_s
            busy_from_s = start_s
        quiet_from_s = stop_s
    if busy_from_s is not None:
        yield busy_from_s, quiet_from_s
    yield quiet_from_s, end_s
