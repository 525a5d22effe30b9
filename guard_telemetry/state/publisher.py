"""Publishes any engine's state: snapshots on its scheduler's thread, writes from another."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from guard_telemetry.config import StateSettings
from guard_telemetry.log import log
from guard_telemetry.reports.freezes import Freezes
from guard_telemetry.state.death import dead, reason_of_error
from guard_telemetry.state.lifeline import Lifeline
from guard_telemetry.state.pump import HEARTBEAT_S, Pump
from guard_telemetry.state.rates import Rates
from guard_telemetry.state.record import Record, Status, new_record
from guard_telemetry.state.writer import StateWriter

Fields = Mapping[str, Any]


class _Steps(NamedTuple):
    """Replaced whole, so that the writer's thread sees figures that belong together."""

    ended: int
    busy_s: float
    open: int
    since_s: float  # when the last step ended, or when the first open one began


class EnginePublisher:
    """Call every method but `close` on the scheduler's thread. None of them waits or raises.

    The record says `starting` until the first snapshot. Step figures, and the rates and ratios of
    `rates`, are filled in where a snapshot leaves them out. Each of several stores gets a thread of
    its own. With `server`, the engine is out of service once that process has gone.
    """

    def __init__(
        self,
        uri: str | Sequence[str],
        engine_id: str,
        identity: Fields | None = None,
        settings: StateSettings | None = None,
        clock: Callable[[], float] = time.monotonic,
        server: Lifeline | None = None,
    ) -> None:
        self.engine_id = engine_id
        self._identity = dict(identity or {})
        self._settings = settings or StateSettings()
        self._clock = clock
        self._snapshot: tuple[Status, Fields] | None = (Status.STARTING, {})
        self._due_s = clock()
        self._steps = _Steps(0, 0.0, 0, clock())
        self._rates = Rates(clock())
        self._has_failed = False
        self._is_hung = False
        self._freezes = Freezes(max(self._settings.period_s, HEARTBEAT_S), clock())
        self._server = server
        self._death: str | None = None
        self._died_ts: float | None = None
        self._making = threading.Lock()  # between the writers' threads only
        writers = [StateWriter(u, engine_id) for u in ([uri] if isinstance(uri, str) else uri)]
        self._pumps = [Pump(w, self._make_record, self._settings.period_s) for w in writers]
        atexit.register(self.close)

    def update(
        self, take_snapshot: Callable[[], Fields], *, urgent: bool = False, sleeping: bool = False
    ) -> None:
        """Call `take_snapshot`, for fields of the record, if a period has passed since the last.

        Pass `urgent` for a change that no other call may follow soon: before the engine idles,
        sleeps or starts a long prefill. That snapshot takes the place of the next regular one.
        """
        now_s = self._clock()
        if now_s < self._due_s and not urgent:
            return
        period_s = self._settings.period_s
        self._due_s = min(max(self._due_s, now_s) + period_s, now_s + 2 * period_s)
        try:
            if self._snapshot and self._snapshot[0] is Status.STARTING and not self._steps.open:
                self._steps = self._steps._replace(since_s=now_s)  # starting is not idling
            self._snapshot = (Status.SLEEPING if sleeping else Status.READY, take_snapshot())
        except Exception:
            self._snapshot = None  # an old or empty record would attract traffic
            if not self._has_failed:
                log.exception(
                    "engine state snapshot failed: routers do not see this engine while it does",
                    engine_id=self.engine_id,
                )
            self._has_failed = True
        for pump in self._pumps:
            pump.wake()

    def step_began(self) -> None:
        ended, busy_s, open_steps, since_s = self._steps
        self._steps = _Steps(
            ended, busy_s, open_steps + 1, since_s if open_steps else self._clock()
        )

    def step_ended(self, ran_model: bool = True) -> None:
        """Steps may overlap, and end in the order in which they began."""
        ended, busy_s, open_steps, since_s = self._steps
        now_s = self._clock()
        if ran_model and open_steps:
            busy_s += now_s - since_s
        self._steps = _Steps(ended + ran_model, busy_s, max(0, open_steps - 1), now_s)

    def idle(self) -> None:
        """No step is open, even if the engine dropped one without ending it."""
        if self._steps.open:
            self._steps = self._steps._replace(open=0, since_s=self._clock())

    def close(self, error: BaseException | None = None) -> None:
        """Remove the record and end the threads. With an `error`, leave word of a death."""
        atexit.unregister(self.close)
        # SIGTERM to a whole server ends its workers mid-step, which the engine takes for a failure.
        if isinstance(error, Exception) and not (self._server and self._server.is_stopping()):
            self._death = self._death or reason_of_error(error)
        for pump in self._pumps:
            pump.close(keep_record=self._death is not None)

    def _make_record(self) -> Record | None:
        with self._making:
            if self._death is None and self._server and self._server.is_cut():
                if not self._server.was_killed():
                    return None
                self._death = f"its server was killed; the engine's process {os.getpid()} lives on"
                log.error(f"engine is out of service: {self._death}", engine_id=self.engine_id)
            record = self._measure()
        if self._death is None:
            return record
        record = record or new_record(self.engine_id, Status.DEAD, self._identity)
        self._died_ts = self._died_ts or record["ts"]
        return dead(record, self._death) | {"died_ts": self._died_ts}

    def _measure(self) -> Record | None:
        snapshot, steps, now_s = self._snapshot, self._steps, self._clock()
        self._freezes.note(now_s)
        if snapshot is None:
            return None
        status, measured = snapshot
        elapsed_s = max(0.0, now_s - steps.since_s)
        if self._hangs(elapsed_s - self._freezes.frozen_s(steps.since_s) if steps.open else 0.0):
            status = Status.HUNG
        fields = {
            **self._identity,
            "steps_total": steps.ended,
            "busy_s_total": round(steps.busy_s + (elapsed_s if steps.open else 0.0), 6),
            "idle_s": 0.0 if steps.open or status is Status.STARTING else round(elapsed_s, 3),
            **{name: value for name, value in measured.items() if value is not None},
        }
        rates = self._rates.update(now_s, {**fields, "finished_busy_s": steps.busy_s})
        return new_record(self.engine_id, status, rates | fields)

    def _hangs(self, step_s: float) -> bool:
        was_hung, self._is_hung = self._is_hung, step_s > self._settings.hung_after_s
        if self._is_hung and not was_hung:
            log.error(
                f"engine is marked hung: no step ended in {step_s:.0f}s", engine_id=self.engine_id
            )
        return self._is_hung
