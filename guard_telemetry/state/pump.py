"""The thread that carries records to a store, so that no step waits for one."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from guard_telemetry.log import log
from guard_telemetry.state.record import Record
from guard_telemetry.state.writer import StateWriter

HEARTBEAT_S = 0.75  # one write may be lost, and a record is still under 2 s old
CLOSE_TIMEOUT_S = 2.0


class Pump:
    """Writes `make_record()` when woken, or else each heartbeat, and at most once a period.

    There is no queue, so a slow store only skips records. None takes the record out of the store.
    """

    def __init__(
        self, writer: StateWriter, make_record: Callable[[], Record | None], period_s: float
    ) -> None:
        self._writer = writer
        self._make_record = make_record
        self._period_s = period_s
        self._woken = threading.Event()
        self._closing = threading.Event()
        self._keep_record = False
        self._is_broken = False
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="engine-state-writer", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def close(self, keep_record: bool = False) -> None:
        """Remove the record, or write it one last time. Waits for a bounded time."""
        if os.getpid() != self._pid or self._closing.is_set():
            return
        self._keep_record = keep_record
        self._closing.set()
        self._woken.set()
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while True:
            self._woken.clear()  # before the record is made, so that no later change is missed
            if self._closing.is_set():
                break
            rest_s = self._period_s if self._write() else max(self._period_s, HEARTBEAT_S)
            rested_at_s = time.monotonic() + rest_s
            self._woken.wait(HEARTBEAT_S)  # first, so that an idle engine's heartbeat is one wait
            self._closing.wait(max(0.0, rested_at_s - time.monotonic()))
        if self._keep_record:
            self._write()
        self._writer.close(self._keep_record)

    def _write(self) -> bool:
        try:
            if (record := self._make_record()) is not None:
                is_written = self._writer.publish(record)
                self._is_broken = False
                return is_written
        except Exception:
            if not self._is_broken:
                log.exception("engine state cannot be made", engine_id=self._writer.engine_id)
            self._is_broken = True
        self._writer.remove()
        return not self._is_broken
