"""The scheduler's part: end a repaired request, and keep its KV from everyone else.

Repairs are read with a step's result. With overlap, SGLang may also cache, offload or free the KV
of a request whose next step is still running, so that step's repairs are read just before.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any
from weakref import WeakSet

import torch

from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import CLIENT_MESSAGE, Batch, Rank, ends_request
from guard_telemetry.engines.sglang import model, seams
from guard_telemetry.engines.sglang.peers import Peers
from guard_telemetry.engines.sglang.table import PAD_ROW, Table
from guard_telemetry.log import log

# What was repaired for a request, as bits.
INPUTS, LOST_SLOT, SAMPLED = 1, 2, 4
LOST_SLOT_REASON = "a repaired table entry has cost the KV pool a slot"


@dataclass(slots=True)
class _Step:
    batches: list[Batch]
    requests: list[Any]
    table_rows: torch.Tensor
    are_inputs_read: bool = False


class Quarantine:
    def __init__(
        self, scheduler: Any, rank: Rank, peers: Peers, inputs_checked: Any, hooks: Hooks
    ) -> None:
        self._scheduler, self._rank, self._peers = scheduler, rank, peers
        self._inputs_checked = inputs_checked
        self._table = None if "block_table" in rank.inactive_sites else Table(scheduler)
        self._steps: dict[int, _Step] = {}  # launched and not yet read, by SGLang's step number
        self._spoiled: WeakSet[Any] = WeakSet()
        self._owes_flush = False
        # The exchange between them runs even after a failure here, or the other ranks would wait.
        self._find = hooks.contained("reading repairs", self._find_repairs)
        self._mend = hooks.contained("mending the table", self._mend_table)
        self._apply = hooks.contained("isolating repairs", self._apply_repairs)
        self._before_keeping = hooks.contained("keeping KV", self.before_kv_leaves)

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
        if batch.reqs:
            self._steps[batch.forward_iter] = _Step(batches, batch.reqs[:], batch.req_pool_indices)

    def before_result(self, batch: Any, result: Any, *_: Any, **__: Any) -> None:
        step = self._steps.get(batch.forward_iter)
        if step is None:
            return
        if not self._peers.obstacle:
            self._wait_for(result)
            self._peers.meet()
            if self._peers.obstacle:
                self.say_what_is_uncovered()
        self._read(step, batch)
        del self._steps[batch.forward_iter]

    def before_kv_leaves(self, request: Any, *_: Any, **__: Any) -> None:
        """The check opens its step, so this wait is short and leaves the device no gap."""
        if self._peers.agree:
            for step in self._steps.values():
                if not step.are_inputs_read and request in step.requests:
                    self._inputs_checked.synchronize()
                    self._read(step)

    def keep_unless_spoiled(
        self, keep: Callable[..., Any], /, req: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Around what would let other requests read this one's KV."""
        self._before_keeping(req)
        return None if req in self._spoiled else keep(req, *args, **kwargs)

    def on_idle(self, *_: Any, **__: Any) -> None:
        if self._owes_flush and self._scheduler.is_fully_idle():
            self._owes_flush = False
            if self._scheduler.flush_cache(empty_cache=False):
                log.warning(f"bounds-guard flushed the prefix cache: {LOST_SLOT_REASON}")

    def _wait_for(self, result: Any) -> None:
        """SGLang's own wait for the step's output, a moment sooner."""
        if result.copy_done is not None:
            result.copy_done.synchronize()
        elif self._rank.device.type != "cpu":
            torch.get_device_module(self._rank.device).current_stream().synchronize()

    def _read(self, step: _Step, batch: Any = None) -> None:
        """`batch` is given once the step's result is there."""
        repairs = self._find(step, sampled=batch is not None) or {}
        if not step.are_inputs_read and repairs and not self._mend(step, repairs):
            repairs = {name: bits | LOST_SLOT for name, bits in repairs.items()}
        step.are_inputs_read = True
        if self._peers.agree and (repairs := self._peers.merge(repairs)):
            self._apply(repairs, step, batch)

    def _find_repairs(self, step: _Step, sampled: bool) -> dict[str, int]:
        found: dict[str, int] = {}
        for checked in step.batches:
            for name in self._rank.repaired(checked, sampled=False):
                found[name] = found.get(name, 0) | INPUTS
            for name in self._rank.repaired(checked, sampled=True) if sampled else ():
                found[name] = found.get(name, 0) | SAMPLED
        return found

    def _mend_table(self, step: _Step, repairs: dict[str, int]) -> bool:
        if self._table is None or not any(bits & INPUTS for bits in repairs.values()):
            return True
        self._inputs_checked.synchronize()  # a later step may have repairs of its own
        in_flight = {request for each in self._steps.values() for request in each.requests}
        damaged = {r for r in in_flight if r.kv.holds_kv and self._table.has_lost_slots(r)}
        for row, request in enumerate(step.requests):
            if request.rid in repairs and request.kv.holds_kv and step.table_rows[row] == PAD_ROW:
                self._table.point_back(request, step.table_rows, row)
                damaged.add(request)
        # In the same order on every rank.
        ordered = sorted(damaged, key=lambda request: request.kv.req_pool_idx)
        return not ordered or self._table.mend(ordered, in_flight)

    def _apply_repairs(self, repairs: dict[str, int], step: _Step, batch: Any) -> None:
        if not self._owes_flush and any(bits & LOST_SLOT for bits in repairs.values()):
            self._owes_flush = True
            log.error(
                "bounds-guard will flush the prefix cache once the engine is idle: "
                + LOST_SLOT_REASON
            )
        for request in step.requests:
            bits = repairs.get(request.rid, 0)
            if bits & INPUTS:
                self._spoiled.add(request)
                request.skip_radix_cache_insert = True
            if batch is None or request.finished() or request.to_finish:
                continue
            # What a middle chunk samples is thrown away.
            sampled = bool(bits & SAMPLED) and request is not batch.chunked_req
            if bits & INPUTS or sampled:
                self._end(request, sampled)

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
