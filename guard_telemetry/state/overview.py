"""A store's engines as a person wants to see them: the live ones, and those that have just died."""

from __future__ import annotations

import socket
from dataclasses import dataclass, replace
from typing import NamedTuple

from guard_telemetry.state.crashes import Crash, best_reason, recent_crashes
from guard_telemetry.state.death import KEEP_DEAD_S, dead, is_dead, why_dead
from guard_telemetry.state.guard import Guarding, GuardState, engine_guarding
from guard_telemetry.state.reader import Fleet, StateReader
from guard_telemetry.state.record import Key, Record, as_number

SILENT = "silent"  # too old for a router, and too young to be called dead


@dataclass
class Row:
    engine_id: str
    record: Record
    ranks: list[GuardState]
    is_live: bool

    @property
    def num_ranks(self) -> int:
        return int(max(as_number(self.record.get("num_ranks")) or 0, len(self.ranks)))

    @property
    def checking_ranks(self) -> int:
        return sum(bool(rank.active) for rank in self.ranks)

    @property
    def guarding(self) -> Guarding | None:
        return engine_guarding(self.ranks, self.num_ranks) if self.is_live else None

    @property
    def is_parked(self) -> bool:
        return all(rank.parked for rank in self.ranks)

    @property
    def hits(self) -> int | None:
        return sum(sum(rank.faults.values()) for rank in self.ranks) if self.ranks else None


class View(NamedTuple):
    rows: list[Row]  # in order
    deaths: dict[str, Crash]  # also of engines that have been started again, or have no store
    fleet: Fleet  # the reading that they come from


class Overview:
    def __init__(self, uri: str, max_age_s: float) -> None:
        self._reader = StateReader(uri, max(max_age_s, KEEP_DEAD_S), with_dead=True)
        self._max_age_s = max_age_s
        self.store_name = self._reader.name

    def read(self) -> View:
        fleet, crashes = self._reader.read(), recent_crashes()
        deaths = {id_: crash for id_, crash in crashes.items() if crash.age_s <= KEEP_DEAD_S}
        young = {k: r for k, r in fleet.records.items() if fleet.ages_s[k] <= self._max_age_s}
        # Joining adds `ranks` to a record, so each of the two joins needs records of its own.
        every = replace(fleet, records={k: dict(r) for k, r in fleet.records.items()}).engines
        live = {
            id_: r for id_, r in replace(fleet, records=young).engines.items() if not is_dead(r)
        }
        rows = []
        for engine_id, record in sorted((every | live).items()):
            age_s, ranks = fleet.ages_s[Key(engine_id)], _ranks_in(record)
            if engine_id not in live:
                reason = why_dead(record, age_s, ranks)
                if reason and record.get("host") == socket.gethostname():
                    reason = best_reason(reason, age_s, crashes.get(engine_id))
                if reason:
                    deaths[engine_id] = Crash(reason, age_s + _dead_before_s(record))
                record = dead(record, reason) if reason else record | {"status": SILENT}
            states = [GuardState.from_record(Key(engine_id, 0), rank) for rank in ranks]
            rows.append(Row(engine_id, record, states, engine_id in live))
        return View(rows, deaths, fleet)


def _dead_before_s(record: Record) -> float:
    """An engine that outlives its server writes its last record again and again."""
    return float(record["ts"] - (as_number(record.get("died_ts")) or record["ts"]))


def _ranks_in(record: Record) -> list[Record]:
    ranks = record.get("ranks")
    return [rank for rank in ranks if isinstance(rank, dict)] if isinstance(ranks, list) else []
