"""Writes an engine's crash or hang, once, and removes the folders of engines that have ended."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from guard_telemetry.config import Settings
from guard_telemetry.log import log
from guard_telemetry.reports.history import explain, folder
from guard_telemetry.reports.history.folder import Failure, RankRecord
from guard_telemetry.reports.incident import Incident, Xid
from guard_telemetry.reports.incident_log import IncidentLog, new_id

RECENT_KEPT = 64
REQUESTS_IN_A_LOG_LINE = 8
TURN_PATIENCE_S = 5.0
ENGINE_PREFIX = "engine-"
_RECENT_PREFIX = "recent-"
_said: set[str] = set()


def settle_orphans(xids: Iterable[Xid] = (), settings: Settings | None = None) -> list[Incident]:
    """Write the crash of each engine of which no process is left. Never raises.

    `xids` are those that the caller has lately seen, on any GPU.
    """
    incidents, xids = [], list(xids)
    with contained("look for engines that were killed"):
        for path in _root(settings).glob(f"{ENGINE_PREFIX}*"):
            with contained(f"read {path}"), folder.locked(path) as is_orphan:
                if is_orphan and (incident := settle(path, {}, None, xids)):
                    incidents.append(incident)
    return incidents


def recent_incidents(settings: Settings | None = None) -> list[Incident]:
    """This user's latest crashes and hangs on this host, oldest first, without steps and stacks."""
    incidents = []
    with contained("list recent crashes"):
        for path in sorted(_root(settings).glob(f"{_RECENT_PREFIX}*.json")):
            with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
                incidents.append(msgspec.json.decode(path.read_bytes(), type=Incident))
    return incidents


def settle(
    path: Path, exits: explain.ExitCodes, outside: Failure | None, xids: Iterable[Xid]
) -> Incident | None:
    """The engine is at its end: write its crash, if it is one. The first caller does it."""
    with turn(path, TURN_PATIENCE_S):  # past that, whoever has the turn is stuck
        try:
            ranks = folder.read_ranks(path)
            if incident := _crash(path, ranks, exits, outside, xids) if ranks else None:
                publish(incident, ranks, path)
            return incident
        finally:
            for description in path.glob("*.json"):  # first, so that no reader finds half a rank
                description.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)


def turn(path: Path, patience_s: float) -> contextlib.AbstractContextManager[bool]:
    """One of an engine's processes at a time writes an incident."""
    (path / "turn").touch(0o600)
    return folder.locked(path / "turn", patience_s)


def publish(incident: Incident, ranks: Sequence[RankRecord], path: Path) -> None:
    """Does what is left, if a process was killed as it published the same incident."""
    if any(path.parent.glob(f"{_RECENT_PREFIX}*-{incident.id}.json")):
        return
    if log_path := ranks[0].description.log_path:
        incident_log = IncidentLog(log_path, incident.mode or "", {})
        if not incident_log.has(f'"id":"{incident.id}"'.encode()):
            incident_log.append(msgspec.json.encode(incident) + b"\n")
    _log_short_form(incident, has_log=bool(log_path))
    brief = msgspec.json.encode(msgspec.structs.replace(incident, steps=(), ranks=()))
    recent = path.with_name(f"{_RECENT_PREFIX}{time.time_ns()}-{incident.id}.json")
    os.close(folder.write_whole(recent, brief))
    for old in sorted(path.parent.glob(f"{_RECENT_PREFIX}*"))[:-RECENT_KEPT]:
        old.unlink(missing_ok=True)


@contextlib.contextmanager
def contained(attempt: str) -> Iterator[None]:
    """No failure of the history may reach an engine. Each is logged once."""
    try:
        yield
    except FileNotFoundError:
        pass  # another process has settled the folder
    except Exception as error:
        if attempt not in _said:
            _said.add(attempt)
            log.error(f"bounds-guard step history could not {attempt}", error=repr(error))


def _crash(
    path: Path,
    ranks: Sequence[RankRecord],
    exits: explain.ExitCodes,
    outside: Failure | None,
    xids: Iterable[Xid],
) -> Incident | None:
    """It is kept in the folder first, so that if we are killed, the next caller has the same."""
    kept = path / "crash"
    with contextlib.suppress(FileNotFoundError, msgspec.DecodeError):
        return msgspec.json.decode(kept.read_bytes(), type=Incident)
    if incident := explain.crash(ranks, exits, outside, xids, time.time()):
        incident.id = new_id()
        with contextlib.suppress(OSError):  # a full folder must not cost the incident
            os.close(folder.write_whole(kept, msgspec.json.encode(incident)))
    return incident


def _root(settings: Settings | None) -> Path:
    return folder.root_folder((settings or Settings.from_env()).history_dir)


def _log_short_form(incident: Incident, has_log: bool) -> None:
    ids = [request.id for request in incident.requests]
    log.error(
        f"bounds-guard {incident.kind}",
        engine_id=incident.engine_id,
        rank=incident.rank,
        step=incident.step,
        phase=incident.phase,
        reason=incident.reason,
        requests=",".join(ids[:REQUESTS_IN_A_LOG_LINE]) or None,
        more_requests=len(ids[REQUESTS_IN_A_LOG_LINE:]) or None,
        parted_at_step=incident.parted_at_step,
        parting=incident.parting,
        xids=",".join(str(each.xid) for each in incident.xids) or None,
        incident=incident.id if has_log else None,
    )
    # An engine logs its own exceptions. The dump of a fatal signal came to us instead of its log.
    if incident.signal or (incident.kind == "hang" and not has_log):
        for rank in incident.ranks:
            if rank.stack:
                first_thread = rank.stack.partition("\n\n")[0]
                log.error(f"bounds-guard stack of rank {rank.rank}: {first_thread}")
