"""Reads incident logs, from any number of ranks and hosts, without holding them in memory."""

from __future__ import annotations

import json
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import timezone
from typing import TextIO

import msgspec

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.text import open_text
from guard_telemetry.reports.incident import Incident
from guard_telemetry.reports.incident_log import FORMAT_VERSION

MAX_LINE_CHARS = 2**20
MAX_LINES = 1_000_000
_BOM = "\ufeff"


class _Versioned(msgspec.Struct):
    format: int


_decode_version = msgspec.json.Decoder(_Versioned, strict=False).decode
_decode_incident = msgspec.json.Decoder(Incident, strict=False).decode


@dataclass
class Skipped:
    """The lines that could not be read."""

    count: int = 0
    first: str | None = None  # FILE:LINE


def read_incidents(paths: Iterable[str], skipped: Skipped | None = None) -> Iterator[Incident]:
    """In the files' order. Equal lines of one log all count, and its copies add nothing."""
    skipped = skipped or Skipped()
    given: Counter[int] = Counter()  # how often, by the hash of the line
    for path in paths:
        held: Counter[int] = Counter()
        skipped_before, is_log = skipped.count, False
        with open_text(path) as file:
            for number, line in _lines(file, path):
                if line.startswith(_BOM):  # another file was joined on here
                    held.clear()
                if not (line := line.lstrip(_BOM)):
                    continue
                if (incident := _parse(line, path, number)) is None:
                    skipped.count += 1
                    skipped.first = skipped.first or f"{path}:{number}"
                    continue
                is_log, key = True, hash(line)
                held[key] += 1
                if held[key] > given[key]:
                    given[key] += 1
                    yield incident
        if skipped.count > skipped_before and not is_log:
            raise InputError(
                f"{path} holds no incident: give a file as VLLM_E2_GUARD_LOG wrote it, with one "
                "JSON object a line (jq -c '.[]' makes that of an array)"
            )


def sorted_as_json(incidents: Iterable[Incident]) -> Iterator[bytes]:
    """Oldest first. It reads all of them before it returns, and keeps them on disk."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115
    places, offset = [], 0
    for incident in incidents:
        places.append((incident.time.timestamp(), offset))
        offset += spool.write(msgspec.json.encode(incident) + b"\n")
    places.sort()

    def lines() -> Iterator[bytes]:
        with spool:
            for _, place in places:
                spool.seek(place)
                yield spool.readline()

    return lines()


def _lines(file: TextIO, path: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS), ""), start=1):
        if len(line) == MAX_LINE_CHARS or number > MAX_LINES:
            raise InputError(
                f"{path}:{number} is past the limits of an incident log ({MAX_LINES:,} lines of "
                f"{MAX_LINE_CHARS:,} characters): split it, or check that it is one"
            )
        yield number, line.strip().rstrip(",")


def _parse(line: str, path: str, number: int) -> Incident | None:
    try:
        if "\\ud" in line:  # a client's id may hold half of a surrogate pair, which msgspec refuses
            line = (
                json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace").decode()
            )
        if (version := _decode_version(line).format) <= FORMAT_VERSION:
            incident = _decode_incident(line)
            incident.time = incident.time.astimezone(timezone.utc)
            incident.id = incident.id or f"{zlib.crc32(line.encode()):08x}"
            return incident
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError):
        return None
    raise InputError(f"{path}:{number} has format {version}: upgrade guard-telemetry to read it")
