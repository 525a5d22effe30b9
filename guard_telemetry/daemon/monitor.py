"""The daemon's one piece of state: engines and GPUs, read on a timer and again for a request."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from guard_telemetry.daemon.engines import EngineTracker
from guard_telemetry.daemon.gpus import EnergyLedger, Xids
from guard_telemetry.power.sample import Sample
from guard_telemetry.reports.history.settle import settle_orphans
from guard_telemetry.reports.history.xids import KEPT_S
from guard_telemetry.state.crashes import Crash, recent_crashes
from guard_telemetry.state.record import SCHEMA_VERSION, Record

INTERVAL_S = 1.0
CPU_SHARE = 0.005  # readings are spaced out where they would take more of a core than this
# Redis forgets a dead rank after 5 s, so it has to be read before that. A file stays.
LONGEST_INTERVAL_S = {"redis": 4.0, "file": 20.0}
STALLED_AFTER_S = 60.0
HISTORY_EVERY_S = 5.0


class Monitor:
    def __init__(
        self,
        tracker: EngineTracker,
        ledger: EnergyLedger,
        sample_gpus: Callable[[], list[Sample]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.tracker, self.ledger, self.xids = tracker, ledger, Xids()
        self.deaths: dict[str, str] = {}  # why each engine died lately; it may be live again
        self._crashes: dict[str, Crash] = {}
        # Each is called with the time after every reading, which is then in full. None may block.
        self.on_reading: list[Callable[[float], None]] = []
        self._sample_gpus, self._clock = sample_gpus, clock
        self._lock = threading.Lock()
        self._read_at_s = self._history_due_s = clock()
        self._is_read_in_full = False

    @contextmanager
    def fresh(self) -> Iterator[None]:
        """Inside, `tracker` and `ledger` are under an interval old, and hold still."""
        with self._lock:
            if not self._is_read_in_full or self._clock() >= self._read_at_s + INTERVAL_S:
                self._read(in_full=True)
            yield

    def poll(self) -> None:
        """Between requests: keep the energy accounts, and catch the counts of a dying engine."""
        with self._lock:
            self._read(in_full=bool(self.on_reading))

    def run(self, stop: threading.Event) -> None:
        longest_s = LONGEST_INTERVAL_S["redis" if self.tracker.reader.is_shared else "file"]
        while True:
            start_s = time.thread_time()
            self.poll()
            interval_s = max(INTERVAL_S, (time.thread_time() - start_s) / CPU_SHARE)
            if stop.wait(min(interval_s, longest_s)):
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
                "id_shared": engine.is_id_shared,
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
                "xid_counts": self.xids.counts.get(number, {}),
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
            "deaths": self.deaths,
            "gpus": gpus,
        }

    def _read(self, in_full: bool) -> None:
        samples, now_s = self._sample_gpus(), self._clock()
        self.tracker.refresh(now_s, {sample.gpu.uuid for sample in samples}, in_full)
        self.ledger.add(now_s, samples, self.tracker.engines)
        self.xids.add(now_s, samples)
        if now_s >= self._history_due_s:
            self._history_due_s = now_s + HISTORY_EVERY_S
            settle_orphans(self.xids.since(now_s - KEPT_S))  # of servers that were killed whole
            self._crashes = recent_crashes()
        self.deaths = self.tracker.deaths.reasons(now_s, self._crashes)
        self._read_at_s, self._is_read_in_full = self._clock(), in_full
        for listener in self.on_reading:
            listener(now_s)
