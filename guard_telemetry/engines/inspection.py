"""Answers `powerlog diagnose` from inside an engine's process, with no call to the device."""

from __future__ import annotations

import contextlib
import math
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from traceback import walk_stack

import msgspec

from guard_telemetry.log import log
from guard_telemetry.reports.history.stacks import places
from guard_telemetry.runtime import guard
from guard_telemetry.state.inspection import ANSWER_TIMEOUT_S, RankLook, Thread

THREAD_NAME = "bounds-guard-inspection"
STACK_FRAMES = 12
_PACKAGE = f"{Path(__file__).parents[1]}/"
_TASKS = Path("/proc/self/task")


class Listener:
    """Gives `answer()` to whoever connects. Until then its thread does not wake at all."""

    def __init__(self, path: Path, answer: Callable[[], object]) -> None:
        self._path, self._answer = path, answer
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            path.unlink(missing_ok=True)  # left by an earlier process of this rank
            self._socket.bind(str(path))
            path.chmod(0o600)
            self._socket.listen()
        except OSError as error:
            self._socket.close()
            log.warning("powerlog diagnose --url will not see into this process", error=error)
        else:
            threading.Thread(target=self._serve, name=THREAD_NAME, daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # ends the thread's wait
            self._path.unlink()

    def _serve(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            while True:
                with self._socket.accept()[0] as channel:
                    self._reply(channel)

    def _reply(self, channel: socket.socket) -> None:
        channel.settimeout(ANSWER_TIMEOUT_S)
        try:
            channel.sendall(msgspec.json.encode(self._answer()), socket.MSG_NOSIGNAL)
        except (ConnectionError, TimeoutError):
            pass  # the client has gone
        except Exception:
            log.exception("bounds-guard could not answer powerlog diagnose")


def look_at_rank() -> RankLook:
    activity, tail_s = guard.activity, guard.settings.idle_tail_s
    threads = None if activity.open_steps else list(_threads())
    return RankLook(
        at_s=time.monotonic(),
        pid=os.getpid(),
        work=activity.read()[0] if activity.expects_steps else None,
        steps=activity.steps,
        polls=guard.stats().polls,
        tail_s=tail_s if math.isfinite(tail_s) else None,
        threads=threads,
    )


def _threads() -> Iterator[Thread]:
    in_python = {thread.native_id: thread for thread in threading.enumerate()}
    stacks = {id_: places(walk_stack(frame)) for id_, frame in sys._current_frames().items()}
    for task in _TASKS.iterdir():
        try:
            status = (task / "status").read_text(errors="replace")
            times = (task / "stat").read_bytes().rpartition(b")")[2].split()[11:13]
        except OSError:
            continue  # it has just ended
        fields = dict(line.partition(":\t")[::2] for line in status.splitlines())
        thread = in_python.get(int(task.name))
        stack = stacks.get(thread.ident or 0, []) if thread else []
        runs_our_code = any(_PACKAGE in place for place in stack)
        yield Thread(
            id=int(task.name),
            name=_printable(thread.name) if thread else fields["Name"],
            sleeps=int(fields.get("voluntary_ctxt_switches", 0)),
            cpu_s=sum(map(int, times)) / os.sysconf("SC_CLK_TCK"),
            stack=tuple(map(_printable, reversed(stack[:STACK_FRAMES]))),
            is_ours=runs_our_code and thread is not threading.main_thread(),
        )


def _printable(text: str) -> str:
    return text.encode(errors="replace").decode()  # a path may hold bytes that are no text
