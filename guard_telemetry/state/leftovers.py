"""Removes the records of a server's child processes, which it may kill before they can."""

from __future__ import annotations

import contextlib

from guard_telemetry.log import log
from guard_telemetry.state.guard_publisher import has_fresh_violation
from guard_telemetry.state.record import decode
from guard_telemetry.state.store import StoreError, open_store


def remove_leftovers(uri: str, launch_id: str) -> None:
    """Remove each record with this `launch_id`, but for one that tells of a fresh violation."""
    with contextlib.closing(open_store(uri)) as store:
        try:
            for key, payload, _ in store.read():
                with contextlib.suppress(ValueError):  # someone else's bad record
                    record = decode(payload)
                    if record.get("launch_id") == launch_id and not has_fresh_violation(record):
                        store.remove(key, payload)
        except StoreError as error:
            log.warning("engine state is left to go stale", store=store.name, error=error)
