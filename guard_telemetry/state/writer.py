"""Writes one key's records, and says once when the store fails or the key has a second writer."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from guard_telemetry.config import ENGINE_ID, check_id
from guard_telemetry.errors import StoreError
from guard_telemetry.log import log
from guard_telemetry.state.death import is_dead
from guard_telemetry.state.record import LAST, Key, encode
from guard_telemetry.state.store import open_store

STEADY_AFTER_S = 60.0


class StateWriter:
    """`publish` waits for the store. An engine uses `EnginePublisher`, which never does."""

    def __init__(self, uri: str, engine_id: str, *, rank: int | None = None) -> None:
        self.engine_id = check_id(engine_id)
        self._key = Key(engine_id, rank)
        self._store = open_store(uri)
        self._log = log.bind(store=self._store.name, engine_id=engine_id, rank=rank)
        self._written: bytes | None = None
        self._failing = False
        self._outage_is_logged = False
        self._failed_at_s = -STEADY_AFTER_S
        self._outages = 0
        self._is_id_shared = False

    def publish(self, record: Mapping[str, Any]) -> bool:
        """Replace the record, adding `ts` if it has none. False if the store did not take it.

        A dead engine's record moves to where routers do not look, and outlasts this writer.
        """
        payload = encode({"ts": time.time(), **record, "engine_id": self.engine_id})
        is_last = self._key.rank is None and is_dead(record)
        try:
            if is_last:
                self.remove()
                self._store.swap(Key(self.engine_id, LAST), payload)
                return True
            previous = self._store.swap(self._key, payload)
        except StoreError as error:
            self._failed(error)
            return False
        if self._failing:
            self._recovered()
        elif previous and self._written and previous != self._written and not self._is_id_shared:
            self._is_id_shared = True
            self._log.error(f"engine state has two live writers: give each its own {ENGINE_ID}")
        self._written = payload
        return True

    def remove(self) -> None:
        """Take the record out of the store, unless it has become another writer's."""
        written, self._written = self._written, None
        try:
            if written:
                self._store.remove(self._key, written)
        except StoreError as error:
            self._failed(error)

    def close(self, keep_record: bool = False) -> None:
        if not keep_record:
            self.remove()
        self._store.close()

    def __enter__(self) -> StateWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _failed(self, error: StoreError) -> None:
        now_s = time.monotonic()
        if not self._failing:
            self._outages = 1 if now_s - self._failed_at_s >= STEADY_AFTER_S else self._outages + 1
            self._failing, self._failed_at_s = True, now_s
        # Of outages in quick succession, the third and later are logged only if they last.
        is_news = self._outages <= 2 or now_s - self._failed_at_s >= STEADY_AFTER_S
        if is_news and not self._outage_is_logged:
            self._outage_is_logged = True
            self._log.warning("engine state cannot be written, and will be retried", error=error)

    def _recovered(self) -> None:
        if self._outage_is_logged:
            self._log.info("engine state is written again")
        self._failing = self._outage_is_logged = False
