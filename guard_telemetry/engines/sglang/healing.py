"""Computes a repaired request again, by the way that SGLang retracts one when its pool is full."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

_OWN_PREFIX = "|bounds-guard"  # a namespace of the prefix cache in which nothing is cached


class Healer:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._healed: WeakSet[Any] = WeakSet()
        self._in_batches: list[Any] = []  # healed, and still rows of the scheduler's batches

    def has_healed(self, request: Any) -> bool:
        return request in self._healed

    def can_heal(self, request: Any, result: Any) -> bool:
        """Not where something keeps the step's token or the request's KV."""
        if request.beam_group or not request.resumable_by_reprefill:
            return False
        if request.session is not None and request.session.streaming:
            return False
        limit = self._scheduler.max_queued_requests
        if limit is not None and len(self._scheduler.waiting_queue) >= limit:
            return False  # SGLang would turn away this request, or a healthy one
        if not self._scheduler.is_generation:
            return True
        has_moved_grammar = request.grammar is not None and result.output_ids is not None
        return not has_moved_grammar and not result.output_emitted

    def heal(self, request: Any, trusts_prefix: bool) -> None:
        """Before SGLang reads the step's result, of which it skips the rows that have left."""
        self._healed.add(request)
        self._in_batches.append(request)
        self._scheduler.request_retirer.retract(request, evict_for_req_count=0, offload_kv=False)
        if not trusts_prefix:
            request.extra_key = (request.extra_key or "") + _OWN_PREFIX
        self._scheduler._add_request_to_queue(request, is_retracted=True)

    def unbatch(self, latest_batch: Any) -> None:
        """After SGLang has read the result, whose rows may be those of one of these batches."""
        if self._in_batches:
            healed, self._in_batches = self._in_batches, []
            running = self._scheduler.running_batch
            for batch in (running, latest_batch):
                if any(request in batch.reqs for request in healed):
                    batch.filter_batch(reqs_to_exclude=healed)
            running.batch_is_full = False

    def is_waiting_among(self, requests: Iterable[Any]) -> bool:
        healed = self._healed
        return bool(healed) and any(r in healed and not r.kv.holds_kv for r in requests)
