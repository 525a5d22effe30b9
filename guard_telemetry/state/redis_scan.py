"""Finds the keys of writers that keep no index, without making each reading pay for all of Redis.

A scan costs as much as there are keys, ours or not. The first reading waits for one, and so does
every reading of a small Redis. A large one is scanned again now and then, by another thread.
"""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

BATCH = 5000  # keys per command, so that Redis is never held for long
SMALL_BATCHES = 2
LEAST_REST_S = 5.0
REST_PER_SCAN_S = 30  # seconds of rest for each second of scanning


class Scanner:
    def __init__(self, client: Any, pattern: str, errors: tuple[type[Exception], ...]) -> None:
        self._client, self._pattern, self._errors = client, pattern, errors
        self._names: set[bytes] = set()
        self._is_large = self._is_closed = False
        self._due_s = 0.0
        self._thread: threading.Thread | None = None

    def names(self) -> set[bytes]:
        """What the latest whole scan has found."""
        self._is_closed = False  # a closed reader may read again
        if not self._is_large:
            self._scan()
        elif time.monotonic() >= self._due_s and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._rescan, name="redis-scan", daemon=True)
            self._thread.start()
        return self._names

    def close(self) -> None:
        self._is_closed = True
        if self._thread:
            self._thread.join()

    def _rescan(self) -> None:
        with contextlib.suppress(*self._errors):  # the next reading tells of an outage
            self._scan()

    def _scan(self) -> None:
        began_s, names, cursor, batches = time.monotonic(), set(), 0, 0
        while cursor or not batches:
            if self._is_closed:
                return
            cursor, found = self._client.scan(cursor, self._pattern, BATCH)
            names.update(found)
            batches += 1
        now_s = time.monotonic()
        self._due_s = now_s + max(LEAST_REST_S, REST_PER_SCAN_S * (now_s - began_s))
        self._names, self._is_large = names, batches > SMALL_BATCHES
