"""The processes that have written one key: their counts added up, and whether two do so at once."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.record import Record, as_counts, as_number

RIVALRY_LASTS_S = 60.0
MOST_WRITERS = 64  # those before them are taken to have gone for good
_REQUEST_COUNTS = ("healed", "ended", "drills_healed", "drills_ended")

Counts = Counter[tuple[str, str]]  # (field of GuardState, site or "")


def writer_of(record: Record) -> str:
    """A pid alone will not do: in a container, every start may have the same."""
    return repr([record.get(name) for name in ("host", "pid", "launch_id", "started_ts")])


class Writers:
    """A restart must not wipe out the hit that caused it, and two writers must not repeat one."""

    def __init__(self) -> None:
        self._latest: dict[str, Record] = {}  # by writer, in the order in which they last wrote
        self._retired = Counts()
        self._rivalry_s = -math.inf

    def note(self, record: Record, now_s: float) -> None:
        writer = writer_of(record)
        if writer in self._latest and writer != next(reversed(self._latest)):
            self._rivalry_s = now_s  # a writer that was replaced is back
        before = self._latest.pop(writer, record)
        has_changed = any(before.get(f) != record.get(f) for f in ("violations", *_REQUEST_COUNTS))
        if has_changed and _counts(before) - _counts(record):
            self._retired += _counts(before)  # a count fell: a new process that looks like the old
        self._latest[writer] = record
        if len(self._latest) > MOST_WRITERS:
            self._retired += _counts(self._latest.pop(next(iter(self._latest))))

    def are_rivals(self, now_s: float) -> bool:
        return now_s - self._rivalry_s < RIVALRY_LASTS_S

    def with_totals(self, rank: GuardState) -> GuardState:
        """The latest writer's state, with the counts of all."""
        if len(self._latest) == 1 and not self._retired:
            return rank
        violations = dict(rank.violations)
        rank = replace(rank, violations=violations)
        for (field, site), count in sum(map(_counts, self._latest.values()), self._retired).items():
            if field == "violations":
                violations[site] = count
            else:
                setattr(rank, field, count)
        return rank


def _counts(record: Record) -> Counts:
    counts = {(field, ""): as_number(record.get(field)) for field in _REQUEST_COUNTS}
    counts |= {("violations", site): n for site, n in as_counts(record.get("violations")).items()}
    return +Counts({key: int(count or 0) for key, count in counts.items()})
