"""The incident log: each report as one line of versioned JSON, appended safely by many ranks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import select
import socket
import stat
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from guard_telemetry.log import log
from guard_telemetry.reports.locks import try_lock
from guard_telemetry.version import __version__
from guard_telemetry.violations import Violation

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 * 2**20  # then it moves to FILE.1, so the two hold twice this at most
MAX_TEXT_CHARS = 256
PATIENCE_S = 0.25  # for another writer's lock, or a full pipe

Details = Callable[[Violation], Mapping[str, Any]]


def new_id() -> str:
    return os.urandom(6).hex()


class IncidentLog:
    def __init__(
        self, path: str, mode: str, context: Mapping[str, Any], details: Sequence[Details] = ()
    ) -> None:
        self._path = os.path.abspath(path)
        self._mode, self._context, self._details = mode, context, details
        self._stream: int | None = None  # kept open: closing a pipe would end its reader
        self._failing = self._was_locked_out = self._was_cut = False
        self.append(b"")  # so that a bad path shows at the start, not in the middle of an incident

    def write(self, report: Violation) -> None:
        fields = {
            name: value[:MAX_TEXT_CHARS] if isinstance(value, str) else value
            for name, value in dataclasses.asdict(report).items()
        }
        record = {
            "format": FORMAT_VERSION,
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            "kind": "violation",
            "id": new_id(),
            **fields,
            "mode": self._mode,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "gpu_uuid": None,
            "features": [],
            **self._context,
            "versions": {"guard-telemetry": __version__, **self._context.get("versions", {})},
        }
        for details in tuple(self._details):
            record.update(details(report))
        self.append(json.dumps(record).encode() + b"\n")

    def append(self, line: bytes) -> None:
        """Never raises, and never waits for long: the reader has other reports to pass on."""
        try:
            if self._stream is None and (stream := _open_stream(self._path)) is not None:
                self._stream = stream
                weakref.finalize(self, os.close, stream).atexit = False  # exit reports need it
            if self._stream is not None:
                self._send(self._stream, line)
            else:
                while not self._try_append(line):
                    pass
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.error(
                    f"bounds-guard cannot write its incident log {self._path}: "
                    f"{error.strerror or error}. "
                    "Reports still go to this log; check VLLM_E2_GUARD_LOG."
                )
            self._failing = True

    def has(self, text: bytes) -> bool:
        """Whether the file holds this. A pipe cannot be read back, and so holds nothing."""
        if self._stream is None:
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                return text in file.read(MAX_FILE_BYTES)
        return False

    def _try_append(self, line: bytes) -> bool:
        path = os.path.realpath(self._path)  # a link stays, and its target is what moves
        with open(path, "ab+") as file:
            # A local file takes each append whole, so the lock can be done without.
            patience_s = 0.0 if self._was_locked_out else PATIENCE_S
            self._was_locked_out = not try_lock(file.fileno(), patience_s)
            held = os.fstat(file.fileno())
            if not os.path.exists(path) or not os.path.samestat(held, os.stat(path)):
                return False  # another rank moved it while we waited for the lock
            if held.st_size and held.st_size + len(line) > MAX_FILE_BYTES:
                os.replace(path, path + ".1")
                return False
            if held.st_size and os.pread(file.fileno(), 1, held.st_size - 1) != b"\n":
                line = b"\n" + line  # the last line was cut off, and must not spoil this one
            file.write(line)
        return True

    def _send(self, stream: int, line: bytes) -> None:
        rest = b"\n" + line if self._was_cut else line
        deadline_s = time.monotonic() + (0.0 if self._failing else PATIENCE_S)
        room = select.poll()
        room.register(stream, select.POLLOUT)
        # Split only a write that could block: another writer's line may land between the parts.
        may_block = os.get_blocking(stream) and not stat.S_ISREG(os.fstat(stream).st_mode)
        while rest:
            if not room.poll(max(0.0, deadline_s - time.monotonic()) * 1000):
                raise TimeoutError("nobody is reading it")
            rest = rest[os.write(stream, rest[: select.PIPE_BUF] if may_block else rest) :]
            self._was_cut = bool(rest)


def _open_stream(path: str) -> int | None:
    """A descriptor for a pipe, a terminal or our own output. None for a file, which we rotate."""
    if not os.path.exists(path):
        return None
    status = os.stat(path)
    if stat.S_ISFIFO(status.st_mode):
        with contextlib.suppress(PermissionError):  # a container's own output may be root's
            return os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    for own in (1, 2):  # it may be a socket, which cannot be opened by name
        with contextlib.suppress(OSError):
            if os.path.samestat(status, os.fstat(own)):
                return os.dup(own)
    return None if stat.S_ISREG(status.st_mode) else os.open(path, os.O_WRONLY | os.O_NONBLOCK)
