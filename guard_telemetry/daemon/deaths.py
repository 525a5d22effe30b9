"""The engines that have died lately. A death stays known after a restart under the same id."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from guard_telemetry.daemon.writers import writer_of
from guard_telemetry.log import log
from guard_telemetry.state.crashes import Crash, best_reason
from guard_telemetry.state.death import FELL_SILENT, LIVE_AGE_S, SILENT_S, is_dead, why_dead
from guard_telemetry.state.record import Record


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
        """Silence means nothing until the engines have had the time to reach the store again."""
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
        """A silent record that is then taken away was a slow, clean stop."""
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
