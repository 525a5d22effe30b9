"""The scheduler's part: heal or end a repaired request, and keep its KV from everyone else.

Repairs are read with a step's result. With overlap, SGLang may also cache, offload or free the KV
of a request whose next step is still running, so that step's repairs are read just before.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from http import HTTPStatus
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch

from guard_telemetry.engines.checks import END_REQUESTS, HEAL_REQUESTS, ISOLATE_KV, SCRUB_KV
from guard_telemetry.engines.hooks import Function, Hooks
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.repairs import (
    Action,
    Outcome,
    Repair,
    action_for,
    duties_of,
    log_outcome,
)
from guard_telemetry.engines.sglang import checks, model, seams, uncovered
from guard_telemetry.engines.sglang.healing import Healer
from guard_telemetry.engines.sglang.peers import Peers
from guard_telemetry.engines.sglang.runner import RunnerGuard
from guard_telemetry.engines.sglang.scrub import Scrubber
from guard_telemetry.engines.sglang.table import Step, Table
from guard_telemetry.log import log

_WILL_FLUSH = "bounds-guard will flush the prefix cache once the engine is idle"
_LOST_SLOT = "a repaired table entry has cost the KV pool a slot"
_NOT_ALL_GUARDED = "not every rank is guarded"


class Quarantine:
    def __init__(self, scheduler: Any, rank: Rank, runner: RunnerGuard) -> None:
        self.scheduler, self._peers = scheduler, Peers(scheduler)
        self._rank, self._coverage, self._runner = rank, rank.coverage, runner
        self._duties = duties_of(rank.settings.mode)
        self._healer = Healer(scheduler)
        self._steps: dict[int, Step] = {}  # by SGLang's number of the step
        self._latest_batch: Any = None
        self._spoiled: WeakSet[Any] = WeakSet()
        self._with_nan: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # is its prefix clean?
        self._owes_flush = False
        self._bad_prefix_readers: list[Any] = []

    def install(self, hooks: Hooks) -> None:
        scheduler, coverage = self.scheduler, self._coverage
        names = [*self._duties]
        if "block_table" in coverage.live:
            names.append(checks.RECOVER_SLOTS)
        coverage.install([row for row in checks.DUTIES if row.name in names], self)
        if SCRUB_KV in coverage.live:
            self._scrubber = Scrubber(scheduler)
        if ISOLATE_KV in coverage.live:
            hooks.around(scheduler.tree_cache, checks.KEEP.method, self._keep_unless_spoiled)
            if offload := scheduler.decode_offload_manager:
                hooks.around(offload, "offload_kv_cache", self._keep_unless_spoiled)
        if HEAL_REQUESTS in coverage.live:
            hooks.around(scheduler, checks.READ_EARLY.method, self._reads_early)
        self._runner.may_repair_samples = lambda: END_REQUESTS in coverage.live
        uncovered.say(scheduler, coverage)

    def announce(self) -> None:
        """Once nothing can stop this rank from taking part in every exchange."""
        if ISOLATE_KV in self._coverage.live:
            self._peers.announce()

    def note_launch(self, _: Any, batch: Any, *__: Any, **___: Any) -> None:
        self._latest_batch = batch
        if batch.reqs and not batch.forward_mode.is_prebuilt():
            step = Step(self._runner.batches, batch.reqs[:], batch.req_pool_indices)
            self._steps[batch.forward_iter] = step

    def before_result(self, batch: Any, result: Any, *_: Any, **__: Any) -> None:
        if (step := self._steps.get(batch.forward_iter)) is None:
            return
        if self._peers.agree or self._peers.are_unmet:
            _wait_for(result, self._rank.device)
        if self._peers.are_unmet:
            self._peers.meet()
            if not self._peers.agree:
                self._coverage.lose(self._duties, _NOT_ALL_GUARDED)
                uncovered.say_nothing_is_ended(_NOT_ALL_GUARDED)
        self._read(step, batch, result)
        del self._steps[batch.forward_iter]

    def before_release(self, req: Any) -> None:
        self.read_running_step(req)
        self._coverage.handler(checks.SCRUB)(req)

    def read_running_step(self, request: Any) -> None:
        """The check opens its step, so this wait is short and leaves the device no gap."""
        if self._peers.agree:
            for step in self._steps.values():
                if not step.are_inputs_read and request in step.requests:
                    self._runner.inputs_checked.synchronize()
                    self._read(step)

    def find_repairs(self, step: Step) -> list[Repair]:
        repairs = [repair for batch in step.batches for repair in self._rank.repairs(batch)]
        return repairs and [self._narrowed(repair, step) for repair in repairs]

    def mend_table(self, step: Step, repairs: Sequence[Repair]) -> bool:
        """True if a slot stays lost."""
        if not any(repair.spoils_kv for repair in repairs):
            return False
        self._runner.inputs_checked.synchronize()  # a later step may have repairs of its own
        in_flight = {request for each in self._steps.values() for request in each.requests}
        return not Table(self.scheduler).recover(step, repairs, in_flight)

    def act_on(self, repairs: Sequence[Repair], step: Step, batch: Any, result: Any) -> None:
        """With no `batch` the step is still running, so its requests are only isolated."""
        for request in step.requests:
            own = [repair for repair in repairs if repair.request_id == request.rid]
            if batch is not None and request is batch.chunked_req:  # its sample is thrown away
                own = [repair for repair in own if repair.sites != ("sampled_ids",)]
            if own:
                self._isolate(request, own, step)
            if own and batch is not None and self._needs_the_step(request):
                self._settle(request, own, result)

    def scrub(self, request: Any) -> None:
        if request in self._with_nan:
            self._scrubber.before_release(request, trusts_prefix=self._with_nan.pop(request))
            return
        for step in self._steps.values():  # its logits there are still to be read
            if request in step.requests:
                step.released = step.released or {}
                step.released[request] = self._scrubber.first_slots(request)

    def unbatch_healed(self, *_: Any, **__: Any) -> None:
        self._healer.unbatch(self._latest_batch)

    def has_stale_step(self) -> bool:
        """One that a healed request has left. Were it admitted again, it would take that token."""
        return any(self._healer.is_waiting_among(step.requests) for step in self._steps.values())

    def purge_prefixes(self, *_: Any, **__: Any) -> None:
        """SGLang cannot evict one prefix, so all go that no request is reading."""
        readers = self._bad_prefix_readers
        if readers and not all(request.kv.holds_kv for request in readers):
            self._bad_prefix_readers = [request for request in readers if request.kv.holds_kv]
            everything = self.scheduler.token_to_kv_pool_allocator.size_full
            self.scheduler.tree_cache.evict(seams.EVICTION.load()(num_tokens=everything))
            log.warning("bounds-guard evicted the prefix cache: a cached prefix may hold NaN")
        if SCRUB_KV in self._coverage.live:
            self._scrubber.after_eviction()

    def flush_if_owed(self, *_: Any, **__: Any) -> None:
        if self._owes_flush and self.scheduler.is_fully_idle():
            self._owes_flush = False
            if self.scheduler.flush_cache(empty_cache=False):
                log.warning(f"bounds-guard flushed the prefix cache: {_LOST_SLOT}")

    def _keep_unless_spoiled(self, keep: Function, /, req: Any, *args: Any, **kwargs: Any) -> Any:
        """Around what would let other requests read this one's KV."""
        self._coverage.handler(checks.KEEP)(req)
        return None if req in self._spoiled else keep(req, *args, **kwargs)

    def _reads_early(self, decide: Function, /, last_batch: Any, *args: Any, **kwargs: Any) -> bool:
        is_stale = last_batch is not None and self._coverage.handler(checks.READ_EARLY)()
        return bool(is_stale or decide(last_batch, *args, **kwargs))

    def _read(self, step: Step, batch: Any = None, result: Any = None) -> None:
        handler, was_read, step.are_inputs_read = self._coverage.handler, step.are_inputs_read, True
        repairs = handler(checks.FIND)(step) or []
        has_lost_slot = bool(repairs and not was_read and handler(checks.MEND)(step, repairs))
        if self._peers.agree and (repairs := self._peers.merge(repairs)):
            if self._peers.any(has_lost_slot) and not self._owes_flush:
                self._owes_flush = True
                log.error(f"{_WILL_FLUSH}: {_LOST_SLOT}")
            handler(checks.ACT)(repairs, step, batch, result)
        elif has_lost_slot:  # a flush on this rank alone would part it from the others
            log.error(f"bounds-guard asks you to call /flush_cache: {_LOST_SLOT}")

    def _narrowed(self, repair: Repair, step: Step) -> Repair:
        """NaN is seldom in the cached prefix, and a look there spares everyone else's."""
        request = next((each for each in step.requests if each.rid == repair.request_id), None)
        looks = repair.may_hold_nan and SCRUB_KV in self._coverage.live
        if looks and request and request.kv.holds_kv and self._scrubber.is_prefix_clean(request):
            return repair._replace(first_bad_token=request.kv.cache_protected_len)
        return repair

    def _isolate(self, request: Any, repairs: Sequence[Repair], step: Step) -> None:
        if (
            step.released
            and request in step.released
            and any(repair.may_hold_nan for repair in repairs)
        ):
            self._scrubber.scrub_once_free(step.released.pop(request))
        if not request.kv.holds_kv and request in self._spoiled:
            return  # an earlier step's hit has dealt with it
        if any(repair.spoils_kv for repair in repairs):
            self._spoiled.add(request)
            request.skip_radix_cache_insert = True
        if nan_from := [repair.first_bad_token for repair in repairs if repair.may_hold_nan]:
            self._with_nan[request] = min(nan_from) >= request.kv.cache_protected_len
            if not self._with_nan[request] and request not in self._bad_prefix_readers:
                self._bad_prefix_readers.append(request)

    def _needs_the_step(self, request: Any) -> bool:
        """A retracted request is computed again anyway, except on a decode engine."""
        is_retracted = not request.kv.holds_kv and model.role(self.scheduler) != "decode"
        return not (request.finished() or request.to_finish or is_retracted)

    def _settle(self, request: Any, repairs: Sequence[Repair], result: Any) -> None:
        live, repair = self._coverage.live, reduce(Repair.merged, repairs)
        was_healed = HEAL_REQUESTS in live and self._healer.has_healed(request)
        can_heal = HEAL_REQUESTS in live and self._healer.can_heal(request, result)
        action = action_for(self._rank.settings.mode, live, repair, was_healed, can_heal)
        if action is Action.NONE:
            if any("sampled_ids" in repair.sites for repair in repairs):
                # SGLang stops a request whose token is outside its vocabulary. The repair would
                # hide that, so this leaves it no vocabulary, and SGLang stops it in its own way.
                request.vocab_size = 0
            return
        if action is Action.HEAL:
            self._healer.heal(request, trusts_prefix=self._with_nan.get(request, True))
        else:
            error = seams.ABORT.load()(repair.client_message, HTTPStatus.INTERNAL_SERVER_ERROR)
            request.request_discard(error)
            request.request_finish(error)
        outcome = Outcome(request.rid, action, all(repair.drill for repair in repairs))
        self._rank.note_outcome(outcome)
        log_outcome(outcome, request.rid)


def _wait_for(result: Any, device: torch.device) -> None:
    """SGLang's own wait for the step's output, a moment sooner."""
    if result.copy_done is not None:
        result.copy_done.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).current_stream().synchronize()
