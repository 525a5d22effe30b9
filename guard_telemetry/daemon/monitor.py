"""The daemon's one piece of state: engines and GPUs, read on a timer and again for a request."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from guard_telemetry.daemon.energy import EnergyLedger
from guard_telemetry.daemon.engines import EngineTracker
from guard_telemetry.power.sample import Sample
from guard_telemetry.state.record import SCHEMA_VERSION, Record

INTERVAL_S = 1.0
CPU_SHARE = 0.005  # readings are spaced out where they would take more of a core than this
# Redis forgets a dead engine after 5 s, so it has to be read before that. A file stays.
LONGEST_INTERVAL_S = {"redis": 4.0, "file": 20.0}
STALLED_AFTER_S = 60.0


class Monitor:
    def __init__(
        self,
        tracker: EngineTracker,
        ledger: EnergyLedger,
        sample_gpus: Callable[[], list[Sample]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.tracker, self.ledger = tracker, ledger
        self._sample_gpus, self._clock = sample_gpus, clock
        self._lock = threading.Lock()
        self._read_at_s = clock() - INTERVAL_S
        self._cost_s = 0.0

    @contextmanager
    def fresh(self) -> Iterator[None]:
        """Inside, `tracker` and `ledger` are under an interval old, and hold still."""
        with self._lock:
            if self._clock() >= self._read_at_s + INTERVAL_S:
                self._read()
            yield

    def run(self, stop: threading.Event) -> None:
        longest_s = LONGEST_INTERVAL_S["redis" if self.tracker.reader.is_shared else "file"]
        while True:
            with self.fresh():
                interval_s = min(max(INTERVAL_S, self._cost_s / CPU_SHARE), longest_s)
            if stop.wait(max(0.01, self._read_at_s + interval_s - self._clock())):
                return

    @property
    def is_stalled(self) -> bool:
        """A driver call or a network file system has hung."""
        return self._clock() - self._read_at_s > STALLED_AFTER_S

    def document(self) -> Record:
        """What /state shows. Call it inside `fresh`."""
        live: dict[str, Record] = {}
        gone: dict[str, Record] = {}
        for engine_id, engine in self.tracker.engines.items():
            account = self.ledger.engines.get(engine_id)
            (live if engine.is_live else gone)[engine_id] = {
                **(engine.record or {"engine_id": engine_id}),
                "ranks": [asdict(rank) for rank in engine.ranks],
                "guarded": engine.is_guarded,
                "energy_j": account and account.energy_j,
                "idle_energy_j": account and account.idle_energy_j,
                "joules_per_token": account and account.joules_per_token,
            }
        gpus = [
            {
                **gpu.sample._asdict(),
                **gpu.sample.gpu._asdict(),
                "gpu": number,
                "engine_ids": gpu.engine_ids,
                "energy_j": gpu.energy_j,
                "idle_energy_j": gpu.idle_energy_j,
                "hot_idle": gpu.hot_idle.is_hot,
            }
            for number, gpu in self.ledger.gpus.items()
        ]
        return {
            "schema_version": SCHEMA_VERSION,
            "store": self.tracker.reader.name,
            "error": self.tracker.error,
            "engines": live,
            "gone": gone,
            "gpus": gpus,
        }

    def _read(self) -> None:
        cpu_s, samples = time.thread_time(), self._sample_gpus()
        now_s = self._clock()
        self.tracker.refresh(now_s, {sample.gpu.uuid for sample in samples})
        self.ledger.add(now_s, samples, self.tracker.engines)
        self._read_at_s, self._cost_s = self._clock(), time.thread_time() - cpu_s
