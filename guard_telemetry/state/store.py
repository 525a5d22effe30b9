"""What a store does, and the one that a URI names."""

from __future__ import annotations

from collections.abc import Container
from typing import Protocol
from urllib.parse import unquote

from guard_telemetry.config import parse_uri
from guard_telemetry.state.file_store import FileStore
from guard_telemetry.state.record import Entry, Key
from guard_telemetry.state.redis_store import RedisStore


class Store(Protocol):
    name: str  # the URI without its secrets
    is_shared: bool  # writers may be on other hosts, so their clocks cannot be trusted

    def swap(self, key: Key, payload: bytes) -> bytes | None:
        """Replace a record atomically, and return the one that was there."""

    def remove(self, key: Key, payload: bytes) -> None:
        """Remove a record, unless another writer has replaced `payload`."""

    def read(self, skip: Container[Key] = ()) -> list[Entry]:
        """Every record. An engine's `LAST` is among them only where its own record is not."""

    def close(self) -> None: ...


def open_store(uri: str) -> Store:
    """Touches neither disk nor network, so only a bad URI or a missing extra raises."""
    parts = parse_uri(uri)
    if parts.scheme == "file":
        return FileStore(unquote(uri.strip().partition("://")[2].removeprefix(parts.netloc)))
    return RedisStore(parts)
