"""How an engine's process learns that the server which started it has gone.

The server locks a file in its private directory. The kernel lifts the lock when the server ends in
any way, even as a zombie, and a forked child does not inherit it. A clean exit removes the file.
"""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

_NAME = "server.lock"


def hold(directory: str) -> None:
    """In the server, for the rest of its life."""
    descriptor = os.open(Path(directory, _NAME), os.O_WRONLY | os.O_CREAT, 0o600)
    fcntl.lockf(descriptor, fcntl.LOCK_EX)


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
