"""Lets a rank end the naps of the other ranks on its host."""

from __future__ import annotations

import contextlib
import os
import socket


class Doorbell:
    """Readable from its first ring until it is cleared."""

    def __init__(self) -> None:
        self.address = f"guard-telemetry/doorbell/{os.urandom(8).hex()}"
        self.others: set[str] = set()
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind("\0" + self.address)  # abstract: nothing to clean up after a crash

    def fileno(self) -> int:
        return self._socket.fileno()

    def ring(self) -> None:
        for address in self.others:
            with contextlib.suppress(OSError):  # it has been rung enough, or the vote finds it dead
                self._socket.sendto(b"!", "\0" + address)

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                self._socket.recv(1)
