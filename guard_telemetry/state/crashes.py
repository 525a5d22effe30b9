"""What the step history knows of this host's deaths, which is often more than their records do."""

from __future__ import annotations

import time
from typing import NamedTuple

from guard_telemetry.reports.history.settle import recent_incidents
from guard_telemetry.state.death import BY_THE_GUARD, MAX_REASON_CHARS

SAME_DEATH_S = 30.0  # a server takes a while to exit, and writes the last record as it does


class Crash(NamedTuple):
    reason: str
    age_s: float


def recent_crashes() -> dict[str, Crash]:
    """The latest of each engine that ran as this user. It needs no store."""
    now_s = time.time()
    return {
        each.engine_id: Crash((each.reason or "")[:MAX_REASON_CHARS], now_s - each.time.timestamp())
        for each in recent_incidents()
        if each.kind == "crash" and each.engine_id
    }


def best_reason(reason: str, age_s: float, crash: Crash | None) -> str:
    """The crash's reason, unless that was an earlier death, or the guard stopped the engine."""
    if crash is None or crash.age_s > age_s + SAME_DEATH_S or reason.startswith(BY_THE_GUARD):
        return reason
    return crash.reason
