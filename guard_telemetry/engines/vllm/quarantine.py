"""The scheduler's part: heal or end a repaired request, and keep its KV from everyone else.

vLLM caches a block when it schedules it, before any check has run. So by the time a repair is
known, another request may already be reading the bad blocks; that one is computed again.
"""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines import stop
from guard_telemetry.engines.checks import HEAL_REQUESTS, ISOLATE_KV, SCRUB_KV
from guard_telemetry.engines.coverage import REMEDY, Coverage
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import REMEMBERED_REQUESTS
from guard_telemetry.engines.repairs import (
    Action,
    Outcome,
    Repair,
    action_for,
    duties_of,
    log_outcome,
)
from guard_telemetry.engines.vllm import checks, ending, link, model, seams
from guard_telemetry.engines.vllm.blocks import Blocks, match_no_other_prompt
from guard_telemetry.engines.vllm.late_repairs import RepairReceiver
from guard_telemetry.log import log


def attach(scheduler: Any, settings: Settings) -> None:
    if settings.mode is not Mode.OFF:
        Quarantine(scheduler).start(settings)


@dataclass
class _Case:
    """What has been done about one request."""

    arrival_s: float | None  # a client may use an id again
    first_bad_token: float  # from which its KV has been taken out of the cache
    action: Action
    dropped_through: int  # the last step whose result the request will not get
    was_healed: bool


class Quarantine:
    def __init__(self, scheduler: Any) -> None:
        self.scheduler = scheduler
        self.coverage = Coverage(on_change=self._lost)
        self._cases: OrderedDict[str, _Case] = OrderedDict()
        self._scheduled_step = self._answered_step = 0
        self._met_nan: set[str] = set()  # in the step that is being read
        self._to_end: dict[str, tuple[Outcome, Repair]] = {}
        self._ended: list[tuple[Any, Repair]] = []
        self._outcomes: list[Outcome] = []
        self._scrub: set[int] = set()
        self._unsaid: dict[str, str] = {}
        self._receiver: RepairReceiver | None = None

    def start(self, settings: Settings) -> None:
        if missing := [name for seam in checks.SCHEDULER.seams for name in seam.missing(self)]:
            stop.refuse_or_warn(
                settings,
                "a repaired request cannot be ended or kept out of the prefix cache, since this "
                f"vLLM has no {', '.join(missing)}. {REMEDY}",
            )
            return
        scheduler = self.scheduler
        self.config, self.kv_cache_config = scheduler.vllm_config, scheduler.kv_cache_config
        self._blocks = Blocks(scheduler)
        # A worker counts drafts as accepted until it hears otherwise.
        drafts = getattr(self.config.speculative_config, "num_speculative_tokens", 0)
        self._drafts_in_flight = drafts * (self.config.parallel_config.pipeline_parallel_size + 1)
        self._mode, duties = settings.mode, duties_of(settings.mode)
        self.coverage.install([row for row in checks.SCHEDULER.checks if row.name in duties], self)
        if self.coverage.lost:
            stop.refuse_if_required(settings, "; ".join(self.coverage.lost.values()))
        self._hooks = Hooks()
        self._hooks.before(scheduler, "shutdown", self._close)
        self._listen()
        self._say_what_is_uncovered()

    def before_schedule(self, *_: Any, **__: Any) -> None:
        self._take_late_repairs()
        if self._blocks.dirty and SCRUB_KV in self.coverage.live:
            self._scrub = self._blocks.take_scrubbable()

    def after_schedule(self, step: Any, *_: Any, **__: Any) -> None:
        self._scheduled_step += 1
        orders = None
        if self._scrub or self._outcomes or self._unsaid:
            orders = link.Orders(sorted(self._scrub), self._outcomes, self._unsaid)
            self._scrub, self._outcomes, self._unsaid = set(), [], {}
        link.stamp(step, self._scheduled_step, orders)

    def before_output(self, step: Any, output: Any, *_: Any, **__: Any) -> None:
        """Before vLLM reads the output, so that the step's token can be dropped."""
        if repairs := link.take_repairs(output):
            self._met_nan = {repair.request_id for repair in repairs if repair.may_hold_nan}
            for repair in repairs:
                self._handle(repair)
            self._met_nan = set()
        self._take_late_repairs()
        if stamp := link.read_stamp(step):
            self._answered_step = stamp[0]
        if self._to_end:
            outcomes, self._to_end = self._to_end, {}
            ended = [request for name in sorted(outcomes) if (request := self._live(name))]
            ending.finish(self.scheduler, ended)
            for request in ended:
                outcome, repair = outcomes[request.request_id]
                self._ended.append((request, repair))
                self._note(outcome)

    def after_output(self, outputs: dict[int, Any], *_: Any, **__: Any) -> None:
        while self._ended:
            request, repair = self._ended.pop()
            ending.tell_client(request, outputs, repair)

    def _handle(self, repair: Repair) -> None:
        request, case = self._live(repair.request_id), self._cases.get(repair.request_id)
        if case and repair.step <= case.dropped_through:
            # Every rank may tell of one hit, and a step that was in flight may have met it too.
            if repair.spoils_kv and repair.first_bad_token < case.first_bad_token:
                case.first_bad_token = repair.first_bad_token
                self._isolate(request, repair)
                if request and case.action is Action.HEAL:
                    self._recompute(request)
            return
        if case and request and case.arrival_s != request.arrival_time:
            case = None
        if case and case.action is Action.NONE and case.first_bad_token <= repair.first_bad_token:
            if repair.may_hold_nan:
                self._blocks.mark_dirty(request)
            return

        was_healed = bool(case and case.was_healed)
        can_heal = request is not None and self._can_heal(request, repair)
        action = action_for(self._mode, self.coverage.live, repair, was_healed, can_heal)
        if repair.spoils_kv or action is not Action.NONE:
            first_bad = repair.first_bad_token if repair.spoils_kv else math.inf
            self._remember(
                repair.request_id, first_bad, action, was_healed or action is Action.HEAL
            )
        if repair.spoils_kv:
            if request and action is not Action.HEAL:
                match_no_other_prompt(request)
            elif request and self.scheduler.connector:
                seams.read_no_cache(request)  # the connector may have saved the bad KV
            if request and action is Action.NONE:
                request.kv_transfer_params = None  # no hand-over to a decode engine
            self._isolate(request, repair)
        outcome = Outcome(repair.request_id, action, repair.drill)
        if request and action is Action.HEAL:
            self._recompute(request)
            self._note(outcome)
        elif request and action is Action.END:
            self._to_end[repair.request_id] = outcome, repair

    def _remember(self, name: str, first_bad: float, action: Action, was_healed: bool) -> None:
        request = self._live(name)
        dropped_through = 0 if request and action is Action.NONE else self._scheduled_step
        arrival_s = request.arrival_time if request else None
        self._cases[name] = _Case(arrival_s, first_bad, action, dropped_through, was_healed)
        if len(self._cases) > REMEMBERED_REQUESTS:
            self._cases.popitem(last=False)

    def _can_heal(self, request: Any, repair: Repair) -> bool:
        if request.num_output_tokens and repair.step <= self._answered_step:
            return False  # its client has a token that came after the hit
        return request.request_id not in self._to_end and self._can_recompute(request)

    def _can_recompute(self, request: Any) -> bool:
        params = request.sampling_params
        awaits = params and params.prompt_logprobs is not None and not request.num_output_tokens
        loses_logprobs = awaits and model.gives_prompt_logprobs_once(self.config)
        return request.status.name in ("RUNNING", "PREEMPTED") and not loses_logprobs

    def _isolate(self, request: Any, repair: Repair) -> None:
        if ISOLATE_KV not in self.coverage.live:
            return
        first_bad = repair.first_bad_token
        if request and first_bad > request.num_prompt_tokens:
            first_bad = max(request.num_prompt_tokens, first_bad - self._drafts_in_flight)
        bad = self._blocks.evict(request, first_bad, repair.may_hold_nan)
        for reader, read_from in self._blocks.readers(bad, besides=request):
            name = reader.request_id
            self._blocks.evict(reader, read_from, repair.may_hold_nan)
            if name in self._met_nan or name in self._to_end:
                continue  # its own hit sees to it
            # One that has read NaN is hit itself, so of NaN no reader need be suspected.
            in_time = repair.step > self._answered_step or repair.may_hold_nan
            if (in_time or not reader.num_output_tokens) and self._can_recompute(reader):
                self._recompute(reader)
                was_healed = name in self._cases and self._cases[name].was_healed
                self._remember(name, read_from, Action.HEAL, was_healed)
            elif not repair.may_hold_nan:  # it may have answered from them already
                self._handle(repair._replace(request_id=name, first_bad_token=read_from))

    def _recompute(self, request: Any) -> None:
        scheduler = self.scheduler
        if request not in scheduler.running:
            request.drop_stale_output = True
            return
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        getattr(scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)

    def _take_late_repairs(self) -> None:
        for repair in self._receiver.take() if self._receiver else ():
            self._handle(repair)

    def _note(self, outcome: Outcome) -> None:
        log_outcome(outcome, model.client_id(outcome.request_id))
        self._outcomes.append(outcome)

    def _lost(self, names: list[str]) -> None:
        self._unsaid |= {name: why for name, why in self.coverage.lost.items() if name in names}

    def _live(self, request_id: str) -> Any:
        request = self.scheduler.requests.get(request_id)
        return None if request is None or request.is_finished() else request

    def _listen(self) -> None:
        try:
            self._receiver = RepairReceiver(key) if (key := model.engine_key(self.config)) else None
        except OSError as error:
            log.error(
                "bounds-guard will hear of repairs from the output rank only", error=repr(error)
            )

    def _say_what_is_uncovered(self) -> None:
        if self.scheduler.connector is not None:
            log.warning(
                "bounds-guard keeps repaired KV blocks out of this engine's prefix cache, but not "
                "out of its KV connector, which may have sent them on already."
            )
        if HEAL_REQUESTS in self.coverage.live and model.gives_prompt_logprobs_once(self.config):
            log.info(
                "bounds-guard cannot heal a prompt whose logprobs are asked for on this runner, "
                "so a hit before its first token ends the request."
            )
        if self.config.parallel_config.pipeline_parallel_size > 1:
            log.warning(
                "bounds-guard hears of a repair in an earlier pipeline stage up to 1.5 intervals "
                "late, and only from this host: until then its request and KV blocks are served. "
                "A request that has sent a token since the hit cannot be healed, and is ended."
            )

    def _close(self, *_: Any, **__: Any) -> None:
        self._hooks.remove()
        self.coverage.remove()
        if self._receiver:
            self._receiver.close()
            self._receiver = None
