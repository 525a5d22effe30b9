"""Records as files in one directory: `<id>.json`, `<id>.<rank>.guard` and `<id>.last`."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Container

from guard_telemetry.errors import StoreError
from guard_telemetry.state.record import LAST, MAX_RECORD_BYTES, Entry, Key, decode, rank_key

EXPIRES_AFTER_S = 3600.0
_SUFFIXES = {None: ".json", LAST: ".last"}


class FileStore:
    is_shared = False

    def __init__(self, directory: str) -> None:
        self.directory = directory
        self.name = f"file://{directory}"
        self._has_tidied = False

    def swap(self, key: Key, payload: bytes) -> bytes | None:
        path = self._path(key)
        # Unguessable and made exclusively, since others may write to the directory too.
        draft = os.path.join(self.directory, f".{os.urandom(8).hex()}.tmp")
        try:
            if (previous := _read(path)) is None:
                os.makedirs(self.directory, exist_ok=True)
            with open(draft, "xb") as file:
                file.write(payload)
            os.replace(draft, path)
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise StoreError(error.strerror) from None
        if previous is None and key.rank is None:  # a successor has taken the id
            with contextlib.suppress(OSError):
                os.unlink(self._path(Key(key.engine_id, LAST)))
        if key.rank is None and not self._has_tidied:
            self._has_tidied = True
            with contextlib.suppress(OSError):
                self._delete_expired()
        return previous[0] if previous else None

    def remove(self, key: Key, payload: bytes) -> None:
        path = self._path(key)
        try:
            if (found := _read(path)) and found[0] == payload:
                os.unlink(path)
        except OSError as error:
            raise StoreError(error.strerror) from None

    def read(self, skip: Container[Key] = ()) -> list[Entry]:
        try:
            names = os.listdir(self.directory)
        except FileNotFoundError:
            return []  # the first engine makes it
        except OSError as error:
            raise StoreError(error.strerror) from None
        keys = {key: name for name in names if (key := _key(name))}
        entries = []
        for key, name in keys.items():
            if key.rank == LAST and ((own := Key(key.engine_id)) in keys or own in skip):
                continue
            if key not in skip and (found := _read(f"{self.directory}/{name}")):
                entries.append(Entry(key, *found))
        return entries

    def close(self) -> None:
        """Nothing is held open."""

    def _delete_expired(self) -> None:
        """Delete old records, since nobody may ever overwrite them. Other files stay."""
        for name in os.listdir(self.directory):
            path, key = os.path.join(self.directory, name), _key(name)
            if key and (found := _read(path)) and found[1] > EXPIRES_AFTER_S:
                with contextlib.suppress(OSError, ValueError):
                    if decode(found[0]).get("engine_id") == key.engine_id:
                        os.unlink(path)

    def _path(self, key: Key) -> str:
        suffix = _SUFFIXES.get(key.rank) or f".{key.rank}.guard"
        return os.path.join(self.directory, key.engine_id + suffix)


def _key(name: str) -> Key | None:
    stem, _, suffix = name.rpartition(".")
    if suffix in ("json", "last") and stem:
        return Key(stem, LAST if suffix == "last" else None)
    return rank_key(stem) if suffix == "guard" else None


def _read(path: str) -> tuple[bytes, float] | None:
    """A file's bytes and age, or None if it is gone. What cannot be read is an empty record."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would block for ever
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        return b"", 0.0
    try:
        status = os.fstat(descriptor)
        size = min(status.st_size, MAX_RECORD_BYTES + 1)
        payload = os.read(descriptor, size) if stat.S_ISREG(status.st_mode) else b""
        return payload, time.time() - status.st_mtime
    except OSError:
        return b"", 0.0
    finally:
        os.close(descriptor)
