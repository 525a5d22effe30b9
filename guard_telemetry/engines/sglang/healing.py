"""Computes a repaired request again, by the way that SGLang retracts one when its pool is full."""

from __future__ import annotations

from collections.abc import Iterable
from http import HTTPStatus
from typing import Any
from weakref import WeakSet

from guard_telemetry.engines.sglang import seams

_FLUSHED = "bounds-guard had to empty the KV pool under this request; send it again"


class Healer:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._healed: WeakSet[Any] = WeakSet()
        self._in_batches: list[Any] = []  # healed, and still rows of the scheduler's batches

    def can_heal(self, request: Any) -> bool:
        """Not where something else keeps the request's tokens or its KV."""
        is_streaming_turn = request.session is not None and request.session.streaming
        return request.resumable_by_reprefill and not (request.beam_group or is_streaming_turn)

    def heal(self, request: Any, trusts_prefix: bool) -> None:
        """Before SGLang reads the step's result, of which it skips the rows that have left."""
        scheduler = self._scheduler
        self._healed.add(request)
        self._in_batches.append(request)
        scheduler.request_retirer.retract(request, evict_for_req_count=0, offload_kv=False)
        if not trusts_prefix:  # a namespace of the prefix cache in which nothing is cached
            request.extra_key = f"{request.extra_key or ''}|bounds-guard-{request.rid}"
        # It was admitted long ago, so a full queue must turn away neither it nor another for it.
        limit, scheduler.max_queued_requests = scheduler.max_queued_requests, None
        try:
            scheduler._add_request_to_queue(request, is_retracted=True)
        finally:
            scheduler.max_queued_requests = limit

    def retract_all(self) -> None:
        """With no step in flight. A request that cannot be computed again gets an error."""
        scheduler = self._scheduler
        for request in [r for each in scheduler.request_lists().values() for r in each]:
            if not request.kv.holds_kv:
                continue
            if self.can_heal(request) and not request.to_finish:
                self.heal(request, trusts_prefix=True)
            else:
                flushed = seams.ABORT.load()(_FLUSHED, HTTPStatus.INTERNAL_SERVER_ERROR)
                error = request.to_finish or flushed
                scheduler.request_retirer.abort(
                    request, reason=error, finished_reason=error.to_json()
                )
                self._in_batches.append(request)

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
