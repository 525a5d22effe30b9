"""Records as Redis strings: `engine_state:<engine_id>`, and `engine_guard:<engine_id>.<rank>`."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import SplitResult, parse_qs, unquote

from guard_telemetry.errors import InputError, import_extra
from guard_telemetry.state.store import Entry, Key, StoreError, rank_key

TTL_MS = 5000
TIMEOUT_S = 1.0
_ENGINE, _RANK = "engine_state:", "engine_guard:"
_BATCH = 5000  # keys per command, so that Redis is never held for long


class RedisStore:
    is_shared = True

    def __init__(self, uri: SplitResult) -> None:
        redis = import_extra("redis", "redis")
        self.name = f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path}"
        options = parse_qs(uri.query)
        secrets = [unquote(uri.password or ""), *options.get("password", ())]
        self._secrets = list(filter(None, secrets))
        self._errors = (redis.RedisError, OSError, UnicodeError)
        try:
            # A pool made from a URL does not retry, which suits us: the next record is the retry.
            self._client: Any = redis.Redis.from_url(
                uri.geturl(), protocol=2, socket_timeout=TIMEOUT_S, socket_connect_timeout=TIMEOUT_S
            )
            pool = self._client.connection_pool
            pool.connection_kwargs["decode_responses"] = False
            pool.connection_class(**pool.connection_kwargs)  # checks the options; does not connect
        except (TypeError, ValueError, AttributeError, redis.RedisError) as error:
            raise InputError(
                f"{self.name} has an option that redis-py does not take: {self._scrub(error)}"
            ) from None

    def swap(self, key: Key, payload: bytes) -> bytes | None:
        name = _name(key)
        with self._as_store_error():
            batch = self._client.pipeline(transaction=False)
            previous, written = batch.get(name).set(name, payload, px=TTL_MS).execute(False)
            if isinstance(written, Exception):
                raise written
        return previous if isinstance(previous, bytes) else None  # a writer may not be let read

    def remove(self, key: Key, payload: bytes) -> None:
        with self._as_store_error():
            if self._client.get(_name(key)) == payload:
                self._client.delete(_name(key))

    def read(self, skip: Container[Key] = ()) -> list[Entry]:
        entries = []
        with self._as_store_error():
            found = {name: _key(name) for name in self._client.scan_iter("engine_*", _BATCH)}
            keys = {name: key for name, key in found.items() if key and key not in skip}
            names = list(keys)
            for start in range(0, len(names), _BATCH):
                batch = names[start : start + _BATCH]
                payloads, ttls_ms = self._values_and_ttls_ms(batch)
                entries += [
                    Entry(keys[name], payload, _age_s(ttl_ms))
                    for name, payload, ttl_ms in zip(batch, payloads, ttls_ms, strict=True)
                    if payload is not None
                ]
        return entries

    def close(self) -> None:
        self._client.connection_pool.disconnect()

    def _values_and_ttls_ms(self, names: list[bytes]) -> tuple[list[bytes | None], list[int]]:
        """One round trip, packed here: a pipeline object would triple the cost of a reading."""
        with self._client.client() as session:
            connection = session.connection
            words = [b"$%d\r\n%b\r\n" % (len(name), name) for name in names]
            mget = b"*%d\r\n$4\r\nMGET\r\n%b" % (len(words) + 1, b"".join(words))
            try:
                connection.send_packed_command([b"*2\r\n$4\r\nPTTL\r\n".join([mget, *words])])
                return connection.read_response(), [connection.read_response() for _ in names]
            except BaseException:
                connection.disconnect()  # replies that were not read must not answer a later call
                raise

    @contextmanager
    def _as_store_error(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise StoreError(self._scrub(error)) from None

    def _scrub(self, error: Exception) -> str:
        text = str(error)  # a server may quote the command that it refused
        for secret in self._secrets:
            text = text.replace(secret, "...")
        return text


def _age_s(ttl_ms: int) -> float | None:
    """The time left to a key tells its age on one clock, whatever the hosts' clocks say."""
    return (TTL_MS - ttl_ms) / 1000 if 0 <= ttl_ms <= TTL_MS else None


def _name(key: Key) -> str:
    return _ENGINE + key.engine_id if key.rank is None else f"{_RANK}{key.engine_id}.{key.rank}"


@functools.lru_cache(maxsize=1 << 15)  # every reading meets the same names
def _key(name: bytes) -> Key | None:
    text = name.decode(errors="surrogateescape")
    if text.startswith(_ENGINE):
        return Key(text[len(_ENGINE) :])
    return rank_key(text[len(_RANK) :]) if text.startswith(_RANK) else None
