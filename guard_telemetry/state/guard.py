"""The status of one rank's guard, and the rule that says whether a rank or an engine is guarded."""

from __future__ import annotations

import enum
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from guard_telemetry.reports.reporter import DRILL_TOTAL
from guard_telemetry.sites import CLIENT_SITES
from guard_telemetry.state.record import SCHEMA_VERSION, Key, Record, as_counts, as_number, as_text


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
    violations: Mapping[str, int] = field(default_factory=dict)
    polls: int | None = None
    idle_skips: int | None = None
    steps_seen: int | None = None
    parked: bool | None = None
    failing: bool | None = None
    # {name: why} of each site or duty that should work and does not. Any is a fault.
    lost: Mapping[str, str] = field(default_factory=dict)
    # {site: why} of each site that does not apply, or that the operator skipped. None is a fault.
    off: Mapping[str, str] = field(default_factory=dict)
    # Requests computed again, and ended with an error, because of a hit. Drills count apart.
    healed: int | None = None
    ended: int | None = None
    drills_healed: int | None = None
    drills_ended: int | None = None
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

        def flag(name: str) -> bool | None:
            return value if isinstance(value := record.get(name), bool) else None

        def count(name: str) -> int | None:
            return None if (value := as_number(record.get(name))) is None else int(value)

        def reasons(name: str) -> dict[str, str]:
            found = record.get(name)
            return {k: as_text(v) or "" for k, v in found.items()} if type(found) is dict else {}

        sites = record.get("sites")
        return cls(
            engine_id=key.engine_id,
            rank=key.rank or 0,
            active=flag("active"),
            mode=as_text(record.get("mode")),
            gpu_uuid=as_text(record.get("gpu_uuid")),
            sites=sorted({s for s in sites if isinstance(s, str)} if type(sites) is list else ()),
            violations={site: int(n) for site, n in as_counts(record.get("violations")).items()},
            polls=count("polls"),
            idle_skips=count("idle_skips"),
            steps_seen=count("steps_seen"),
            parked=flag("parked"),
            failing=flag("failing"),
            lost=reasons("lost"),
            off=reasons("off"),
            healed=count("healed"),
            ended=count("ended"),
            drills_healed=count("drills_healed"),
            drills_ended=count("drills_ended"),
            stop_message=as_text(record.get("stop_message")),
        )


def engine_guarding(ranks: Sequence[GuardState], num_ranks: float | None) -> Guarding:
    """An engine is as guarded as the worst of its live `ranks`, unless some do not check at all."""
    verdicts = (rank.guarding for rank in ranks)
    worst = min(verdicts, key=lambda verdict: verdict.value, default=Guarding.NOT_YET)
    checking = sum(bool(rank.active) for rank in ranks)
    if 0 < checking < max(len(ranks), num_ranks or 0) and worst is not Guarding.FAILING:
        return Guarding.RANKS_MISSING
    return worst
