"""What the daemon knows of engines: this host's records, who wrote them, and recent deaths."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from guard_telemetry.config import ENGINE_ID
from guard_telemetry.log import log
from guard_telemetry.state import StateReader
from guard_telemetry.state.crashes import Crash, best_reason
from guard_telemetry.state.death import FELL_SILENT, LIVE_AGE_S, SILENT_S, is_dead, why_dead
from guard_telemetry.state.guard import Guarding, GuardState, engine_guarding
from guard_telemetry.state.reader import Fleet
from guard_telemetry.state.record import Key, Record, as_counts, as_number, as_text

RECHECK_FOREIGN_S = 60.0
FEW_ENGINES = 64  # up to this many, every reading is a full one

SHARED_FOR_S = 60.0  # how long a key counts as shared after two writers were seen
MOST_WRITERS = 64  # of one key; older ones are assumed never to write again
_REQUEST_COUNTS = ("healed", "ended", "drills_healed", "drills_ended")

Counts = Counter[tuple[str, str]]  # (field of GuardState, site or "")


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
    is_id_shared: bool = False  # two processes write its record, or that of one of its ranks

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
        was_shared = writers.is_shared(now_s)
        writers.note(record, now_s)
        if writers.is_shared(now_s) and not was_shared:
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
            engine.is_id_shared |= seen.writers.is_shared(now_s)
            if key.rank is None:
                engine.record, engine.is_live = seen.record, seen.is_live
                engine.is_local = seen.is_local
                continue
            rank = seen.writers.with_totals(GuardState.from_record(key, seen.record))
            if seen.is_live:
                engine.live_ranks.append(rank)
            else:  # of a dead rank, keep only the counts
                rank = replace(rank, active=None, parked=None, failing=None, sites=())
                rank.lost, rank.off = {}, {}
            if seen.is_local:
                engine.ranks.append(rank)
        return engines


def _host_of(record: Record) -> str | None:
    return as_text(record.get("host"))


def _is_on(record: Record, gpu_uuids: Container[str | None]) -> bool:
    return isinstance(uuid := record.get("gpu_uuid"), str) and uuid in gpu_uuids


class Death(NamedTuple):
    reason: str
    last_seen_s: float
    writer: str
    is_certain: bool  # else the engine has only fallen silent, and may yet come back


class Deaths:
    def __init__(self, keep_s: float) -> None:
        self._by_id: dict[str, Death] = {}
        self._keep_s = keep_s
        self._silent: dict[str, Death] = {}  # for too short a time to be called dead
        self._outage_s = -math.inf

    def reasons(self, now_s: float, crashes: Mapping[str, Crash]) -> dict[str, str]:
        """Why each engine died. An engine that has no store is known only by its crash."""
        found = {id_: crash.reason for id_, crash in crashes.items() if crash.age_s <= self._keep_s}
        for id_, death in self._by_id.items():
            found[id_] = best_reason(death.reason, now_s - death.last_seen_s, crashes.get(id_))
        return found

    def note_outage(self, now_s: float) -> None:
        """After an outage, engines get time to reach the store before they count as dead."""
        self._outage_s = now_s

    def note(
        self, engine_id: str, record: Record, now_s: float, age_s: float, ranks: Iterable[Record]
    ) -> None:
        silent, known = self._silent.pop(engine_id, None), self._by_id.get(engine_id)
        is_live = age_s <= LIVE_AGE_S and not is_dead(record)
        if is_live and not silent and not known:
            return
        writer = writer_of(record)
        if is_live:
            if silent and silent.writer != writer:
                self._add(engine_id, silent._replace(is_certain=True))
            elif known and known.writer == writer and not known.is_certain:
                del self._by_id[engine_id]
            elif known:
                self._by_id[engine_id] = known._replace(is_certain=True)
        elif is_dead(record) or now_s - self._outage_s > SILENT_S:
            reason = why_dead(record, age_s, ranks)
            death = Death(reason or FELL_SILENT, now_s - age_s, writer, is_dead(record))
            if reason:
                self._add(engine_id, death)
            else:
                self._silent[engine_id] = death

    def prune(self, now_s: float, in_store: Container[str] | None) -> None:
        """Forget old deaths. A silent engine that then removes its record has stopped cleanly."""
        if in_store is not None:
            self._silent = {id_: death for id_, death in self._silent.items() if id_ in in_store}
        self._by_id = {
            id_: death
            for id_, death in self._by_id.items()
            if now_s - death.last_seen_s <= self._keep_s
            and (death.is_certain or in_store is None or id_ in in_store)
        }

    def _add(self, engine_id: str, death: Death) -> None:
        known = self._by_id.get(engine_id)
        if known is None or known.writer != death.writer:
            log.error("engine died", engine_id=engine_id, reason=death.reason)
        elif not death.is_certain and death.reason == FELL_SILENT:
            death = death._replace(reason=known.reason)  # a rank's record may have expired since
        self._by_id[engine_id] = death


def writer_of(record: Record) -> str:
    """Identifies the process. In a container, every start may have the same pid."""
    return repr([record.get(name) for name in ("host", "pid", "launch_id", "started_ts")])


class Writers:
    """The processes that have written one key, with their counts added up.

    So the totals survive a restart, and two writers that take turns count no hit twice.
    """

    def __init__(self) -> None:
        self._latest: dict[str, Record] = {}  # by writer, in the order in which they last wrote
        self._retired = Counts()
        self._shared_at_s = -math.inf

    def note(self, record: Record, now_s: float) -> None:
        writer = writer_of(record)
        if writer in self._latest and writer != next(reversed(self._latest)):
            self._shared_at_s = now_s  # a writer that was replaced is back
        before = self._latest.pop(writer, record)
        has_changed = any(before.get(f) != record.get(f) for f in ("violations", *_REQUEST_COUNTS))
        if has_changed and _counts(before) - _counts(record):
            self._retired += _counts(before)  # a count fell, so the process was restarted
        self._latest[writer] = record
        if len(self._latest) > MOST_WRITERS:
            self._retired += _counts(self._latest.pop(next(iter(self._latest))))

    def is_shared(self, now_s: float) -> bool:
        return now_s - self._shared_at_s < SHARED_FOR_S

    def with_totals(self, rank: GuardState) -> GuardState:
        """The latest writer's state, with the counts of all."""
        if len(self._latest) == 1 and not self._retired:
            return rank
        violations = dict(rank.violations)
        rank = replace(rank, violations=violations)
        for (name, site), count in sum(map(_counts, self._latest.values()), self._retired).items():
            if name == "violations":
                violations[site] = count
            else:
                setattr(rank, name, count)
        return rank


def _counts(record: Record) -> Counts:
    counts = {(name, ""): as_number(record.get(name)) for name in _REQUEST_COUNTS}
    counts |= {("violations", site): n for site, n in as_counts(record.get("violations")).items()}
    return +Counts({key: int(count or 0) for key, count in counts.items()})
