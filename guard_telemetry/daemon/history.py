"""The daemon's part in the step history: it writes the crash of a server that was killed whole."""

from __future__ import annotations

import math
from collections.abc import Sequence

from guard_telemetry.power.sample import Sample
from guard_telemetry.reports.history.settle import settle_orphans
from guard_telemetry.reports.incident import Xid
from guard_telemetry.state.crashes import Crash, recent_crashes

EVERY_S = 5.0
XID_IS_RECENT_S = 600.0  # a server may hang for minutes before it dies of one


class History:
    def __init__(self) -> None:
        self.crashes: dict[str, Crash] = {}
        self._xids_s: dict[Xid, float] = {}  # when each was last seen
        self._due_s = -math.inf

    def look(self, now_s: float, samples: Sequence[Sample]) -> None:
        for sample in samples:
            self._xids_s |= {Xid(sample.gpu.uuid or "", xid): now_s for xid in sample.xids}
        if now_s >= self._due_s:
            self._due_s = now_s + EVERY_S
            settle_orphans(xid for xid, s in self._xids_s.items() if now_s - s <= XID_IS_RECENT_S)
            self.crashes = recent_crashes()
