"""Reads incident logs, from any number of ranks and hosts, and merges them by site."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Annotated, TextIO

import msgspec

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.text import open_text
from guard_telemetry.reports.incident_log import FORMAT_VERSION

MAX_LINE_CHARS = 2**16
MAX_LINES = 1_000_000


class Incident(msgspec.Struct):
    format: int
    time: Annotated[datetime, msgspec.Meta(tz=True)]
    site: str
    count: Annotated[int, msgspec.Meta(ge=1)]
    index: int | None = None
    value: int | None = None
    low: int | None = None
    high: int | None = None
    step: int | None = None
    phase: str | None = None
    rank: int | None = None
    request_id: str | None = None
    drill: bool = False
    mode: str | None = None
    host: str | None = None
    pid: int | None = None
    gpu_uuid: str | None = None
    engine: str | None = None
    features: tuple[str, ...] = ()
    versions: dict[str, str | None] = {}


class _Versioned(msgspec.Struct):
    format: int


@dataclass
class Merged:
    incidents: list[Incident] = field(default_factory=list)  # oldest first
    skipped: list[str] = field(default_factory=list)  # FILE:LINE of each unreadable line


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


def read_incidents(paths: Iterable[str]) -> Merged:
    """Merge the files. A line that several of them hold, as copies of one log do, counts once."""
    merged, seen = Merged(), set()
    for path in paths:
        skipped, is_log = [], False
        with open_text(path) as file:
            for number, line in _lines(file, path):
                if (incident := _parse(line, path, number)) is None:
                    skipped.append(f"{path}:{number}")
                    continue
                is_log = True
                if line not in seen:
                    seen.add(line)
                    merged.incidents.append(incident)
        if skipped and not is_log:
            raise InputError(
                f"{path} holds no incident: give a file as VLLM_E2_GUARD_LOG wrote it, with one "
                "JSON object a line (jq -c '.[]' makes that of an array)"
            )
        merged.skipped += skipped
    merged.incidents.sort(key=lambda incident: incident.time)
    return merged


def summarize(incidents: Iterable[Incident]) -> list[SiteSummary]:
    """One entry a site, with drills apart and last."""
    groups: dict[tuple[bool, str], list[Incident]] = {}
    for incident in incidents:
        groups.setdefault((incident.drill, incident.site), []).append(incident)
    return [
        SiteSummary(
            site,
            drill,
            reports=len(group),
            count=sum(each.count for each in group),
            requests=len({each.request_id for each in group if each.request_id}),
            first=min(each.time for each in group),
            last=max(each.time for each in group),
            hosts=sorted({each.host for each in group if each.host}),
            ranks=sorted({each.rank for each in group if each.rank is not None}),
            gpu_uuids=sorted({each.gpu_uuid for each in group if each.gpu_uuid}),
            phases=sorted({each.phase for each in group if each.phase}),
            common_features=sorted(
                set(group[0].features).intersection(*(e.features for e in group))
            ),
        )
        for (drill, site), group in sorted(groups.items())
    ]


def _lines(file: TextIO, path: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), start=1):
        if len(line) == MAX_LINE_CHARS or number > MAX_LINES:
            raise InputError(
                f"{path}:{number} is past the limits of an incident log ({MAX_LINES:,} lines of "
                f"{MAX_LINE_CHARS:,} characters): split it, or check that it is one"
            )
        if stripped := line.strip().lstrip("\ufeff").rstrip(","):  # joined files keep their BOMs
            yield number, stripped


def _parse(line: str, path: str, number: int) -> Incident | None:
    try:
        if (
            version := msgspec.json.decode(line, type=_Versioned, strict=False).format
        ) <= FORMAT_VERSION:
            incident = msgspec.json.decode(line, type=Incident, strict=False)
            incident.time = incident.time.astimezone(timezone.utc)
            return incident
    except (msgspec.DecodeError, OverflowError, RecursionError):
        return None
    raise InputError(f"{path}:{number} has format {version}: upgrade guard-telemetry to read it")
