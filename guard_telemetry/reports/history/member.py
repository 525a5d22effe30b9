"""One process's part in an engine's history: it watches for hangs, and settles at the end."""

from __future__ import annotations

import atexit
import multiprocessing.connection
import os
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path

from guard_telemetry.config import Settings
from guard_telemetry.log import log
from guard_telemetry.reports.freezes import Freezes
from guard_telemetry.reports.history import explain, folder, hangs, settle, stacks
from guard_telemetry.reports.history.folder import Failure
from guard_telemetry.reports.history.xids import OpenGpu, XidWatch
from guard_telemetry.reports.locks import try_lock
from guard_telemetry.reports.redact import redacted

THREAD_NAME = "bounds-guard-hangs"
NO_RANK_YET_S = 1.0
SHORTEST_SLEEP_S, LONGEST_SLEEP_S = 0.1, 60.0
EXIT_PATIENCE_S = 2.0
NAP_S = 1.0

_members: dict[str, Member] = {}


def join(name: str, settings: Settings, open_gpu: OpenGpu | None = None) -> Member | None:
    """`name` is the same in all the engine's processes, and new at each start."""
    try:
        if name not in _members:
            settle.settle_orphans(settings=settings)
            _members[name] = Member(name, settings, open_gpu)
        return _members[name]
    except OSError as error:
        say_history_is_off(error)
        return None


def joined() -> list[Member]:
    return list(_members.values())


def say_history_is_off(error: Exception) -> None:
    log.warning(
        "bounds-guard keeps NO step history, so a crash or hang will leave no incident. "
        "If the folder is at fault, name another in VLLM_E2_GUARD_HISTORY_DIR.",
        error=error,
    )


def failure_of(error: BaseException, where: str = "") -> Failure:
    exception = f"{type(error).__name__}: {redacted(str(error))}".removesuffix(": ")
    return Failure(time.time(), where + exception, exception, stack=stacks.of_exception(error))


class Member:
    def __init__(self, name: str, settings: Settings, open_gpu: OpenGpu | None) -> None:
        self.path = folder.root_folder(settings.history_dir) / f"{settle.ENGINE_PREFIX}{name}"
        self.xids = XidWatch(open_gpu)
        # For a rank in this process: told whether a step hangs, and that the process is leaving.
        self.on_look: list[Callable[[bool], None]] = []
        self.on_leave: list[Callable[[], None]] = []
        self.on_fork: list[Callable[[], None]] = []
        self.name = name
        self._children: list[BaseProcess] = []
        self._left = threading.Event()
        self._lock = _enter(self.path)
        self._freezes = Freezes(NAP_S, time.monotonic())
        threading.Thread(target=self._watch, name=THREAD_NAME, daemon=True).start()

    def supervise(self, children: Iterable[BaseProcess]) -> None:
        """Only a parent can learn which signal ended a process."""
        self._children += children

    def end_engine(self, error: BaseException | None = None) -> None:
        """Call it before ending the engine's processes: those that have ended did so unasked."""
        with settle.contained("write a crash"):
            exits = self._exit_codes()
            outside = self._failure_outside_ranks(error, exits)
            settle.settle(self.path, exits, outside, self.xids.recent())
        self.leave()

    def leave(self) -> None:
        """The last process to leave settles the folder."""
        if _members.pop(self.name, None) is self:
            self._left.set()
            for callback in self.on_leave:
                callback()
            os.close(self._lock)
            with settle.contained("write a crash"), folder.locked(self.path) as is_last:
                if is_last:
                    settle.settle(self.path, {}, None, self.xids.recent())

    def _exit_codes(self) -> dict[int, int | None]:
        """A process closes its pipes, which its engine notices, a moment before it has a code."""
        ending = multiprocessing.connection.wait([c.sentinel for c in self._children], 0)
        ended = [c for c in self._children if c.sentinel in ending or c.exitcode is not None]
        deadline_s = time.monotonic() + EXIT_PATIENCE_S
        while any(c.exitcode is None for c in ended) and time.monotonic() < deadline_s:
            time.sleep(0.01)
        dead = (rank.description.pid for rank in folder.read_ranks(self.path) if not rank.is_alive)
        return dict.fromkeys(dead) | {c.pid: c.exitcode for c in ended if c.pid}

    def _failure_outside_ranks(
        self, error: BaseException | None, exits: explain.ExitCodes
    ) -> Failure | None:
        if error is not None:
            is_expected = folder.is_stopping(self.path)
            return None if is_expected else failure_of(error, "outside the ranks: ")
        ranks = {rank.description.pid for rank in folder.read_ranks(self.path)}
        for child in self._children:
            code = exits.get(child.pid or 0) or 0
            if child.pid not in ranks and code < 0 and not explain.is_clean_exit(code):
                return explain.killed(f"its process {child.name} was ", code, time.time())
        return None

    def _watch(self) -> None:
        sleep_s = SHORTEST_SLEEP_S
        while self._sleep(sleep_s) and self.path.exists():
            sleep_s = LONGEST_SLEEP_S
            with settle.contained("look for a hang"):
                sleep_s = min(max(self._look(), SHORTEST_SLEEP_S), LONGEST_SLEEP_S)
        self.leave()
        self.xids.close()

    def _sleep(self, sleep_s: float) -> bool:
        """False once it has left. In naps, since a freeze within one long sleep would not show."""
        end_s = time.monotonic() + sleep_s
        while (now_s := time.monotonic()) < end_s:
            self._freezes.note(now_s)
            if self._left.wait(min(NAP_S, end_s - now_s)):
                return False
        return True

    def _look(self) -> float:
        """Gives the time until the next look."""
        self._freezes.note(now_s := time.monotonic())
        if not (ranks := folder.read_ranks(self.path)):
            return NO_RANK_YET_S
        due_s = hangs.next_due_s(self.path, ranks, now_s, self._freezes)
        for callback in self.on_look:
            callback(due_s <= now_s)
        if due_s <= now_s:
            hangs.write_hang(self.path, ranks, self.xids, self._freezes)
            return 0.0
        self.xids.listen(rank.description.facts.get("gpu_uuid") for rank in ranks)
        self.xids.take()
        return due_s - time.monotonic()


def _enter(path: Path) -> int:
    """Until it is locked, a new folder looks like a dead engine's, and may be removed."""
    for _ in range(3):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.mkdir(0o700, exist_ok=True)
        try:
            lock = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            continue
        is_locked = try_lock(lock, settle.TURN_PATIENCE_S, shared=True)
        if is_locked and path.exists() and os.path.samestat(os.fstat(lock), path.stat()):
            return lock
        os.close(lock)
    raise TimeoutError(f"another process keeps {path} locked")


@atexit.register
def _at_exit() -> None:
    for member in joined():
        member.end_engine() if member._children else member.leave()


def _after_fork() -> None:
    """A child that kept the locks would make its dead parent look alive."""
    while _members:
        _, member = _members.popitem()
        os.close(member._lock)
        for callback in member.on_fork:
            callback()


os.register_at_fork(after_in_child=_after_fork)
