"""Watches a guarded engine on this machine from outside, while the cards are being sampled."""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.client import Client, ServerError
from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.guard_metrics import parse_guard_states
from guard_telemetry.state.inspection import (
    HTTP_SOCKETS,
    Arrival,
    RankLook,
    ask,
    find_socket,
    rank_socket_name,
)

LOOK_EVERY_S = 0.5
TIMEOUT_S = 10.0


@dataclass
class ThreadWatch:
    """What one thread did while its engine was idle."""

    name: str
    is_main: bool
    watched_s: float = 0.0
    wakeups: int = 0
    looks: int = 0
    looks_with_wakeups: int = 0
    cpu_s: float = 0.0
    stacks: Counter[tuple[str, ...]] = field(default_factory=Counter)


@dataclass
class RankWatch:
    """Sums up the looks at one rank. It was idle between two that show the same work."""

    state: GuardState
    last: RankLook
    steps: int = 0
    has_worked: bool = False
    idle_s: float = 0.0
    idle_polls: int = 0
    is_silent: bool = False  # at the latest look
    threads: dict[int, ThreadWatch] = field(default_factory=dict)

    def add(self, look: RankLook) -> None:
        before, self.last = self.last, look
        self.steps += look.steps - before.steps
        if look.work != before.work or look.threads is None or before.threads is None:
            self.has_worked = True
            return
        self.idle_s += look.at_s - before.at_s
        self.idle_polls += look.polls - before.polls
        earlier = {thread.id: thread for thread in before.threads}
        for thread in look.threads:
            if thread.id in earlier and not thread.is_ours:
                new = ThreadWatch(thread.name, is_main=thread.id == look.pid)
                watch = self.threads.setdefault(thread.id, new)
                watch.watched_s += look.at_s - before.at_s
                wakeups = thread.sleeps - earlier[thread.id].sleeps
                watch.wakeups += wakeups
                watch.looks += 1
                watch.looks_with_wakeups += wakeups > 0
                watch.cpu_s += thread.cpu_s - earlier[thread.id].cpu_s
                watch.stacks[thread.stack] += 1


class EngineWatch:
    """A context manager. It looks from a thread of its own, so a slow rank delays no sample."""

    def __init__(self, url: str) -> None:
        self.ranks: list[RankWatch] = []
        self.unseen: list[GuardState] = []
        self.arrivals: list[Arrival] = []  # as of the watch's end
        self.watched_s = 0.0
        self._sockets: list[Path] = []
        for state in _guarded_ranks(Client(url, TIMEOUT_S)):
            path = find_socket(rank_socket_name(state.engine_id, state.rank, state.gpu_uuid))
            if path and (look := ask(path, RankLook)):
                self._sockets.append(path)
                self.ranks.append(RankWatch(state, look))
            else:
                self.unseen.append(state)
        self._began_s = time.monotonic()
        self._ending = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> EngineWatch:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ending.set()
        self._thread.join()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._ending.wait(LOOK_EVERY_S)
            for rank, path in zip(self.ranks, self._sockets, strict=True):
                look = ask(path, RankLook)
                rank.is_silent = look is None or look.pid != rank.last.pid
                if look and not rank.is_silent:
                    rank.add(look)
        for folder in {path.parent for path in self._sockets}:
            for path in folder.glob(HTTP_SOCKETS.format("*")):
                self.arrivals += ask(path, list[Arrival]) or ()
        self.watched_s = time.monotonic() - self._began_s


def _guarded_ranks(client: Client) -> list[GuardState]:
    try:
        if states := parse_guard_states(client.get("/metrics")):
            return states
    except ServerError as error:
        if error.status != 404:  # an unguarded SGLang has no such route by default
            raise
    raise InputError(
        f"{client.url} shows no guarded rank; "
        "run guard-telemetry doctor --url on it, or leave out --url"
    )
