"""Counts the driver's Xid events, and knows those after which a GPU cannot go on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from guard_telemetry.log import log
from guard_telemetry.power.sample import Sample
from guard_telemetry.reports.incident import Xid

# NVIDIA's Xid catalog answers these with a reset of the GPU or a reboot. Most others end one
# program at worst, and an engine that they end shows as dead.
FATAL = frozenset({46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 158})


class Xids:
    def __init__(self) -> None:
        self.counts: dict[int, Counter[int]] = {}  # by the GPU's number, then by Xid
        self._seen_s: dict[Xid, float] = {}

    def add(self, now_s: float, samples: Iterable[Sample]) -> None:
        for sample in samples:
            counts = self.counts.setdefault(sample.gpu.number, Counter())
            for xid in set(sample.xids).difference(counts):
                log.warning("first Xid of its kind", gpu=sample.gpu.number, xid=xid)
            counts.update(sample.xids)
            self._seen_s |= {Xid(sample.gpu.uuid or "", xid): now_s for xid in sample.xids}

    def since(self, since_s: float) -> list[Xid]:
        return [xid for xid, seen_s in self._seen_s.items() if seen_s > since_s]
