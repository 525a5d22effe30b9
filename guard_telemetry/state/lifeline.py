"""How an engine's process learns that the server which started it has gone.

The server locks a file in its private directory. The kernel lifts the lock when the server ends in
any way, even as a zombie, and a forked child does not inherit it. A clean exit removes the file.
The file is empty until the server begins to end its engine.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

ABANDONED_AFTER_S = 60.0  # an engine that outlives its server writes there more often
_NAME = "server.lock"


def hold(directory: str) -> None:
    """In the server, for the rest of its life."""
    descriptor = os.open(Path(directory, _NAME), os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)


def mark_stopping(directory: Path) -> None:
    """In the server. By its path, since closing any descriptor of the file would lift the lock."""
    with contextlib.suppress(OSError):
        os.truncate(directory / _NAME, 1)


def remove_abandoned(directories: Iterable[Path]) -> None:
    """Those of this user's servers that were killed. Never pass the caller's own."""
    for directory in directories:
        with contextlib.suppress(OSError):
            status = directory.lstat()
            if status.st_uid == os.geteuid() and time.time() - status.st_mtime > ABANDONED_AFTER_S:
                with contextlib.closing(Lifeline(directory)) as server:
                    if server.is_cut():
                        shutil.rmtree(directory)


class Lifeline:
    """In any other process: to the server itself, its own lock looks free."""

    def __init__(self, directory: Path) -> None:
        self._descriptor = os.open(Path(directory, _NAME), os.O_RDONLY)

    def is_cut(self) -> bool:
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return False
        return True

    def was_killed(self) -> bool:
        """Once it is cut: whether the server had no chance to clean up."""
        return os.fstat(self._descriptor).st_nlink > 0

    def is_stopping(self) -> bool:
        return os.fstat(self._descriptor).st_size > 0

    def close(self) -> None:
        os.close(self._descriptor)
