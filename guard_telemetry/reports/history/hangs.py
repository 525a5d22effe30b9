"""Finds a step that has run for too long, and writes one incident with the stack of each rank.

Every process of the engine looks, since a hung rank may hold its interpreter's lock or be stopped.
Each sleeps until a step could first be overdue, so all wake together and add their own stacks.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

from guard_telemetry.reports.freezes import Freezes
from guard_telemetry.reports.history import explain, folder, settle
from guard_telemetry.reports.history.folder import RankRecord
from guard_telemetry.reports.history.xids import XidWatch
from guard_telemetry.reports.incident_log import new_id

STACK_PATIENCE_S = 1.0
_LOOK_AGAIN_S = 0.05


def stack_signal() -> int:
    return signal.SIGRTMAX - 3


def pid_namespace() -> str:
    return os.readlink("/proc/self/ns/pid")


def next_due_s(path: Path, ranks: Sequence[RankRecord], now_s: float, freezes: Freezes) -> float:
    """When a step is first overdue. Those that were running at the last hang are part of it."""
    mark = path / "hang"
    written_s = float(mark.read_bytes()) if mark.exists() else 0.0
    return min(
        since_s + freezes.frozen_s(since_s) + rank.description.hung_after_s
        for rank in ranks
        for since_s in (now_s, *(slot.running_since_s for slot in rank.slots if rank.is_alive))
        if since_s > written_s or since_s == now_s
    )


def write_hang(path: Path, ranks: Sequence[RankRecord], xids: XidWatch, freezes: Freezes) -> None:
    """`ranks` are as they were when it was found: the step may yet end."""
    with settle.turn(path, patience_s=0.0) as is_ours:
        if not is_ours or not _is_overdue(path, ranks, freezes):
            return
        found_unix_s = time.time()
        silent = _collect_stacks(path, ranks)
        if silent and _is_overdue(path, folder.read_ranks(path), freezes):
            # A signal needs no interpreter lock. It can interrupt a call, so it comes last.
            for about in (rank.description for rank in silent):
                if about.pid_namespace == pid_namespace():
                    os.kill(about.pid, stack_signal())
            _collect_stacks(path, silent)
        os.close(folder.write_whole(path / "hang", repr(time.monotonic()).encode()))
        hang = explain.hang(ranks, xids.recent(), found_unix_s)
        hang.id = new_id()
        settle.publish(hang, ranks, path)


def _is_overdue(path: Path, ranks: Sequence[RankRecord], freezes: Freezes) -> bool:
    return bool(ranks) and next_due_s(path, ranks, now_s := time.monotonic(), freezes) <= now_s


def _collect_stacks(path: Path, ranks: Sequence[RankRecord]) -> list[RankRecord]:
    """Gives the living ranks that have not written theirs in time."""
    deadline_s = time.monotonic() + STACK_PATIENCE_S
    while True:
        time.sleep(_LOOK_AGAIN_S)
        living = {r.description.pid: r for r in folder.read_ranks(path) if r.is_alive}
        asked = [r for r in ranks if r.description.pid in living and not r.was_stopped]
        for rank in asked:
            rank.stack = living[rank.description.pid].stack or rank.stack
        silent = [rank for rank in asked if not rank.stack]
        if not silent or time.monotonic() > deadline_s:
            return silent
