"""A rank's side of the history: it writes the ring, and leaves word of whatever ends it."""

from __future__ import annotations

import faulthandler
import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

import msgspec

from guard_telemetry.reports.history import explain, folder, hangs, settle, stacks
from guard_telemetry.reports.history.folder import Description, Failure
from guard_telemetry.reports.history.member import Member, failure_of
from guard_telemetry.reports.history.ring import ENDED, FAILED, RUNNING_SINCE, Ring, read_ring
from guard_telemetry.violations import Violation

STEPS_WITH_A_VIOLATION = 8
STEPS_PERIOD_S = 5.0  # in a storm of violations, reading the ring for each would slow the engine


class Recorder:
    """Make it on the thread that runs the steps. Raises `OSError` if its files cannot be made."""

    def __init__(self, member: Member, description: Description) -> None:
        self._member, self._thread = member, threading.get_ident()
        self._description = msgspec.structs.replace(
            description,
            pid=os.getpid(),
            pid_namespace=hangs.pid_namespace(),
            clock_offset_s=time.time() - monotonic(),
        )
        self._failure: Failure | None = None
        self._steps_given_s = -math.inf
        with open(folder.create(self._file(".ring")), "r+b") as file:
            self.ring = Ring(file.fileno())
        # Signal handlers keep these three for the life of the process.
        self._fault, self._stop, self._stack = (
            folder.create(self._file(ending)) for ending in (".fault", ".stop", ".stack")
        )
        self._catch_signals()
        described = msgspec.json.encode(self._description)
        self._lock: int | None = folder.write_whole(self._file(".json"), described)
        member.on_look.append(self._show_stack)
        member.on_leave.append(self._let_go)
        member.on_fork.append(self._after_fork)

    def run(
        self, slot: int, call: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """Make one of the engine's calls for the step in this slot."""
        words = self.ring.words
        words[slot + RUNNING_SINCE] = monotonic()
        try:
            return call(*args, **kwargs)
        except Exception as error:
            words[slot + FAILED] = 1.0
            self.note_exception(error, self.ring.sequence)
            raise
        finally:
            words[slot + ENDED] = monotonic()
            words[slot + RUNNING_SINCE] = 0.0

    def note_exception(self, error: BaseException, sequence: int | None = None) -> None:
        """One that a step raised is forgotten if the rank goes on."""
        with settle.contained("keep an exception"):
            self._note(msgspec.structs.replace(failure_of(error), sequence=sequence))

    def note_fatal_violation(self, line: str) -> None:
        reason = f"stopped by the guard: {line.removeprefix('bounds-guard ')}"
        with settle.contained("keep the reason of a stop"):
            self._note(Failure(time.time(), reason))

    def steps_up_to(self, report: Violation) -> dict[str, Any]:
        """For the report's line in the incident log."""
        if self._lock is not None and monotonic() - self._steps_given_s >= STEPS_PERIOD_S:
            self._steps_given_s = -math.inf if report.drill else monotonic()
            with settle.contained("read its steps"):
                slots = read_ring(str(self._file(".ring")))
                slots = [slot for slot in slots if slot.step <= (report.step or math.inf)]
                steps = [
                    explain.step_of(slot, self._description, 0, time.time())
                    for slot in slots[-STEPS_WITH_A_VIOLATION:]
                ]
                return {"steps": msgspec.to_builtins(steps)}
        return {}

    def close(self) -> None:
        if self._lock is not None:
            self._member.leave()

    def _file(self, ending: str) -> Path:
        return self._member.path / f"{self._description.rank}-{self._description.pid}{ending}"

    def _catch_signals(self) -> None:
        # There is one such handler a process. Another's is taken over only where a parent will
        # be there to put the dump in the log.
        self._had_faulthandler = faulthandler.is_enabled()
        self._has_faulthandler = not self._had_faulthandler or multiprocessing.parent_process()
        if self._has_faulthandler:
            faulthandler.enable(self._fault)
        # These write at once, in C, and then SIGTERM takes its course. Only the thread that takes
        # the signal is dumped: the others may be running.
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.register(signal.SIGTERM, self._stop, all_threads=False, chain=True)
        if signal.getsignal(hangs.stack_signal()) == signal.SIG_DFL:
            faulthandler.register(hangs.stack_signal(), self._stack, all_threads=False)
        else:
            self._description.pid_namespace = ""  # so that nobody sends it

    def _note(self, failure: Failure) -> None:
        """The first is the cause. Once a rank is told to end, its peers may well fail."""
        earlier = self._failure
        is_first = earlier is None or explain.has_recovered(earlier.sequence, self.ring.sequence)
        if is_first and self._lock is not None and not folder.is_stopping(self._member.path):
            self._failure, failure.xids = failure, self._member.xids.recent()
            os.close(folder.write_whole(self._file(".failure"), msgspec.json.encode(failure)))

    def _show_stack(self, is_hung: bool) -> None:
        if not is_hung:
            os.ftruncate(self._stack, 0)
        elif not os.fstat(self._stack).st_size:
            os.write(self._stack, stacks.of_threads(self._thread).encode(errors="replace"))

    def _let_go(self) -> None:
        with settle.contained("mark its end"):
            os.write(self._stop, b"closed\n")
            if self._has_faulthandler:
                faulthandler.enable(2) if self._had_faulthandler else faulthandler.disable()
        self._unlock()

    def _after_fork(self) -> None:
        """The child is no rank: its steps and signals must not be taken for its parent's."""
        self._unlock()
        self.ring.detach()
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stop, inheritable=False)
        os.dup2(2, self._fault, inheritable=False)

    def _unlock(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)
