"""The scheduler's part: read each step's repairs, and heal or end the requests that they name.

Repairs are read with a step's result. With overlap, SGLang may also cache, offload or free the KV
of a request whose next step is still running, so that step's repairs are read just before.
"""

from __future__ import annotations

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import torch

from guard_telemetry.engines import stop
from guard_telemetry.engines.checks import END_REQUESTS, HEAL_REQUESTS, ISOLATE_KV
from guard_telemetry.engines.drill import drilled_site
from guard_telemetry.engines.hooks import Function, Hooks, do_nothing
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.repairs import (
    WHOLE_STEP,
    Action,
    Policy,
    Repair,
    duties_of,
    log_outcome,
    must_stop,
)
from guard_telemetry.engines.sglang import checks, model, seams, uncovered
from guard_telemetry.engines.sglang.healing import Healer
from guard_telemetry.engines.sglang.isolation import CACHED_TOO_SOON, LOST_SLOT, Isolation
from guard_telemetry.engines.sglang.peers import Peers
from guard_telemetry.engines.sglang.runner import RunnerGuard
from guard_telemetry.engines.sglang.stages import Stages
from guard_telemetry.engines.sglang.table import Step, Table, may_cost_a_slot

_NOT_ALL_GUARDED = "not every rank is guarded"
_NO_RELAY = "its pipeline stages cannot tell each other of a hit"
_SAMPLING_SITES = frozenset({"sampled_ids", "masks"})


class Quarantine:
    def __init__(self, scheduler: Any, rank: Rank, runner: RunnerGuard) -> None:
        self.scheduler, self._peers = scheduler, Peers(scheduler)
        self._rank, self._coverage, self._runner = rank, rank.coverage, runner
        self._duties = (*duties_of(rank.settings.mode), checks.FLUSH_KV)
        self._policy = Policy(rank.settings.mode)
        self._healer, self._isolation = Healer(scheduler), Isolation(scheduler, rank.coverage)
        # It needs device memory. If it fails, the whole prefix is taken for bad.
        self._narrowed = Hooks().contained("a prefix's KV", self._isolation.narrowed)
        self._is_pipelined = model.parallel().pp_size > 1
        self._stages: Stages
        self._steps: dict[int, Step] = {}  # by SGLang's number of the step
        self._latest_batch: Any = None

    def install(self, hooks: Hooks) -> None:
        scheduler, coverage = self.scheduler, self._coverage
        names = [*self._duties]
        if "block_table" in coverage.live:
            names.append(checks.RECOVER_SLOTS)
        if self._is_pipelined:
            names.append(checks.RELAY_HITS)
        coverage.install([row for row in checks.DUTIES if row.name in names], self)
        self._require_relay()
        if ISOLATE_KV in coverage.live:
            hooks.around(scheduler.tree_cache, checks.KEEP.method, self._keep_unless_spoiled)
            if offload := scheduler.decode_offload_manager:
                hooks.around(offload, "offload_kv_cache", self._keep_unless_spoiled)
        if not coverage.live.isdisjoint((HEAL_REQUESTS, checks.FLUSH_KV)):
            hooks.around(scheduler, checks.READ_EARLY.method, self._reads_early)
        if END_REQUESTS in coverage.live and scheduler.tp_worker.sampling_barrier:
            hooks.around(scheduler.tp_worker, "sampling_barrier", self._advance_grammars)
        if checks.RELAY_HITS in coverage.live and model.is_last_stage():
            # A prefill engine would hand over the first token before the step's hits are read.
            hooks.around(scheduler, checks.SEND_EARLY, do_nothing)
        uncovered.say(scheduler, coverage)

    def announce(self) -> None:
        """Once nothing can stop this rank from taking part in every exchange."""
        if ISOLATE_KV in self._coverage.live:
            self._peers.announce()

    def note_launch(self, _: Any, batch: Any, *__: Any, **___: Any) -> None:
        self._latest_batch = batch
        if batch.reqs and not batch.forward_mode.is_prebuilt():
            step = Step(self._runner.batches, batch.reqs[:], batch.req_pool_indices)
            if self._isolation.flush_reason:  # it was given pages from a pool that is not sound
                step.repairs = [
                    Repair(r.rid, r.kv.cache_protected_len, (WHOLE_STEP,), step=batch.forward_iter)
                    for r in batch.reqs
                ]
            self._steps[batch.forward_iter] = step

    def before_result(self, batch: Any, result: Any, *_: Any, **__: Any) -> None:
        if (step := self._steps.get(batch.forward_iter)) is None:
            return
        if self._peers.agree or self._peers.are_unmet:
            _wait_for(result, self._rank.device, self._is_pipelined)
        if self._peers.are_unmet:
            self._peers.meet()
            if not self._peers.agree:
                self._coverage.lose(self._duties, _NOT_ALL_GUARDED)
                uncovered.say_a_hit_stops(_NOT_ALL_GUARDED)
        self._require_relay()
        self._read(step, batch, result)
        del self._steps[batch.forward_iter]

    def before_release(self, req: Any) -> None:
        self.read_running_step(req)
        self._coverage.handler(checks.SCRUB)(req)

    def read_running_step(self, request: Any) -> None:
        """The check opens its step, so this wait is short and leaves the device no gap."""
        if self._peers.agree and not self._is_pipelined:
            for step in self._steps.values():
                if not step.are_inputs_read and request in step.requests:
                    self._runner.inputs_checked.synchronize()
                    self._read(step)

    def find_hit_grammars(self) -> list[Any]:
        """SGLang is about to wait for these steps, and to move each grammar past its token."""
        held = []
        for running in self.scheduler.inflight_steps:
            step = self._steps.get(running.batch.forward_iter)
            if step and running.batch.has_grammar and self._peers.agree:
                _wait_for(running.result, self._rank.device)
                self._read(step)
                names = {repair.request_id for repair in step.repairs}
                step.held = [r for r in step.requests if r.rid in names and r.grammar is not None]
                held += step.held
        return held

    def find_repairs(self, step: Step) -> list[Repair]:
        if checks.RELAY_HITS in self._coverage.live:
            return self._stages.repairs(step.batches)
        repairs = [repair for batch in step.batches for repair in self._rank.repairs(batch)]
        if not repairs:
            return repairs
        requests = {each.rid: each for each in step.requests}
        return [self._narrowed(each, requests.get(each.request_id)) or each for each in repairs]

    def mend_table(self, step: Step, repairs: Sequence[Repair]) -> bool:
        """False if a slot stays lost."""
        if not any(repair.spoils_kv for repair in repairs):
            return True
        self._runner.inputs_checked.synchronize()  # a later step may have repairs of its own
        in_flight = {request for each in self._steps.values() for request in each.requests}
        return Table(self.scheduler).recover(step, repairs, in_flight)

    def act_on(self, step: Step, batch: Any, result: Any) -> None:
        """With no `batch`, SGLang is not yet at the step's result, so it only isolates."""
        self._policy.see(step.repairs)
        chunked, repairs = batch and batch.chunked_req, dict[str, Repair]()
        for each in step.repairs:
            is_unused_sample = _SAMPLING_SITES.issuperset(each.sites)
            if not (is_unused_sample and chunked and chunked.rid == each.request_id):
                repairs[each.request_id] = repairs.get(each.request_id, each).merged(each)
        for request in step.requests:
            if repair := repairs.pop(request.rid, None):
                is_late = WHOLE_STEP in repair.sites or (self._is_pipelined and request is chunked)
                self._isolation.isolate(request, repair, step, is_late)
                if batch is not None and self._needs_the_step(request):
                    self._settle(request, repair, step, result)
        if any(WHOLE_STEP in each.sites for each in repairs.values()):  # of the step before
            self._isolation.flush_or_halt(CACHED_TOO_SOON)

    def scrub(self, request: Any) -> None:
        self._isolation.before_release(request, [*self._steps.values()])

    def unbatch_healed(self, *_: Any, **__: Any) -> None:
        self._healer.unbatch(self._latest_batch)

    def has_stale_step(self) -> bool:
        """One that a healed request has left. Were it admitted again, it would take that token."""
        if self._isolation.flush_reason:
            return True
        return any(self._healer.is_waiting_among(step.requests) for step in self._steps.values())

    def purge_prefixes(self, *_: Any, **__: Any) -> None:
        self._isolation.purge_prefixes()

    def flush_if_owed(self, *_: Any, **__: Any) -> None:
        if (reason := self._isolation.flush_reason) and not self._steps:
            try:
                torch.get_device_module(self._rank.device).synchronize()  # copies to the host
                self._healer.retract_all()
                self._healer.unbatch(self._latest_batch)
                self._isolation.flush()
            except Exception as error:
                stop.halt(f"{reason}, and emptying the pool failed with {error!r}")

    def join_stages(self) -> None:
        self._stages = Stages(self._rank, self._peers)

    def receive_flags(self, batch: Any, pp_proxy_tensors: Any = None) -> None:
        self._stages.receive(pp_proxy_tensors)

    def pass_flags_on(self, result: Any, batch: Any, *_: Any, **__: Any) -> None:
        if batch.forward_iter in self._steps:
            self._stages.pass_on(result, batch, self._runner.batches)
            # A stage caches a chunk before it hears of its hit, and a drill must stop no server.
            chunked = batch.chunked_req
            if chunked and self._rank.settings.drill and drilled_site(chunked.rid):
                self._isolation.keep_out(chunked)

    def add_flags(self, outputs: dict[str, Any], *_: Any, **__: Any) -> None:
        self._stages.add_to(outputs)

    def note_flags(self, batch: Any, mb_metadata: Any, pp_outputs: Any) -> None:
        self._stages.note_arrival(pp_outputs)

    def _require_relay(self) -> None:
        if self._is_pipelined and checks.RELAY_HITS not in self._coverage.live:
            self._coverage.lose(self._duties, _NO_RELAY)

    def _keep_unless_spoiled(self, keep: Function, /, req: Any, *args: Any, **kwargs: Any) -> Any:
        """Around what would let other requests read this one's KV."""
        self._coverage.handler(checks.KEEP)(req)
        return None if req in self._isolation.spoiled else keep(req, *args, **kwargs)

    def _reads_early(self, decide: Function, /, last_batch: Any, *args: Any, **kwargs: Any) -> bool:
        is_stale = last_batch is not None and self._coverage.handler(checks.READ_EARLY)()
        return bool(is_stale or decide(last_batch, *args, **kwargs))

    def _advance_grammars(self, advance: Function, /) -> Any:
        """Not those of hit requests: a grammar may refuse the token, and not all can go back."""
        grammars = {r: r.grammar for r in self._coverage.handler(checks.HOLD_GRAMMARS)() or ()}
        for request in grammars:
            request.grammar = None
        try:
            return advance()
        finally:
            for request, grammar in grammars.items():
                request.grammar = grammar

    def _read(self, step: Step, batch: Any = None, result: Any = None) -> None:
        handler, was_read, step.are_inputs_read = self._coverage.handler, step.are_inputs_read, True
        repairs = handler(checks.FIND)(step) or []
        has_lost_slot = bool(repairs) and not was_read and self._loses_a_slot(step, repairs)
        if self._peers.agree and (repairs := self._peers.merge(repairs)):
            has_lost_slot = self._peers.any(has_lost_slot)
            step.repairs += repairs
        if has_lost_slot:
            self._isolation.flush_or_halt(LOST_SLOT)
        if step.repairs:
            handler(checks.ACT)(step, batch, result)
            if any(must_stop(self._coverage.live, repair) for repair in step.repairs):
                stop.halt("the hook that ends a hit request has failed")

    def _loses_a_slot(self, step: Step, repairs: Sequence[Repair]) -> bool:
        is_mended = self._coverage.handler(checks.MEND)(step, repairs)  # None if nothing can look
        return any(map(may_cost_a_slot, repairs)) if is_mended is None else not is_mended

    def _needs_the_step(self, request: Any) -> bool:
        """A retracted request is computed again anyway, except on a decode engine."""
        is_retracted = not request.kv.holds_kv and model.role(self.scheduler) != "decode"
        return not (request.finished() or is_retracted)

    def _settle(self, request: Any, repair: Repair, step: Step, result: Any) -> None:
        if request.to_finish:  # SGLang would send the step's token with its own abort
            _end(request, request.to_finish)
            return
        live, is_held = self._coverage.live, request in step.held
        can_heal = HEAL_REQUESTS in live and self._healer.can_heal(request)
        if can_heal and self.scheduler.is_generation:
            has_moved_grammar = request.grammar is not None and result.output_ids is not None
            can_heal = (is_held or not has_moved_grammar) and not result.output_emitted
        outcome = self._policy.decide(request, repair, live, can_heal)
        if outcome.action is Action.NONE and is_held:  # its next token is masked for the last one
            outcome = outcome._replace(action=Action.END)
        if outcome.action is Action.NONE:
            if "sampled_ids" in repair.sites:
                # SGLang stops a request whose token is outside its vocabulary. The repair would
                # hide that, so this leaves it no vocabulary, and SGLang stops it in its own way.
                request.vocab_size = 0
            return
        if outcome.action is Action.HEAL:
            may_meet_culprit = repair.may_hold_nan and not outcome.is_own
            trusts_prefix = self._isolation.trusts_prefix(request) and not may_meet_culprit
            self._healer.heal(request, trusts_prefix)
        else:
            is_clients = repair.is_clients_error
            status = HTTPStatus.BAD_REQUEST if is_clients else HTTPStatus.INTERNAL_SERVER_ERROR
            _end(request, seams.ABORT.load()(repair.client_message, status))
        self._rank.note_outcome(outcome)
        log_outcome(outcome, request.rid)


def _end(request: Any, reason: Any) -> None:
    if request.beam_group is None:  # a discarded prefill would keep its beams' rows for good
        request.request_discard(reason)
    request.request_finish(reason)
    request.grammar = None  # it would refuse the token, and put its own reason in place of this
    if request.finished_len is None:  # SGLang discards only a prefill's token
        request.finished_len = len(request.output_ids)


def _wait_for(result: Any, device: torch.device, has_waited: bool = False) -> None:
    """SGLang's own wait for the step's output, a moment sooner."""
    if result.copy_done is not None:
        result.copy_done.synchronize()
    elif device.type != "cpu" and not has_waited:
        torch.get_device_module(device).current_stream().synchronize()
