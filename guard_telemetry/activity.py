"""The hot path: steps begun and ended, and the reader's wake-up.

There is no lock and no clock read here, since either costs several times the whole hook. The
engine bumps a counter and then tests `parked`; the reader sets `parked` and then reads the
counters again. Under the GIL one of the two sees the other, so no wake-up is lost.
"""

from __future__ import annotations

import contextlib
import functools
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any
from weakref import getweakrefcount, ref

from guard_telemetry.errors import GuardError


class Activity:
    """What the engine has done so far. Entering it is a step, for code that Ctrl-C ends."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.steps = 0
        self.other_marks = 0
        self.anchor = _Anchor()
        self._open_work = 0
        self.expects_steps = False
        self.parked = False
        self.stop_message: str | None = None
        self.wake = wake
        # Each notes the stream that a device's work was just queued on, for the reader's fence.
        self.stream_notes: tuple[Callable[[], None], ...] = ()

    @property
    def open_steps(self) -> int:
        return self._open_work + getweakrefcount(self.anchor)

    def check_pending(self) -> None:
        """Count a step, and raise `GuardError` if a stop is armed. Call it first in every step."""
        self.steps += 1
        if self.parked:
            self.wake()
        if self.stop_message is not None:
            raise GuardError(self.stop_message)

    def step(self) -> StepBlock:
        """`with step():` is `check_pending()`, and keeps the reader awake for the block's work."""
        block = StepBlock()
        block.activity = self
        return block

    def __enter__(self) -> None:
        self.check_pending()
        self.begin_work()

    def __exit__(self, *_: object) -> None:
        self.end_work()

    def begin_work(self) -> None:
        """Keep the reader awake until `end_work`, without counting a step."""
        self._open_work += 1
        if self.parked:
            self.wake()

    def end_work(self) -> None:
        try:
            for note_stream in self.stream_notes:
                note_stream()
        finally:
            # Marked before it is closed, so the reader never sees neither.
            self.mark()
            if self._open_work:  # else it began before a fork
                self._open_work -= 1

    def mark(self) -> None:
        """Say that checked work has just been launched."""
        self.other_marks += 1
        if self.parked:
            self.wake()

    def read(self) -> tuple[int, bool]:
        """The number of marks, and whether the counters may move with no further mark."""
        busy = self.open_steps > 0 or not (self.steps or self.expects_steps)
        return self.steps + self.other_marks, busy

    def after_fork(self) -> None:
        """The threads that were inside a step are gone, and will never end it."""
        self.stream_notes, self._open_work, self.anchor = (), 0, _Anchor()


def _end_step(weak_block: Callable[[], Any], *_: object) -> None:
    activity = weak_block().activity
    try:
        for note_stream in activity.stream_notes:
            note_stream()
    finally:
        activity.mark()  # before it is closed, so the reader never sees neither
        weak_block()._hold = None


class _Exit:
    """An `__exit__` that is not given its block, since a REPL keeps a traceback's arguments."""

    def __get__(self, block: StepBlock | None, owner: object = None) -> Callable[..., None]:
        if block is None:  # as `ExitStack` asks for it
            return lambda block, *_: _end_step(ref(block))
        end = functools.partial(_end_step, ref(block))
        vars(end)["block"] = block  # the `with` holds this, and no frame does
        return end


class StepBlock:
    """One `with step():`.

    Ctrl-C can land where no `finally` sees it, such as before the first line of `__exit__`. So
    open blocks are not counted up and down. Each holds a weak reference to one anchor, and Python
    counts those: a block that was never closed drops its own when the `with` lets go of it.
    """

    __slots__ = ("__weakref__", "_hold", "activity")
    activity: Activity
    _hold: object

    def __enter__(self) -> None:
        activity = self.activity
        try:
            self._hold = ref(activity.anchor, id)  # with no callback, all would share one
            activity.check_pending()
        except BaseException:
            self._hold = None
            raise

    __exit__ = _Exit()


class _Anchor:
    pass


class Wakeup:
    """A `threading.Event` for one waiter, but with no lock that Ctrl-C could leave held."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._watch: object = None

    def set(self) -> None:
        self._calls.put(None)

    def set_when_freed(self, watched: object) -> None:
        """In place of the last one. The callback is C code, so Ctrl-C cannot cut it short."""
        self._watch = ref(watched, self._calls.put)

    def is_set(self) -> bool:
        return not self._calls.empty()

    def clear(self) -> None:
        while self.is_set():
            self._calls.get()

    def wait(self, timeout_s: float | None) -> None:
        with contextlib.suppress(queue.Empty):
            self._calls.get(timeout=None if timeout_s is None else max(0.0, timeout_s))


class LockedActivity(Activity):
    """The same, for a Python that has no GIL."""

    def __init__(self, wake: Callable[[], None]) -> None:
        super().__init__(wake)
        self._lock = threading.RLock()

    def check_pending(self) -> None:
        with self._lock:
            super().check_pending()

    def begin_work(self) -> None:
        with self._lock:
            super().begin_work()

    def end_work(self) -> None:
        with self._lock:
            super().end_work()

    def mark(self) -> None:
        with self._lock:
            super().mark()

    def read(self) -> tuple[int, bool]:
        with self._lock:
            return super().read()

    def after_fork(self) -> None:
        super().after_fork()
        self._lock = threading.RLock()


def new_activity(wake: Callable[[], None]) -> Activity:
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return Activity(wake) if has_gil else LockedActivity(wake)
