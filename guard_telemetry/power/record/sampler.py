"""Takes samples on a fixed grid of times, in the caller's thread or in one of its own."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator

from guard_telemetry.power.record.recording import RecordingWriter
from guard_telemetry.power.sample import Sample

Progress = Callable[[str, float, float, list[Sample]], None]  # step, done, length, latest samples


def ticks(
    interval_s: float,
    duration_s: float | None = None,
    wait: Callable[[float], object] = time.sleep,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[float]:
    """Yield the seconds since the start at each multiple of the interval, until `wait` gives true.

    A slow sample delays no later one, and ticks that were missed are not made up for.
    """
    start_s, count = clock(), 0
    end_s = math.inf if duration_s is None else duration_s
    while True:
        yield clock() - start_s
        elapsed_s = clock() - start_s
        if max(elapsed_s, count * interval_s + 1e-9) >= end_s:
            return
        count = max(count + 1, math.ceil(elapsed_s / interval_s))
        if wait(max(0.0, min(count * interval_s, end_s) - elapsed_s)):
            return


def steady_s() -> float:
    """A clock that never steps, and that runs on while the machine is suspended."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


class Recorder:
    """Records in a thread for the length of a `with` block.

    A failure ends the recording. It goes to `on_error` if there is one, and is otherwise raised by
    `check()` and at the end of the block.
    """

    def __init__(
        self,
        sample: Callable[[], list[Sample]],
        writer: RecordingWriter,
        interval_s: float,
        duration_s: float | None = None,
        phase: str = "",
        on_error: Callable[[Exception], None] | None = None,
    ) -> None:
        self.phase = phase
        self.latest: list[Sample] = []
        self.error: Exception | None = None
        self._sample, self._writer, self._on_error = sample, writer, on_error
        self._interval_s, self._duration_s = interval_s, duration_s
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="powerlog-recorder", daemon=True)

    def __enter__(self) -> Recorder:
        self._thread.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        if failure is None and self._on_error is None:
            self.check()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def _run(self) -> None:
        try:
            for _ in ticks(self._interval_s, self._duration_s, self._stop.wait):
                unix_s, now_s, phase = time.time(), steady_s(), self.phase
                self.latest = self._sample()
                self._writer.write(unix_s, self.latest, steady_s=now_s, phase=phase)
        except Exception as error:
            self.error = error
            if self._on_error is not None:
                self._on_error(error)
