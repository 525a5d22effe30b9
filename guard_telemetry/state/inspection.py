"""What a server's processes tell `powerlog diagnose`, and where it finds them.

Each listens on a socket in the server's private folder, which only its own user and root can open.
It reads nothing: to connect is to ask, and the answer is one JSON document.
"""

from __future__ import annotations

import hashlib
import socket
import tempfile
from pathlib import Path
from typing import TypeVar

import msgspec

HTTP_SOCKETS = "http-{}.socket"  # by pid
ANSWER_TIMEOUT_S = 2.0
MAX_ANSWER_BYTES = 4 * 2**20
_Answer = TypeVar("_Answer")


class Thread(msgspec.Struct, frozen=True):
    id: int  # the kernel's
    name: str
    sleeps: int  # each ends in a wake-up
    cpu_s: float
    stack: tuple[str, ...]  # innermost last; empty if it runs no Python
    is_ours: bool


class RankLook(msgspec.Struct, frozen=True):
    """One rank at one moment."""

    at_s: float  # on the monotonic clock
    pid: int
    work: int | None  # rises whenever the model runs; None if the guard does not watch its steps
    steps: int
    polls: int
    tail_s: float | None  # None: the reader never parks
    threads: list[Thread] | None  # None during a step, which is not to be disturbed


class Arrival(msgspec.Struct, frozen=True):
    """An HTTP request that runs the model."""

    ago_s: float
    route: str  # with its method
    body_bytes: int | None


def rank_socket_name(engine_id: str, rank: int, gpu_uuid: str | None) -> str:
    """From what /metrics shows of a rank. Hashed, since a socket's path has room for 107 bytes."""
    identity = f"{engine_id}/{rank}/{gpu_uuid or ''}".encode(errors="replace")
    return f"rank-{hashlib.sha256(identity).hexdigest()[:16]}.socket"


def find_socket(name: str) -> Path | None:
    """The newest: a server that was killed leaves its folder behind."""
    parents = {Path("/dev/shm"), Path(tempfile.gettempdir())}
    found = [path for parent in parents for path in parent.glob(f"guard-telemetry-*/{name}")]
    return max(found, key=lambda path: path.stat().st_mtime, default=None)


def ask(path: Path, kind: type[_Answer]) -> _Answer | None:
    """None if the process is gone or does not answer in time."""
    try:
        with socket.socket(socket.AF_UNIX) as channel:
            channel.settimeout(ANSWER_TIMEOUT_S)
            channel.connect(str(path))
            with channel.makefile("rb") as answer:
                return msgspec.json.decode(answer.read(MAX_ANSWER_BYTES), type=kind)
    except (OSError, msgspec.DecodeError):
        return None
