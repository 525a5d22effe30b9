"""An engine's private folder: its ranks' rings, and what is known of their ends.

Who is alive is told by file locks, which the kernel drops however a process ends, and which mean
the same in every container. Each process of the engine shares a lock on the folder, and each rank
holds one on its own description. A rank's files are named RANK-PID, with these endings:

    .json     its description, written last      .failure  the exception that it raised
    .ring     its steps                          .fault    the dump of a fatal signal
    .stop     not empty once it was told to end  .stack    its threads, while a step hangs
"""

from __future__ import annotations

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from guard_telemetry.reports.history.ring import Slot, read_ring
from guard_telemetry.reports.incident import Xid
from guard_telemetry.reports.locks import try_lock

MAX_DUMP_BYTES = 64 * 1024
_IN_MEMORY = "/dev/shm"


class Description(msgspec.Struct):
    rank: int
    engine_id: str
    hung_after_s: float
    log_path: str | None = None
    facts: dict[str, Any] = {}  # fields of its incidents, such as `model`
    added_to_ids: str = ""  # a pattern for what the engine adds to a client's request id
    is_killed_to_stop: bool = False  # so being killed between steps is no crash
    pid: int = 0
    pid_namespace: str = ""
    clock_offset_s: float = 0.0  # from the monotonic clock to Unix time


class Failure(msgspec.Struct):
    """Something that may have ended the engine."""

    unix_s: float
    reason: str
    exception: str | None = None
    signal: str | None = None
    stack: str | None = None
    sequence: int | None = None  # of the step that raised it
    xids: list[Xid] = []


@dataclass
class RankRecord:
    """All that a rank's files say."""

    description: Description
    slots: list[Slot] = field(default_factory=list)
    is_alive: bool = True
    was_stopped: bool = False
    failure: Failure | None = None
    fault: str = ""
    fault_unix_s: float = 0.0
    stack: str = ""


def root_folder(parent: str | None) -> Path:
    """Where this user's engines have their folders. Raises if someone else could reach into it."""
    parent = parent or (_IN_MEMORY if os.path.isdir(_IN_MEMORY) else tempfile.gettempdir())
    root = Path(parent).absolute() / f"guard-history-{os.geteuid()}"
    with contextlib.suppress(FileNotFoundError):
        status = root.lstat()
        is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
        if not is_ours or status.st_mode & 0o077:
            raise PermissionError(f"{root} is not a folder that is private to this user")
    return root


def create(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_TRUNC, 0o600)


def write_whole(path: Path, content: bytes) -> int:
    """Nobody sees the file half-written, or before it is locked. Gives its open descriptor."""
    descriptor = create(draft := path.with_suffix(".draft"))
    try:
        try_lock(descriptor)
        os.write(descriptor, content)
        draft.replace(path)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


@contextlib.contextmanager
def locked(path: Path, patience_s: float = 0.0, shared: bool = False) -> Iterator[bool]:
    """Whether the lock on this file or folder was had."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield try_lock(descriptor, patience_s, shared)
    finally:
        os.close(descriptor)


def is_stopping(folder: Path) -> bool:
    return any(path.stat().st_size for path in folder.glob("*.stop"))


def read_ranks(folder: Path) -> list[RankRecord]:
    records = []
    for path in folder.glob("*.json"):
        # The folder may be on its way out, or another release's.
        with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
            records.append(_read_rank(path))
    return sorted(records, key=lambda each: (each.description.engine_id, each.description.rank))


def _read_rank(path: Path) -> RankRecord:
    with locked(path, shared=True) as is_free:  # first, since a dead rank writes no more
        is_alive = not is_free
    failure, fault = path.with_suffix(".failure"), path.with_suffix(".fault")
    return RankRecord(
        msgspec.json.decode(path.read_bytes(), type=Description),
        read_ring(str(path.with_suffix(".ring"))),
        is_alive,
        was_stopped=path.with_suffix(".stop").stat().st_size > 0,
        failure=msgspec.json.decode(failure.read_bytes(), type=Failure)
        if failure.exists()
        else None,
        fault=_read_dump(fault),
        fault_unix_s=fault.stat().st_mtime,
        stack=_read_dump(path.with_suffix(".stack")),
    )


def _read_dump(path: Path) -> str:
    with path.open(errors="replace") as file:
        return file.read(MAX_DUMP_BYTES)
