"""The status of one rank's guard, and the rule that says whether a rank or an engine is guarded."""

from __future__ import annotations

import enum
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from guard_telemetry.reports.reporter import DRILL_TOTAL
from guard_telemetry.sites import CLIENT_SITES
from guard_telemetry.state.record import SCHEMA_VERSION, Key, Record

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Guarding(enum.Enum):
    """How well a rank or an engine is guarded, from worst to best."""

    FAILING = enum.auto()  # it checks, but nobody reads the counts
    TURNED_OFF = enum.auto()
    NOT_ACTIVE = enum.auto()
    RANKS_MISSING = enum.auto()  # of an engine: some of its ranks check, and others do not
    PARTLY = enum.auto()  # a protection is lost
    NOT_YET = enum.auto()
    FULLY = enum.auto()


@dataclass
class GuardState:
    """What one rank says of its guard. None stands for what it does not know."""

    engine_id: str
    rank: int
    active: bool | None  # None while it warms up, and after it has closed
    mode: str | None = None
    gpu_uuid: str | None = None
    sites: Sequence[str] = ()
    violations: Mapping[str, Count] = field(default_factory=dict)
    polls: Count | None = None
    idle_skips: Count | None = None
    steps_seen: Count | None = None
    parked: bool | None = None
    failing: bool | None = None
    # {name: why} of each protection that should work and does not. Each is a fault.
    lost: Mapping[str, str] = field(default_factory=dict)
    # {site: why} of each site that does not apply, or is skipped. These are not faults.
    off: Mapping[str, str] = field(default_factory=dict)
    # Requests computed again, and ended with an error, because of a hit. Drills count apart.
    healed: Count | None = None
    ended: Count | None = None
    drills_healed: Count | None = None
    drills_ended: Count | None = None
    stop_message: str | None = None  # the violation for which the guard stops the server

    @property
    def guarding(self) -> Guarding:
        rules = (
            (self.active is None, Guarding.NOT_YET),
            (self.mode == "off", Guarding.TURNED_OFF),
            (not self.active, Guarding.NOT_ACTIVE),
            (self.failing, Guarding.FAILING),
            (self.lost, Guarding.PARTLY),
        )
        return next((verdict for holds, verdict in rules if holds), Guarding.FULLY)

    @property
    def guarded(self) -> bool | None:
        """Whether all that should protect this rank does; None if it is early to say."""
        guarding = self.guarding
        return None if guarding is Guarding.NOT_YET else guarding is Guarding.FULLY

    @property
    def faults(self) -> dict[str, int]:
        """The hits that are the engine's fault, by site: no drill, and no client's own error."""
        others = (DRILL_TOTAL, *CLIENT_SITES)
        return {site: n for site, n in self.violations.items() if n and site not in others}

    def to_record(self) -> Record:
        return {
            "schema_version": SCHEMA_VERSION,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            **vars(self),
            "sites": list(self.sites),
            "violations": {**dict.fromkeys(self.sites, 0), **self.violations},
            "lost": dict(self.lost),
            "off": dict(self.off),
            "guarded": self.guarded,
        }

    @classmethod
    def from_record(cls, key: Key, record: Record) -> GuardState:
        """A field of the wrong type is read as unknown."""
        given = {"engine_id": key.engine_id, "rank": key.rank or 0}
        try:
            state = msgspec.convert({"active": None} | record | given, cls)
        except msgspec.ValidationError:
            valid = {name: value for name, value in record.items() if _is_valid(name, value)}
            return cls.from_record(key, valid)
        state.sites = sorted(set(state.sites))
        return state


def engine_guarding(ranks: Sequence[GuardState], num_ranks: float | None) -> Guarding:
    """An engine is as guarded as the worst of its live `ranks`, unless some do not check at all."""
    verdicts = (rank.guarding for rank in ranks)
    worst = min(verdicts, key=lambda verdict: verdict.value, default=Guarding.NOT_YET)
    checking = sum(bool(rank.active) for rank in ranks)
    if 0 < checking < max(len(ranks), num_ranks or 0) and worst is not Guarding.FAILING:
        return Guarding.RANKS_MISSING
    return worst


def _is_valid(name: str, value: object) -> bool:
    try:
        msgspec.convert({"engine_id": "", "rank": 0, "active": None, name: value}, GuardState)
    except msgspec.ValidationError:
        return False
    return True
