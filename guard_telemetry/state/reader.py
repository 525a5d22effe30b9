"""Reads every live engine's record, joined with the guard records of its ranks."""

from __future__ import annotations

import time
from collections.abc import Container
from dataclasses import dataclass, field

from guard_telemetry.errors import InputError, StoreError
from guard_telemetry.log import log
from guard_telemetry.state.death import LIVE_AGE_S
from guard_telemetry.state.record import LAST, Entry, Key, Record, decode
from guard_telemetry.state.store import open_store


@dataclass
class Fleet:
    """One reading of a store. With `error` set it is an outage, not an empty fleet."""

    records: dict[Key, Record] = field(default_factory=dict)
    ages_s: dict[Key, float] = field(default_factory=dict)
    bad_records: dict[Key, str] = field(default_factory=dict)  # why each was left out
    error: str | None = None

    @property
    def engines(self) -> dict[str, Record]:
        """Each engine's record. Where its ranks publish, `ranks` lists their records in order."""
        engines = {key.engine_id: r for key, r in self.records.items() if key.rank is None}
        ranks: dict[str, list[Record]] = {}
        for key in sorted(key for key in self.records if key.rank is not None):
            ranks.setdefault(key.engine_id, []).append(self.records[key])
        for engine_id in ranks.keys() & engines.keys():
            engines[engine_id]["ranks"] = ranks[engine_id]
        return engines


class StateReader:
    """`with_dead` adds an engine's last record where it has no other. That is not for routers."""

    def __init__(self, uri: str, max_age_s: float = LIVE_AGE_S, with_dead: bool = False) -> None:
        if not max_age_s >= 0:
            raise InputError(f"max_age_s={max_age_s!r} is not valid: use 0 or more seconds")
        self.max_age_s, self._with_dead = max_age_s, with_dead
        self._store = open_store(uri)
        self.name = self._store.name
        self.is_shared = self._store.is_shared
        self._was_down = False
        self._known_bad: Container[Key] = ()

    def read_all(self) -> dict[str, Record]:
        """Each live engine's record by its id. Empty in an outage, which `read` tells apart."""
        return self.read().engines

    def read(self, skip: Container[Key] = ()) -> Fleet:
        """The live records but for those in `skip`, or why there are none. Does not raise."""
        fleet = Fleet()
        try:
            entries = self._store.read(skip)
        except StoreError as error:
            if not self._was_down:
                log.warning("engine state cannot be read", store=self.name, error=error)
            self._was_down = True
            return Fleet(error=str(error))
        if self._was_down:
            log.info("engine state is read again", store=self.name)
            self._was_down = False
        now_s = time.time()
        for entry in entries:
            if entry.key.rank == LAST:
                if not self._with_dead:
                    continue
                entry = entry._replace(key=Key(entry.key.engine_id))
            try:
                self._take(entry, now_s, fleet)
            except ValueError as error:
                fleet.bad_records[entry.key] = str(error)
                if entry.key not in self._known_bad:
                    log.warning("engine state record left out", **entry.key._asdict(), why=error)
        self._known_bad = set(fleet.bad_records)
        return fleet

    def close(self) -> None:
        self._store.close()

    def _take(self, entry: Entry, now_s: float, fleet: Fleet) -> None:
        key, payload, age_s = entry
        if not key.engine_id.isprintable():
            raise ValueError("its id is not printable")
        record = decode(payload)
        if age_s is None:
            age_s = abs(now_s - record["ts"])
        elif not self.is_shared and record["ts"] <= now_s:
            age_s = now_s - record["ts"]
        if age_s <= self.max_age_s:
            fleet.records[key], fleet.ages_s[key] = record, age_s
