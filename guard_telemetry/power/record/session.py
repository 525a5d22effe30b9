"""Runs a recording: until it is ended, or around a command. It never costs the user the command."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from guard_telemetry.power.record.recording import RecordingWriter
from guard_telemetry.power.record.sampler import Recorder, steady_s, ticks
from guard_telemetry.power.record.signals import Signals
from guard_telemetry.power.record.watch import GpuWatch
from guard_telemetry.power.sample import IDLE_PSTATE

LONGEST_RECOVERY_S = 35.0  # past verify's default of 30 s, with time for idle to last
SETTLED_S = 5.0
_LOOK_S = 0.1


@dataclass(frozen=True)
class Session:
    gpus: GpuWatch
    writer: RecordingWriter
    signals: Signals
    interval_s: float
    duration_s: float | None
    tell: Callable[[str], None]

    def record(self) -> None:
        for _ in ticks(self.interval_s, self.duration_s, self.signals.wait):
            unix_s, now_s = time.time(), steady_s()
            self.writer.write(unix_s, self.gpus.sample(), steady_s=now_s)

    def record_around(self, command: Sequence[str], before_s: float, after_s: float | None) -> int:
        """Gives the command's exit status, whatever becomes of the recording."""
        signals, self.gpus.expects_work = self.signals, True
        with Recorder(
            self.gpus.sample,
            self.writer,
            self.interval_s,
            self.duration_s,
            phase="baseline",
            on_error=lambda error: self.tell(f"the recording has stopped: {error}"),
        ) as recorder:
            signals.wait(before_s)
            recorder.phase = "command"
            signals.start(command)
            signals.wait_for_command()
            recorder.phase, self.gpus.expects_work = "recovery", False
            if signals.ended_by is None and recorder.is_running and after_s != 0:
                status = signals.exit_status
                self.tell(f"the command ended with status {status}; recording the recovery")
                self._await_recovery(recorder, after_s)
        try:
            self.writer.close()
        except OSError as error:  # a network file system tells of a full disk only now
            self.tell(f"the recording may not be whole: {error.strerror}")
        return signals.exit_status

    def _await_recovery(self, recorder: Recorder, after_s: float | None) -> None:
        awake_s = 0.0
        for time_s in ticks(_LOOK_S, after_s or LONGEST_RECOVERY_S, self.signals.wait):
            latest = recorder.latest
            if not all((s.pstate or 0) >= IDLE_PSTATE or s.status == "asleep" for s in latest):
                awake_s = time_s
            if not recorder.is_running or (after_s is None and time_s - awake_s >= SETTLED_S):
                return
