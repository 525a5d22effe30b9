"""The incident log: each report as one line of versioned JSON, appended safely by many ranks."""

from __future__ import annotations

import dataclasses
import json
import os
import socket
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from guard_telemetry.log import log
from guard_telemetry.version import __version__
from guard_telemetry.violations import Violation

FORMAT_VERSION = 1
MAX_FILE_BYTES = 16 * 2**20  # then it moves to FILE.1, so the two hold twice this at most
MAX_TEXT_CHARS = 256


class IncidentLog:
    def __init__(self, path: str, mode: str, context: Mapping[str, Any]) -> None:
        self._path = os.path.abspath(path)
        self._mode = mode
        self._context = context
        self._failing = False
        self._append(b"")  # so that a bad path shows at the start, not in the middle of an incident

    def write(self, report: Violation) -> None:
        fields = {
            name: value[:MAX_TEXT_CHARS] if isinstance(value, str) else value
            for name, value in dataclasses.asdict(report).items()
        }
        record = {
            "format": FORMAT_VERSION,
            "time": datetime.now(timezone.utc).isoformat(timespec="milliseconds"),
            **fields,
            "mode": self._mode,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "gpu_uuid": None,
            "features": [],
            **self._context,
            "versions": {"guard-telemetry": __version__, **self._context.get("versions", {})},
        }
        self._append(json.dumps(record).encode() + b"\n")

    def _append(self, line: bytes) -> None:
        try:
            while not self._try_append(line):
                pass
            self._failing = False
        except OSError as error:
            if not self._failing:
                log.error(
                    f"bounds-guard cannot write its incident log {self._path}: {error.strerror}. "
                    "Reports still go to this log; check VLLM_E2_GUARD_LOG."
                )
            self._failing = True

    def _try_append(self, line: bytes) -> bool:
        import fcntl

        with open(self._path, "ab+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            held = os.fstat(file.fileno())
            if not os.path.exists(self._path) or not os.path.samestat(held, os.stat(self._path)):
                return False  # another rank moved it while we waited for the lock
            if held.st_size and held.st_size + len(line) > MAX_FILE_BYTES:
                os.replace(self._path, self._path + ".1")
                return False
            if held.st_size and os.pread(file.fileno(), 1, held.st_size - 1) != b"\n":
                line = b"\n" + line  # a writer was cut off: keep its stump from spoiling this line
            file.write(line)
        return True
