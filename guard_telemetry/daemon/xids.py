"""Counts the driver's Xid events, and knows those after which a GPU cannot go on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from guard_telemetry.log import log
from guard_telemetry.power.sample import Sample

# NVIDIA's Xid catalog answers these with a reset of the GPU or a reboot. Most others end one
# program at worst, and an engine that they end shows as dead.
FATAL = frozenset({46, 48, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 158})


class Xids:
    def __init__(self) -> None:
        self.counts: dict[int, Counter[int]] = {}  # by the GPU's number, then by Xid

    def add(self, samples: Iterable[Sample]) -> None:
        for sample in samples:
            counts = self.counts.setdefault(sample.gpu.number, Counter())
            for xid in set(sample.xids).difference(counts):
                log.warning("first Xid of its kind", gpu=sample.gpu.number, xid=xid)
            counts.update(sample.xids)
