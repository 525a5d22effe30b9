"""Keeps one rank's guard state fresh in a store."""

from __future__ import annotations

import atexit
import time
from collections.abc import Callable

from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.pump import Pump
from guard_telemetry.state.record import Key, Record, as_number
from guard_telemetry.state.writer import StateWriter

# A violation this recent may not have been read yet, so its record outlives the process.
UNSEEN_FOR_S = 5.0


class GuardPublisher:
    """Keeps one rank's record fresh. `read_state` runs on the writer's thread: no device calls."""

    def __init__(
        self,
        uri: str,
        key: Key,
        read_state: Callable[[], GuardState],
        period_s: float = 0.05,
        launch_id: str | None = None,
    ) -> None:
        self._read_state, self._launch_id = read_state, launch_id
        self._started_ts = time.time()  # in a container, every start may have the same pid
        self._violations = 0
        self._last_violation_ts: float | None = None
        self._pump = Pump(StateWriter(uri, key.engine_id, rank=key.rank), self._record, period_s)
        atexit.register(self.close)

    def wake(self) -> None:
        """The state has changed: publish it now, not at the next heartbeat."""
        self._pump.wake()

    def close(self, keep_record: bool | None = None) -> None:
        """Remove the record; by default, not if its last violation may have ended the engine."""
        atexit.unregister(self.close)
        self._pump.close(
            has_fresh_violation(self._record()) if keep_record is None else keep_record
        )

    def _record(self) -> Record:
        state, ts = self._read_state(), time.time()
        if (violations := sum(state.violations.values())) > self._violations:
            self._violations, self._last_violation_ts = violations, ts
        return {
            "ts": ts,
            **state.to_record(),
            "launch_id": self._launch_id,
            "started_ts": self._started_ts,
            "last_violation_ts": self._last_violation_ts,
        }


def has_fresh_violation(record: Record) -> bool:
    violation_ts = as_number(record.get("last_violation_ts"))
    return violation_ts is not None and record["ts"] - violation_ts < UNSEEN_FOR_S
