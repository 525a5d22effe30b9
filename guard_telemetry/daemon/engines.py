"""What the daemon knows of engines: this host's records, and those of the recently dead."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace

from guard_telemetry.config import ENGINE_ID
from guard_telemetry.daemon.deaths import Deaths
from guard_telemetry.daemon.writers import Writers
from guard_telemetry.log import log
from guard_telemetry.state import StateReader
from guard_telemetry.state.death import LIVE_AGE_S, is_dead
from guard_telemetry.state.guard import Guarding, GuardState, engine_guarding
from guard_telemetry.state.reader import Fleet
from guard_telemetry.state.record import Key, Record, as_number, as_text

RECHECK_FOREIGN_S = 60.0
FEW_ENGINES = 64  # reading this many costs too little to be put off


@dataclass
class Seen:
    """A key's latest record."""

    record: Record
    written_s: float
    is_live: bool
    is_local: bool
    writers: Writers


@dataclass
class Engine:
    engine_id: str
    record: Record | None = None  # None where only its ranks have been seen
    is_live: bool = False
    is_local: bool = False
    ranks: list[GuardState] = field(default_factory=list)  # this host's, live or not
    live_ranks: list[GuardState] = field(default_factory=list)  # on any host
    has_rivals: bool = False  # two processes write its record, or that of one of its ranks

    def number(self, name: str) -> float | None:
        return as_number(self.record.get(name)) if self.record else None

    @property
    def is_guarded(self) -> bool | None:
        """Whether every rank checks its steps and reads the counts; None if it is early to say."""
        if not self.is_live or not self.record or self.record.get("status") == "starting":
            return None
        if self.record.get("engine_type") == "replay":
            return None
        return engine_guarding(self.live_ranks, self.number("num_ranks")) is Guarding.FULLY


class EngineTracker:
    """`host` is this host's name, or None to follow every host's engines."""

    def __init__(self, uri: str, host: str | None, keep_dead_s: float) -> None:
        # A dead engine leaves a record, so it is found even if it died between two readings.
        self.reader = StateReader(uri, max(keep_dead_s, LIVE_AGE_S), with_dead=True)
        self.engines: dict[str, Engine] = {}
        self.error: str | None = None
        self.bad_records = 0
        self._host = host
        self._seen: dict[Key, Seen] = {}
        self.deaths = Deaths(keep_dead_s)
        self._foreign: set[Key] = set()
        self._off_our_gpus: set[Key] = set()
        self._recheck_at_s = 0.0

    def refresh(self, now_s: float, gpu_uuids: Container[str | None], in_full: bool) -> None:
        """Unless `in_full`, read only what cannot wait: guard counts, and our GPUs' engines."""
        if now_s >= self._recheck_at_s:
            self._foreign, self._recheck_at_s = set(), now_s + RECHECK_FOREIGN_S
        in_full = in_full or len(self._off_our_gpus) <= FEW_ENGINES
        can_wait = set() if in_full else self._off_our_gpus
        fleet = self.reader.read(skip=self._foreign | can_wait)
        self.error, self.bad_records = fleet.error, len(fleet.bad_records)

        # In a container an engine has another host name, but its GPU is still ours.
        our_names = {self._host, None} | {
            _host_of(record) for record in fleet.records.values() if _is_on(record, gpu_uuids)
        }
        local = {k for k, r in fleet.records.items() if not self._host or _host_of(r) in our_names}
        our_ids = {key.engine_id for key in (*local, *can_wait)}
        self._foreign = {k for k in (*self._foreign, *fleet.records) if k.engine_id not in our_ids}

        for seen in self._seen.values():
            seen.is_live = False
        for key, record in fleet.records.items():
            if key.engine_id in our_ids:
                self._note(key, record, now_s, fleet.ages_s[key], key in local)
        oldest_s = now_s - self.reader.max_age_s
        self._seen = {key: seen for key, seen in self._seen.items() if seen.written_s >= oldest_s}
        self._note_deaths(fleet, now_s, local, can_wait)

        on_gpus = {k.engine_id for k, seen in self._seen.items() if _is_on(seen.record, gpu_uuids)}
        self._off_our_gpus = {
            key
            for key, seen in self._seen.items()
            if key.rank is None and seen.is_local and key.engine_id not in on_gpus
        }
        keys = [key for key in self._seen if in_full or key.engine_id in on_gpus]
        self.engines = self._join(keys, now_s)

    def _note(self, key: Key, record: Record, now_s: float, age_s: float, is_local: bool) -> None:
        writers = before.writers if (before := self._seen.get(key)) else Writers()
        were_rivals = writers.are_rivals(now_s)
        writers.note(record, now_s)
        if writers.are_rivals(now_s) and not were_rivals:
            log.warning(
                f"two processes write one record: give each its own {ENGINE_ID}", **key._asdict()
            )
        is_live = age_s <= LIVE_AGE_S and not is_dead(record)
        self._seen[key] = Seen(record, now_s - age_s, is_live, is_local, writers)

    def _note_deaths(self, fleet: Fleet, now_s: float, local: set[Key], unread: set[Key]) -> None:
        if fleet.error:
            self.deaths.note_outage(now_s)
        stopping: dict[str, list[Record]] = {}
        for key, seen in self._seen.items():
            if seen.record.get("stop_message"):
                stopping.setdefault(key.engine_id, []).append(seen.record)
        engines = {key for key in local if key.rank is None}
        for key in engines:
            ranks = stopping.get(key.engine_id, ())
            self.deaths.note(key.engine_id, fleet.records[key], now_s, fleet.ages_s[key], ranks)
        self.deaths.prune(now_s, None if fleet.error else {k.engine_id for k in engines | unread})

    def _join(self, keys: list[Key], now_s: float) -> dict[str, Engine]:
        engines: dict[str, Engine] = {}
        for key in sorted(keys, key=lambda key: (key.engine_id, key.rank or 0)):
            seen = self._seen[key]
            if (engine := engines.get(key.engine_id)) is None:
                engine = engines[key.engine_id] = Engine(key.engine_id)
            engine.has_rivals |= seen.writers.are_rivals(now_s)
            if key.rank is None:
                engine.record, engine.is_live = seen.record, seen.is_live
                engine.is_local = seen.is_local
                continue
            rank = seen.writers.with_totals(GuardState.from_record(key, seen.record))
            if seen.is_live:
                engine.live_ranks.append(rank)
            else:  # only its counts outlive it
                rank = replace(rank, active=None, parked=None, failing=None, sites=())
                rank.lost, rank.off = {}, {}
            if seen.is_local:
                engine.ranks.append(rank)
        return engines


def _host_of(record: Record) -> str | None:
    return as_text(record.get("host"))


def _is_on(record: Record, gpu_uuids: Container[str | None]) -> bool:
    return isinstance(uuid := record.get("gpu_uuid"), str) and uuid in gpu_uuids
