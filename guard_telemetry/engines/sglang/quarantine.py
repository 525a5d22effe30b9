"""The scheduler's part: end a repaired request, and keep its KV from everyone else.

SGLang caches a request's KV when it reads a step's result, so that is where the repairs are read.
With overlap it also caches one step that is still running: a prefill's middle chunk, or the step
past a request's end. That step's inputs are checked first thing, so their flags are read too.
"""

from __future__ import annotations

from http import HTTPStatus
from typing import Any, NamedTuple

import torch

from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import CLIENT_MESSAGE, Batch, Rank, ends_request
from guard_telemetry.engines.sglang import model, seams
from guard_telemetry.engines.sglang.peers import Peers
from guard_telemetry.engines.sglang.runner import PAD_ROW, PAD_SLOT
from guard_telemetry.log import log

# What was repaired for a request, as bits. The last is in a step whose result is still to come.
INPUTS, TABLE, SAMPLED, NEXT_INPUTS = 1, 2, 4, 8


class _Step(NamedTuple):
    batches: list[Batch]
    requests: list[Any]
    table_rows: torch.Tensor


class Quarantine:
    def __init__(self, scheduler: Any, rank: Rank, peers: Peers, hooks: Hooks) -> None:
        self._scheduler, self._rank, self._peers = scheduler, rank, peers
        self._steps: dict[int, _Step] = {}  # launched and not yet read, by SGLang's step number
        self._flush_reason: str | None = None
        # The exchange between them runs even after a failure here, or the other ranks would wait.
        self._find = hooks.contained("reading repairs", self._find_repairs)
        self._apply = hooks.contained("isolating repairs", self._apply_repairs)

    def say_what_is_uncovered(self) -> None:
        if self._peers.obstacle:
            log.warning(
                "bounds-guard repairs and reports, but will NOT end a repaired request or keep it "
                f"out of this engine's prefix cache: {self._peers.obstacle}."
            )
        elif not self.can_stop_requests():
            log.warning(
                "bounds-guard keeps repaired KV out of this engine's prefix cache, but in mode "
                "warn it is sent on to the decode engine, which may cache it."
            )

    def can_stop_requests(self) -> bool:
        """In `warn` it is SGLang that stops one, and a prefill engine leaves that to the next."""
        return not self._peers.obstacle and (
            ends_request(self._rank.settings) or model.role(self._scheduler) != "prefill"
        )

    def launched(self, batch: Any, batches: list[Batch]) -> None:
        if batch.reqs and not self._peers.obstacle:
            self._steps[batch.forward_iter] = _Step(batches, batch.reqs[:], batch.req_pool_indices)

    def before_result(self, batch: Any, result: Any, *_: Any, **__: Any) -> None:
        step = self._steps.pop(batch.forward_iter, None)
        if step is None:
            return
        self._wait_for(result)
        if not self._peers.agree:
            self._peers.meet()
            if self._peers.obstacle:
                self._steps.clear()
                self.say_what_is_uncovered()
                return
        if repairs := self._peers.merge(self._find(step) or {}):
            self._apply(repairs, step, batch)

    def before_caching_chunk(self, *_: Any, **__: Any) -> None:
        if self._steps and self._peers.agree and (repairs := self._peers.merge(self._find() or {})):
            self._apply(repairs)

    def on_idle(self, *_: Any, **__: Any) -> None:
        if self._flush_reason and self._scheduler.is_fully_idle():
            reason, self._flush_reason = self._flush_reason, None
            if self._scheduler.flush_cache(empty_cache=False):
                log.warning(f"bounds-guard flushed the prefix cache: {reason}")

    def _wait_for(self, result: Any) -> None:
        """SGLang's own wait for the step's output, a moment sooner."""
        if (copy_done := getattr(result, "copy_done", None)) is not None:
            copy_done.synchronize()
        elif self._rank.device.type != "cpu":
            torch.get_device_module(self._rank.device).current_stream().synchronize()

    def _find_repairs(self, read: _Step | None = None) -> dict[str, int]:
        found: dict[str, int] = {}
        for step in (*self._steps.values(), *([read] if read else ())):
            for checked in step.batches:
                for name in self._rank.repaired(checked, sampled=False):
                    bits = INPUTS if step is read else NEXT_INPUTS
                    found[name] = found.get(name, 0) | bits | TABLE * self._lost_slots(name, step)
                for name in self._rank.repaired(checked, sampled=True) if step is read else ():
                    found[name] = found.get(name, 0) | SAMPLED
        return found

    def _lost_slots(self, name: str, step: _Step) -> bool:
        """Whether SGLang will free the padding slot in place of the request's own."""
        table = self._scheduler.req_to_token_pool.req_to_token
        for row, request in enumerate(step.requests):
            if request.rid == name and (kv := request.kv).holds_kv:
                slots = table[kv.req_pool_idx, kv.cache_protected_len : kv.kv_allocated_len]
                return bool((slots == PAD_SLOT).any() or step.table_rows[row] == PAD_ROW)
        return False

    def _apply_repairs(
        self, repairs: dict[str, int], step: _Step | None = None, batch: Any = None
    ) -> None:
        if any(bits & TABLE for bits in repairs.values()):
            self._flush_when_idle("a repaired table entry has cost the KV pool a slot")
        for row, request in enumerate(step.requests if step else ()):
            bits = repairs.get(request.rid, 0)
            if bits & INPUTS:
                self._bar_from_cache(request, batch, row)
            # What a middle chunk samples is thrown away.
            sampled = bool(bits & SAMPLED) and request is not batch.chunked_req
            if (bits & INPUTS or sampled) and not request.finished() and not request.to_finish:
                self._end(request, sampled)
        for running in self._steps.values():
            for request in running.requests:
                if repairs.get(request.rid, 0) & NEXT_INPUTS:
                    request.skip_radix_cache_insert = True

    def _bar_from_cache(self, request: Any, batch: Any, row: int) -> None:
        is_cached = request.finished() or (
            request is batch.chunked_req and request.kv.cache_protected_len > batch.prefix_lens[row]
        )
        if is_cached and not request.skip_radix_cache_insert:
            self._flush_when_idle("a repaired step was cached before its check had run")
        request.skip_radix_cache_insert = True

    def _end(self, request: Any, sampled: bool) -> None:
        if ends_request(self._rank.settings):
            error = seams.ABORT.load()(CLIENT_MESSAGE, HTTPStatus.INTERNAL_SERVER_ERROR)
            request.request_discard(error)
            request.request_finish(error)
            log.warning("bounds-guard ended a request", request=request.rid)
        elif sampled:
            # SGLang stops a request whose token is outside its vocabulary. The repair would hide
            # that, so this leaves it no vocabulary, and SGLang stops it in its own way.
            request.vocab_size = 0

    def _flush_when_idle(self, reason: str) -> None:
        if self._flush_reason is None:
            log.error(f"bounds-guard will flush the prefix cache once the engine is idle: {reason}")
        self._flush_reason = reason
