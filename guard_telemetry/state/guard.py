"""One rank's guard state, and its record in a store."""

from __future__ import annotations

import atexit
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from guard_telemetry.state.pump import Pump
from guard_telemetry.state.record import SCHEMA_VERSION, Record, as_counts, as_number
from guard_telemetry.state.store import Key
from guard_telemetry.state.writer import StateWriter

# A violation this recent may not have been read yet, so its record outlives the process.
UNSEEN_FOR_S = 5.0


@dataclass
class GuardState:
    """What one rank says of its guard. None stands for what it does not know."""

    engine_id: str
    rank: int
    active: bool | None
    mode: str | None = None
    gpu_uuid: str | None = None
    sites: Sequence[str] = ()
    violations: Mapping[str, int] = field(default_factory=dict)
    polls: int | None = None
    idle_skips: int | None = None
    steps_seen: int | None = None
    parked: bool | None = None
    failing: bool | None = None

    def to_record(self) -> Record:
        return {
            "schema_version": SCHEMA_VERSION,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            **vars(self),
            "sites": list(self.sites),
            "violations": {**dict.fromkeys(self.sites, 0), **self.violations},
        }

    @classmethod
    def from_record(cls, key: Key, record: Record) -> GuardState:
        """A field of the wrong type is read as unknown."""

        def text(name: str) -> str | None:
            return value if isinstance(value := record.get(name), str) else None

        def flag(name: str) -> bool | None:
            return value if isinstance(value := record.get(name), bool) else None

        def count(name: str) -> int | None:
            return None if (value := as_number(record.get(name))) is None else int(value)

        sites = record.get("sites")
        return cls(
            engine_id=key.engine_id,
            rank=key.rank or 0,
            active=bool(flag("active")),
            mode=text("mode"),
            gpu_uuid=text("gpu_uuid"),
            sites=sorted({s for s in sites if isinstance(s, str)} if type(sites) is list else ()),
            violations={site: int(n) for site, n in as_counts(record.get("violations")).items()},
            polls=count("polls"),
            idle_skips=count("idle_skips"),
            steps_seen=count("steps_seen"),
            parked=flag("parked"),
            failing=flag("failing"),
        )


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
        more = {"launch_id": self._launch_id, "last_violation_ts": self._last_violation_ts}
        return {"ts": ts, **state.to_record(), **more}


def has_fresh_violation(record: Record) -> bool:
    violation_ts = as_number(record.get("last_violation_ts"))
    return violation_ts is not None and record["ts"] - violation_ts < UNSEEN_FOR_S
