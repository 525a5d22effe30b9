"""Replaces several files as one change, and never writes into a file that is already there."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

_UNCHECKED_HASH = (1).to_bytes(4, "little")  # the flags of a .pyc that ignores its source


class Change(NamedTuple):
    path: Path
    old: bytes
    new: bytes


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """One change at a time. The lock is on the folder itself, so it leaves no file."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # NFS cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def is_read_only(path: Path) -> bool:
    """By the mode bits too, since root may write anywhere."""
    return not os.access(path.parent, os.W_OK) or not all(
        each.stat().st_mode & 0o222 for each in (path, path.parent)
    )


def replace_all(changes: Sequence[Change]) -> None:
    """Make all of `changes`, in order, or none: also if this process is killed."""

    def undo() -> None:
        for path, old, _ in reversed(changes):
            if path.read_bytes() != old:
                os.replace(_spare(path, "old"), path)

    paths = [change.path for change in changes]
    with _undone_unless_finished(undo, clean_up=lambda: remove_spares(paths)):
        for path, old, new in changes:
            _write_like(path, _spare(path, "old"), old)
            _write_like(path, _spare(path, "new"), new)
        for path in paths:
            _drop_unchecked_bytecode(path)
            os.replace(_spare(path, "new"), path)


def remove_spares(paths: Iterable[Path]) -> None:
    for spare in (_spare(path, kind) for path in paths for kind in ("old", "new")):
        if os.path.lexists(spare):
            spare.unlink()


@contextlib.contextmanager
def _undone_unless_finished(
    undo: Callable[[], None], clean_up: Callable[[], None]
) -> Iterator[None]:
    """No handler runs on SIGKILL, so a process of its own waits to hear how the block ended."""
    hear, tell = os.pipe()
    if (watcher := os.fork()) == 0:
        try:
            os.close(tell)
            if not os.read(hear, 1):
                undo()
            clean_up()
        finally:
            os._exit(0)
    try:
        os.setpgid(watcher, watcher)  # out of reach of a signal to our group
        yield
        os.write(tell, b".")
    except BaseException:
        undo()
        raise
    finally:
        os.close(tell)
        os.close(hear)
        os.waitpid(watcher, 0)


def _spare(path: Path, kind: str) -> Path:
    return path.with_name(f".{path.name}.guard-telemetry-{kind}")


def _write_like(model: Path, path: Path, content: bytes) -> None:
    status = model.stat()
    with open(path, "xb") as file:
        file.write(content)
        file.flush()
        with contextlib.suppress(PermissionError):  # only root may give a file away
            os.fchown(file.fileno(), status.st_uid, status.st_gid)
        os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode))
        os.fsync(file.fileno())


def _drop_unchecked_bytecode(path: Path) -> None:
    for compiled in path.parent.glob(f"__pycache__/{glob.escape(path.stem)}.*.pyc"):
        if compiled.read_bytes()[4:8] == _UNCHECKED_HASH:
            compiled.unlink()
