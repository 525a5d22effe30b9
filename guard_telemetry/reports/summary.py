"""Selects incidents and sums them up as they are read: by site, and the latest of each kind."""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone

from guard_telemetry.errors import InputError
from guard_telemetry.reports.incident import Incident

LATEST_KEPT = 10

_AGO = re.compile(r"(\d+(?:\.\d+)?) *(s|m|min|h|d|w)(?: ago)?")
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


@dataclass(frozen=True)
class SiteSummary:
    site: str
    drill: bool
    reports: int
    count: int
    requests: int
    first: datetime
    last: datetime
    hosts: list[str]
    ranks: list[int]
    gpu_uuids: list[str]
    phases: list[str]
    common_features: list[str]  # on in every engine that was hit


class Latest:
    """How many incidents were added, and the latest of them, oldest first."""

    def __init__(self) -> None:
        self.count = 0
        self.incidents: list[Incident] = []

    def add(self, incident: Incident) -> None:
        self.count += 1
        bisect.insort(self.incidents, incident, key=lambda each: each.time)
        del self.incidents[:-LATEST_KEPT]


class Summary:
    def __init__(self) -> None:
        self.violations, self.failures = Latest(), Latest()  # failures: crashes and hangs
        self._sites: dict[tuple[bool, str], _SiteTally] = {}

    def add(self, incident: Incident) -> Incident:
        if incident.kind != "violation":
            self.failures.add(incident)
            return incident
        self.violations.add(incident)
        key = (incident.drill, str(incident.site))
        if key not in self._sites:
            self._sites[key] = _SiteTally(incident)
        self._sites[key].add(incident)
        return incident

    def sites(self) -> list[SiteSummary]:
        """One entry a site, with drills apart and last."""
        return [
            self._sites[drill, site].summary(site, drill) for drill, site in sorted(self._sites)
        ]


def select(
    incidents: Iterable[Incident], since: datetime | None, request_id_part: str | None
) -> Iterator[Incident]:
    for incident in incidents:
        is_recent = since is None or incident.time >= since
        if is_recent and (not request_id_part or incident.concerns(request_id_part)):
            yield incident


def latest(incidents: Iterable[Incident], wanted_id: str = "") -> Incident | None:
    """The latest of all, or of those with this id or with a request that has it."""
    found = None
    for incident in incidents:
        is_wanted = incident.id.startswith(wanted_id) or wanted_id in (
            request.id for request in incident.requests
        )
        if is_wanted and (found is None or incident.time >= found.time):
            found = incident
    if wanted_id and found is None:
        raise InputError(f"no incident has the id {wanted_id!r}: list them without --report")
    return found


class _SiteTally:
    def __init__(self, first: Incident) -> None:
        self._reports = self._count = 0
        self._first = self._last = first.time
        self._request_hashes: set[int] = set()
        self._places: set[tuple[str | None, int | None, str | None, str | None]] = set()
        self._features = set(first.features)

    def add(self, incident: Incident) -> None:
        self._reports += 1
        self._count += incident.count or 0
        self._first, self._last = min(self._first, incident.time), max(self._last, incident.time)
        if incident.request_id:
            self._request_hashes.add(hash(incident.request_id))
        self._places.add((incident.host, incident.rank, incident.gpu_uuid, incident.phase))
        self._features.intersection_update(incident.features)

    def summary(self, site: str, drill: bool) -> SiteSummary:
        hosts, ranks, gpu_uuids, phases = (
            sorted(set(column) - {None, ""}) for column in zip(*self._places, strict=True)
        )
        return SiteSummary(
            site,
            drill,
            reports=self._reports,
            count=self._count,
            requests=len(self._request_hashes),
            first=self._first,
            last=self._last,
            hosts=hosts,
            ranks=ranks,
            gpu_uuids=gpu_uuids,
            phases=phases,
            common_features=sorted(self._features),
        )


def parse_since(text: str) -> datetime:
    """A time ago, or an ISO date or time. With no zone it is UTC, as the command prints times."""
    try:
        if ago := _AGO.fullmatch(text.strip()):
            return datetime.now(timezone.utc) - timedelta(seconds=float(ago[1]) * _UNIT_S[ago[2]])
        moment = datetime.fromisoformat(re.sub(r" ?(Z|UTC)$", "+00:00", text.strip()))
    except (ValueError, OverflowError):
        raise InputError(
            f"--since {text!r} is no time: use 30m, 12h, 7d, 2026-03-01 or 2026-03-01T14:00+01:00"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
