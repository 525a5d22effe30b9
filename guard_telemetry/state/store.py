"""What a store does."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple, Protocol
from urllib.parse import SplitResult

# As a key's rank: the place of an engine's last record, where a router does not look.
LAST = -1


class StoreError(OSError):
    """The store cannot be reached, or refused. The text never holds a password."""


class Key(NamedTuple):
    engine_id: str
    rank: int | None = None  # None for the engine's own record, else one rank's guard record


class Entry(NamedTuple):
    key: Key
    payload: bytes
    age_s: float | None  # by the store's clock; None where it cannot tell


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


def without_secrets(uri: SplitResult) -> str:
    return f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path}"


def rank_key(name: str) -> Key | None:
    """The key spelled `<engine_id>.<rank>`, if `name` is one."""
    engine_id, _, rank = name.rpartition(".")
    is_rank = rank.isascii() and rank.isdigit() and len(rank) < 9
    return Key(engine_id, int(rank)) if engine_id and is_rank else None
