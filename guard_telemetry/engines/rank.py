"""One rank of an engine: its checks step by step, whom they hit, and the fatal stop."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines import drill
from guard_telemetry.errors import GuardError
from guard_telemetry.log import log
from guard_telemetry.runtime import guard
from guard_telemetry.sites import ENGINE_SITES
from guard_telemetry.violations import NO_STEP, Violation

if TYPE_CHECKING:
    import torch

    from guard_telemetry.device.batch import BatchChecker, Launch

# Time for the hit request's error and the last counts to get out before the process ends.
STOP_GRACE_S = 2.0
CLIENT_MESSAGE = "bounds-guard repaired an out-of-range index in this request; send it again"
KV_IS_CLEAN = 2**31 - 1  # as a first bad token: only a sampled id was repaired


@dataclass(slots=True)
class Batch:
    """The requests of one step, by row. Host data only, and not changed afterwards."""

    request_ids: Sequence[str]
    computed_tokens: Sequence[int]  # before this step
    is_prefill: Sequence[bool]
    step: int = NO_STEP
    drill_row: int = -1
    drill_site: str | None = None


@dataclass(frozen=True)
class RankStatus:
    rank: int
    gpu_uuid: str | None
    mode: str
    active_sites: tuple[str, ...]
    inactive_sites: dict[str, str]  # site: why
    violations: dict[str, int]  # each active site from 0, and "drill"
    polls: int
    idle_skips: int
    steps_seen: int
    reader_state: str  # active, draining, parked, suspended or stopped
    reader_error: str | None
    sleeping: bool
    stop_message: str | None


@dataclass
class Rank:
    """Call `prepare` before warm-up, and `start` after it. In between, only drafts are checked."""

    index: int
    device: torch.device
    settings: Settings
    engine: str  # its distribution's name
    features: Sequence[str] = ()
    client_id: Callable[[str], str] = str  # from the engine's id of a request
    # Called with no argument on a report, a failure, sleep, wake-up and stop. Must not block.
    on_change: list[Callable[[], None]] = field(default_factory=list)
    on_close: list[Callable[[], None]] = field(default_factory=list)
    # Called on the reader's thread with the repaired requests of each step that it hears of.
    on_repairs: Callable[[dict[str, int]], None] | None = None

    def __post_init__(self) -> None:
        self.inactive_sites: dict[str, str] = {}
        self.gpu_uuid = _gpu_uuid(self.device)
        self.started = self.sleeping = False
        self.batch: Batch | None = None
        self._checker: BatchChecker | None = None
        self._batches: deque[Batch] = deque()
        self._announced: dict[int, dict[str, int]] = {}
        if self.settings.mode is Mode.OFF and self.settings.fatal_sites:
            log.warning("VLLM_E2_GUARD_FATAL_SITES has no effect: in mode off nothing is checked.")

    def prepare(self, max_requests: int, max_tokens: int) -> None:
        """Allocate and compile everything, outside the engine's memory pools and graphs."""
        from guard_telemetry.device.batch import BatchChecker

        self._checker = BatchChecker(guard.counters_on(self.device), max_requests, max_tokens)
        self._batches = deque(maxlen=self._checker.STEPS_KEPT)

    def start(self) -> None:
        """Call it while suspended. What warm-up hit is discarded: its inputs are made up."""
        assert self._checker is not None
        self._checker.counters.read_now()
        guard.incident_context.update(
            engine=self.engine,
            gpu_uuid=self.gpu_uuid,
            features=list(self.features),
            versions=_versions(self.engine, "torch", "triton"),
        )
        guard.subscribers.describe.append(self._describe)
        guard.subscribers.on_report.append(self._on_report)
        guard.subscribers.on_stop.append(self._end_process)
        guard.activity.expects_steps = self.started = True
        guard.start_reader(self.settings)
        self._log_sites()
        if unknown := self.settings.fatal_sites.difference(ENGINE_SITES):
            log.warning(
                f"VLLM_E2_GUARD_FATAL_SITES names {', '.join(sorted(unknown))}, which only a check "
                f"of your own can hit. The engine's sites are {', '.join(ENGINE_SITES)}."
            )

    def close(self) -> None:
        if self.started:
            self.set_sleeping(False)
            shares_the_process = len(guard.subscribers.describe) > 1
            guard.drain() if shares_the_process else guard.stop_reader()
            guard.subscribers.describe.remove(self._describe)
            guard.subscribers.on_report.remove(self._on_report)
            guard.subscribers.on_stop.remove(self._end_process)
        self.started = False
        while self.on_close:
            self.on_close.pop()()

    def set_sleeping(self, sleeping: bool) -> None:
        if sleeping != self.sleeping:
            self.sleeping = sleeping
            if self.started:
                guard.suspend() if sleeping else guard.resume()
            self._changed()

    def begin_batch(self, batch: Batch) -> None:
        previous_step = self.batch.step if self.batch else NO_STEP
        batch.step = max(guard.activity.steps, previous_step + 1)
        if self.settings.drill:
            for row, request_id in enumerate(batch.request_ids):
                if site := drill.drilled_site(request_id):
                    batch.drill_row, batch.drill_site = row, site
        self.batch = batch
        self._batches.append(batch)

    def check(self, launch: Launch) -> None:
        """Check part of the current batch, or a draft, which may also be captured in a graph."""
        checker, batch = self._checker, self.batch
        assert checker is not None
        if launch.draft:
            checker.check(launch, NO_STEP)
            if checker.counters.is_capturing():
                return
        else:
            assert batch is not None
            restore = batch.drill_site and drill.corrupt(launch, batch.drill_site, batch.drill_row)
            checker.check(launch, batch.step, batch.drill_row if restore else -1)
            if restore:
                restore()
                batch.drill_site = None
        checker.counters.note_stream()
        guard.activity.mark()

    def repairs(self, batch: Batch) -> dict[str, int]:
        """{request: its first token with bad KV}. Whole once the step's output is on the host."""
        assert self._checker is not None
        rows, ids = self._checker.flagged_rows, batch.request_ids
        repairs = {ids[row]: KV_IS_CLEAN for row in rows(batch.step, sampled=True)}
        for row in rows(batch.step, sampled=False):
            repairs[ids[row]] = int(batch.computed_tokens[row])
        return repairs

    def repaired(self, batch: Batch, sampled: bool) -> list[str]:
        """The requests whose sampled ids, or else whose inputs, have been repaired so far."""
        assert self._checker is not None
        return [batch.request_ids[row] for row in self._checker.flagged_rows(batch.step, sampled)]

    def deactivate(self, sites: Sequence[str], reason: str) -> None:
        self.inactive_sites = dict.fromkeys(sites, reason) | self.inactive_sites
        if self.started:
            self._log_sites()
        self._changed()

    def cannot_guard(self, reason: str) -> None:
        """Say so once, or refuse to start if the operator requires a guard."""
        self.deactivate(ENGINE_SITES, reason)
        refuse_or_warn(self.settings, reason)

    def status(self) -> RankStatus:
        stats = guard.stats()
        active = tuple(site for site in ENGINE_SITES if site not in self.inactive_sites)
        return RankStatus(
            rank=self.index,
            gpu_uuid=self.gpu_uuid,
            mode=self.settings.mode.value,
            active_sites=active if self.started else (),
            inactive_sites=dict(self.inactive_sites),
            violations=dict.fromkeys(active, 0) | stats.violations,
            polls=stats.polls,
            idle_skips=stats.idle_skips,
            steps_seen=stats.steps_seen,
            reader_state=stats.state,
            reader_error=stats.error,
            sleeping=self.sleeping,
            stop_message=guard.activity.stop_message,
        )

    def _log_sites(self) -> None:
        active = ",".join(self.status().active_sites) or "none"
        log.info("bounds-guard sites", rank=self.index, active=active)
        for site, reason in self.inactive_sites.items():
            log.warning("bounds-guard site not active", rank=self.index, site=site, reason=reason)

    def _describe(self, report: Violation) -> Violation:
        known: dict[str, Any] = {"rank": self.index} if report.rank is None else {}
        batch = next((b for b in self._batches.copy() if b.step == report.step), None)
        if batch is not None:
            known["rank"] = self.index
            # A draft's layout is the drafter's own, so its row is known only in a batch of one.
            row = 0 if report.phase == "draft" and len(batch.request_ids) == 1 else report.row
            if row is not None and row < len(batch.request_ids):
                known["request_id"] = self.client_id(batch.request_ids[row])
                known["phase"] = report.phase or ("prefill" if batch.is_prefill[row] else "decode")
        return dataclasses.replace(report, **known)

    def _on_report(self, _: Violation) -> None:
        if self.on_repairs is not None:
            found = {b.step: r for b in self._batches.copy() if (r := self.repairs(b))}
            for step, repairs in found.items():
                if repairs != self._announced.get(step):
                    self.on_repairs(repairs)
            self._announced = found
        self._changed()

    def _changed(self) -> None:
        for callback in tuple(self.on_change):
            callback()

    def _end_process(self, message: str) -> None:
        # An exception would not do: there may be no next step, and an engine ignores one from any
        # rank but the first. Every engine does notice a dead worker.
        log.critical(f"bounds-guard is stopping the server: {message}")
        timer = threading.Timer(STOP_GRACE_S, _exit)
        timer.daemon = True
        timer.start()
        self._changed()


def ends_request(settings: Settings) -> bool:
    """Whether a repaired request gets an error, instead of its wrong answer."""
    return settings.mode in (Mode.ABORT, Mode.RAISE)


def refuse_or_warn(settings: Settings, reason: str) -> None:
    if settings.require:
        raise GuardError(f"VLLM_E2_GUARD_REQUIRE=1, but the engine cannot be guarded: {reason}")
    log.warning(f"bounds-guard is NOT guarding this engine: {reason}")


def _exit() -> None:
    try:
        logging.shutdown()
    finally:
        os._exit(1)


def _gpu_uuid(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    import torch

    uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
    return None if uuid is None else f"GPU-{uuid}"


def _versions(*distributions: str) -> Mapping[str, str | None]:
    def version(name: str) -> str | None:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            return None

    return {name: version(name) for name in distributions}
