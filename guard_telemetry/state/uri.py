"""How a URI names a store."""

from __future__ import annotations

import re
from urllib.parse import SplitResult, unquote, urlsplit

from guard_telemetry.errors import InputError
from guard_telemetry.state.file_store import FileStore
from guard_telemetry.state.redis_store import RedisStore
from guard_telemetry.state.store import Store


def open_store(uri: str) -> Store:
    """Touches neither disk nor network, so only a bad URI or a missing extra raises."""
    parts = parse_uri(uri)
    if parts.scheme == "file":
        return FileStore(unquote(uri.strip().partition("://")[2].removeprefix(parts.netloc)))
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
