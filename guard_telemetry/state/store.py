"""What a store does, and how a URI names one."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import NamedTuple, Protocol
from urllib.parse import SplitResult, unquote, urlsplit

from guard_telemetry.errors import InputError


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

    def read(self, skip: Container[Key] = ()) -> list[Entry]: ...

    def close(self) -> None: ...


def open_store(uri: str) -> Store:
    """Touches neither disk nor network, so only a bad URI or a missing extra raises."""
    parts = parse_uri(uri)
    if parts.scheme == "file":
        from guard_telemetry.state.file_store import FileStore

        return FileStore(unquote(uri.strip().partition("://")[2].removeprefix(parts.netloc)))
    from guard_telemetry.state.redis_store import RedisStore

    return RedisStore(parts)


def parse_uri(uri: str, name: str = "uri") -> SplitResult:
    try:
        parts = urlsplit(uri.strip())
        if "://" in uri and unquote(uri).isprintable() and _names_a_store(parts):
            return parts
    except ValueError:
        pass
    # In a URI that does not parse, there is no telling where a password ends.
    shown = re.sub(r"(?is)^(\w+://)?.*(@|password).*", r"\1...", uri)
    raise InputError(
        f"{name}={shown!r} is not valid: use file:///dir, or redis:// or rediss:// and then "
        "[user:password@]host:port/db, with any of /?#@ in the password percent-encoded"
    )


def _names_a_store(parts: SplitResult) -> bool:
    if parts.scheme == "file":
        return parts.netloc in ("", "localhost") and parts.path.startswith("/")
    return (
        parts.scheme in ("redis", "rediss")
        and bool(parts.hostname)
        and parts.port != 0
        and re.fullmatch(r"(/\d{0,9})?", parts.path, re.ASCII) is not None
        and "@" not in parts.query
        and not parts.fragment
    )


def rank_key(name: str) -> Key | None:
    """The key spelled `<engine_id>.<rank>`, if `name` is one."""
    engine_id, _, rank = name.rpartition(".")
    is_rank = rank.isascii() and rank.isdigit() and len(rank) < 9
    return Key(engine_id, int(rank)) if engine_id and is_rank else None
