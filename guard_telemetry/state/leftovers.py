"""Clears up after a server's child processes, which it may kill or outlive."""

from __future__ import annotations

import contextlib
import time

from guard_telemetry.errors import StoreError
from guard_telemetry.log import log
from guard_telemetry.state.death import dead, is_dead, why_dead
from guard_telemetry.state.guard_publisher import has_fresh_violation
from guard_telemetry.state.record import LAST, Key, Record, decode, encode
from guard_telemetry.state.store import Store, open_store


def remove_leftovers(uri: str, launch_id: str, death: str | None = None) -> None:
    """Remove each record with this `launch_id`, but for one that tells of a fresh violation.

    `death` is why the server lost its engine, if it did. Each engine then leaves a last record.
    """
    with contextlib.closing(open_store(uri)) as store:
        try:
            ours = _records_of(store, launch_id)
            ranks = [record for key, _, record in ours if key.rank not in (None, LAST)]
            for key, payload, record in ours:
                if not has_fresh_violation(record):
                    store.remove(key, payload)
                # An engine that gave a reason itself knew more than its server.
                if key.rank in (None, LAST) and (is_dead(record) or death):
                    last = record if is_dead(record) else dead(record, death or "")
                    last = dead(last, why_dead(last, 0.0, ranks) or "") | {"ts": time.time()}
                    store.swap(Key(key.engine_id, LAST), encode(last))
        except StoreError as error:
            log.warning("engine state is left to go stale", store=store.name, error=error)


def _records_of(store: Store, launch_id: str) -> list[tuple[Key, bytes, Record]]:
    found = []
    for key, payload, _ in store.read():
        with contextlib.suppress(ValueError):  # someone else's bad record
            if (record := decode(payload)).get("launch_id") == launch_id:
                found.append((key, payload, record))
    return found
