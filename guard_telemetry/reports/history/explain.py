"""From what an engine's folder holds to an incident. Pure: no clock, file or process."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timezone

import msgspec

from guard_telemetry.reports.history import stacks
from guard_telemetry.reports.history.folder import Description, Failure, RankRecord
from guard_telemetry.reports.history.parting import find_parting
from guard_telemetry.reports.history.ring import GRAPHS, MAX_REQUESTS, PHASES, UNKNOWN, Slot
from guard_telemetry.reports.incident import Incident, RankState, Request, Step, Xid
from guard_telemetry.reports.incident_log import FORMAT_VERSION, MAX_TEXT_CHARS

REQUESTS_OF_OTHER_STEPS = 4
MAX_STACKS = 32  # keeps the line within what `incidents` reads
# Steps are queued ahead of their output, so a few may still end after a fatal exception.
STEPS_TO_RECOVER = 4
_CLEAN_EXITS = (0, -signal.SIGTERM, -signal.SIGINT)

ExitCodes = Mapping[int, int | None]  # by pid, of the processes that their parent saw end


def crash(
    ranks: Sequence[RankRecord],
    exits: ExitCodes,
    outside: Failure | None,
    xids: Iterable[Xid],
    now_unix_s: float,
) -> Incident | None:
    """The first thing that went wrong, since one death brings on others. None for a clean end.

    `outside` is a failure in another of the engine's processes.
    """
    ends = [(end, rank) for rank in ranks if (end := _end_of(rank, exits))]
    if outside and ranks:
        ends.append((outside, _most_suspect(ranks)))
    if not ends:
        return None
    cause, rank = min(ends, key=lambda pair: (pair[0].unix_s, _suspicion(pair[1])))
    unix_s = cause.unix_s if math.isfinite(cause.unix_s) else now_unix_s
    xids = [*xids, *(xid for end, _ in ends for xid in end.xids)]
    incident = _incident("crash", cause.reason, rank, ranks, exits, xids, unix_s)
    incident.exception, incident.signal = cause.exception, cause.signal
    if cause is outside:
        incident.ranks[ranks.index(rank)].stack = stacks.from_dump(cause.stack or "")
    return incident


def hang(ranks: Sequence[RankRecord], xids: Iterable[Xid], now_unix_s: float) -> Incident:
    rank = _most_suspect(ranks)
    reason = f"a step has run for over {rank.description.hung_after_s:g} s"
    for each in ranks:
        if end := _end_of(each, {}):
            reason += f"; rank {each.description.rank}: {end.reason}"
            break
    return _incident("hang", reason, rank, ranks, {}, xids, now_unix_s)


def killed(who: str, code: int, unix_s: float) -> Failure:
    """For a process that ended with this code, as `multiprocessing` gives it."""
    if code >= 0:
        return Failure(unix_s, f"{who}exited with status {code}")
    name = {each.value: each.name for each in signal.Signals}.get(-code, f"signal {-code}")
    return Failure(unix_s, f"{who}killed by {name}", signal=name)


def is_clean_exit(code: int) -> bool:
    return code in _CLEAN_EXITS


def has_recovered(failed_sequence: int | None, latest_sequence: int) -> bool:
    return failed_sequence is not None and latest_sequence >= failed_sequence + STEPS_TO_RECOVER


def step_of(slot: Slot, about: Description, most_requests: int, now_unix_s: float | None) -> Step:
    """`now_unix_s` is None if the rank is dead: nobody knows then how long its last step ran."""
    began_unix_s = slot.began_s + about.clock_offset_s
    if not slot.running_since_s:
        duration_s: float | None = max(0.0, slot.ended_s - slot.began_s)
    else:
        duration_s = None if now_unix_s is None else now_unix_s - began_unix_s
    is_whole = len(slot.computed) == slot.request_count
    return Step(
        slot.step,
        PHASES[slot.phase],
        slot.state,
        _time(began_unix_s),
        None if duration_s is None else round(duration_s * 1000, 1),
        slot.request_count,
        tokens=_known(slot.tokens),
        computed_tokens=sum(slot.computed) if is_whole else None,
        draft_tokens=_known(slot.draft_tokens),
        graph=GRAPHS[int(slot.graph)],
        padded_tokens=_known(int(slot.padded_tokens)),
        requests=_requests(slot, about, most_requests) if most_requests else [],
    )


def _end_of(rank: RankRecord, exits: ExitCodes) -> Failure | None:
    """Its time orders it among the others: a rank that was only found dead has none of its own."""
    if rank.failure and not has_recovered(rank.failure.sequence, _sequence(rank)):
        return rank.failure
    if name := stacks.fatal_signal(rank.fault):
        return Failure(rank.fault_unix_s, f"killed by {name}", signal=name, stack=rank.fault)
    about = rank.description
    if rank.was_stopped or (rank.is_alive and about.pid not in exits):
        return None
    if (code := exits.get(about.pid)) is not None:
        return None if is_clean_exit(code) else killed("", code, -math.inf)
    if about.is_killed_to_stop and not _in_flight(rank):
        return None
    reason = "ended with no word, as after SIGKILL or the kernel's out-of-memory killer"
    return Failure(-math.inf if about.pid in exits else math.inf, reason, signal="SIGKILL")


def _most_suspect(ranks: Sequence[RankRecord]) -> RankRecord:
    """Of an engine that has a step in flight, the rank that the others are waiting for."""
    busy = {rank.description.engine_id for rank in ranks if _in_flight(rank)}
    return min([r for r in ranks if r.description.engine_id in busy] or ranks, key=_suspicion)


def _suspicion(rank: RankRecord) -> tuple[bool, bool, int, bool]:
    slot = _in_flight(rank)
    return not (slot and slot.failed), rank.is_alive, _sequence(rank), slot is None


def _in_flight(rank: RankRecord) -> Slot | None:
    unfinished = (
        slot
        for slot in rank.slots
        if slot.running_since_s
        or (slot.failed and not has_recovered(slot.sequence, _sequence(rank)))
    )
    return next(unfinished, None)


def _sequence(rank: RankRecord) -> int:
    return rank.slots[-1].sequence if rank.slots else 0


def _incident(
    kind: str,
    reason: str,
    rank: RankRecord,
    ranks: Sequence[RankRecord],
    exits: ExitCodes,
    xids: Iterable[Xid],
    unix_s: float,
) -> Incident:
    if kind == "hang" and not _in_flight(rank):  # it never began the step: show one that did
        rank = next(filter(_in_flight, ranks), rank)
    about = rank.description
    own = _in_flight(rank) or (rank.slots[-1] if rank.slots else None)
    now_unix_s = unix_s if rank.is_alive and about.pid not in exits else None
    steps = [
        step_of(slot, about, MAX_REQUESTS if slot is own else REQUESTS_OF_OTHER_STEPS, now_unix_s)
        for slot in rank.slots
    ]
    fields = {"format": FORMAT_VERSION, "time": _time(unix_s), "kind": kind, "reason": reason}
    incident = msgspec.convert(about.facts | fields, Incident)
    incident.rank, incident.pid, incident.engine_id = about.rank, about.pid, about.engine_id
    incident.steps = tuple(steps)
    if own:
        incident.step, incident.phase = own.step, PHASES[own.phase]
        incident.request_id = incident.requests[0].id if own.request_count == 1 else None
    gpus = {each.description.facts.get("gpu_uuid") for each in ranks}
    incident.xids = tuple(sorted({xid for xid in xids if xid.gpu_uuid in gpus}))
    peers = {r.description.rank: r for r in ranks if r.description.engine_id == about.engine_id}
    incident.parted_at_step, incident.parting = find_parting(
        {index: peer.slots for index, peer in peers.items()},
        {index: stacks.innermost_function(peer.stack) for index, peer in peers.items()},
    ) or (None, None)
    incident.ranks = tuple(
        _state_of(each, exits, each is rank or number < MAX_STACKS)
        for number, each in enumerate(ranks)
    )
    return incident


def _state_of(rank: RankRecord, exits: ExitCodes, with_stack: bool) -> RankState:
    about, end, slot = rank.description, _end_of(rank, exits), _in_flight(rank)
    if end:
        state = end.reason
    else:
        state = "stopped" if rank.was_stopped else "in the step" if slot else "after the step"
    slot = slot or (rank.slots[-1] if rank.slots else None)
    stack = stacks.from_dump((end and end.stack) or rank.stack) if with_stack else None
    return RankState(about.rank, about.engine_id, about.pid, state, slot and slot.step, stack)


def _requests(slot: Slot, about: Description, most: int) -> list[Request]:
    ids = slot.request_ids
    is_aligned = len(ids) == min(
        slot.request_count, MAX_REQUESTS
    )  # unless an id holds our separator
    scheduled = slot.scheduled or (1,) * (len(ids) if slot.tokens == slot.request_count else 0)

    def entry(numbers: Sequence[int], row: int) -> int | None:
        return numbers[row] if is_aligned and row < len(numbers) else None

    return [
        Request(
            re.sub(about.added_to_ids, "", request_id)[:MAX_TEXT_CHARS],
            entry(scheduled, row),
            entry(slot.computed, row),
        )
        for row, request_id in enumerate(ids[:most])
    ]


def _known(number: int) -> int | None:
    return None if number == UNKNOWN else number


def _time(unix_s: float) -> datetime:
    return datetime.fromtimestamp(round(unix_s, 3), timezone.utc)
