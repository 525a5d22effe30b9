"""The load of a vLLM scheduler, read from its attributes: this imports no vLLM."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from guard_telemetry.state.record import Record, Status, new_record

_OTHER_QUEUES = ("kv_holding_waiting", "async_kv_waiting", "skipped_waiting")


def compute_snapshot(vllm_scheduler: Any, engine_id: str) -> Record:
    """A record of the scheduler as it stands. Call it on the scheduler's thread.

    It raises for a scheduler that it cannot read, and never reports that as no load.
    """
    status = Status.SLEEPING if is_paused(vllm_scheduler) else Status.READY
    return new_record(engine_id, status, scheduler_fields(vllm_scheduler))


class QueuedTokens(dict[Any, int]):
    """A cache of the tokens of each waiting request. Its owner removes a request once it runs.

    A long queue is cold in the CPU's caches, and a request that has never run does not change.
    """

    def __missing__(self, request: Any) -> int:
        tokens: int = request.num_tokens - request.num_computed_tokens
        if not (request.num_computed_tokens or request.num_preemptions or request.resumable):
            self[request] = tokens
        return tokens

    def total(self, queue: Collection[Any]) -> int:
        if len(self) > 2 * len(queue):  # let go of aborted requests
            self.clear()
        return sum(map(self.__getitem__, queue))


def scheduler_fields(scheduler: Any, known: QueuedTokens | None = None) -> dict[str, Any]:
    running, (queue, held_back) = scheduler.running, _waiting_requests(scheduler)
    prefills, decode_tokens = [], 0
    for request, (tokens, left) in zip(running, lengths_and_tokens_to_run(running), strict=True):
        # A decoding request has one token left to run. With more, it was preempted and prefills.
        if left > 1 or (left > 0 and tokens <= request.num_prompt_tokens):
            prefills.append(left)
        else:
            decode_tokens += tokens
    queued_tokens = _tokens_left(held_back)
    queued_tokens += _tokens_left(queue) if known is None else known.total(queue)
    return {
        "num_running": len(running),
        "num_waiting": len(queue) + len(held_back),
        "pending_prefill_tokens": sum(prefills) + queued_tokens,
        "ongoing_decode_tokens": decode_tokens,
        "num_prefilling": len(prefills),
        "max_prefill_remaining": max(prefills, default=0),
        "request_slots": scheduler.max_num_running_reqs,
        "request_slots_used": len(running),
        **_kv_fields(scheduler),
        **_lora_fields(scheduler),
        **_blocked_fields(scheduler),
    }


def lengths_and_tokens_to_run(running: Collection[Any]) -> list[tuple[int, int]]:
    """vLLM counts a token as computed once it is scheduled, so add back those still in flight.

    What was in flight at a preemption is stale: it is no longer counted as computed.
    """
    return [
        (
            tokens := len(r._all_token_ids),
            tokens - r.num_computed_tokens + r.num_in_flight_tokens - r.num_stale_output_tokens,
        )
        for r in running
    ]


def is_paused(scheduler: Any) -> bool:
    """vLLM pauses its scheduler for every level of sleep."""
    return bool(scheduler.pause_state.name != "UNPAUSED")


def _tokens_left(waiting: Collection[Any]) -> int:
    # `num_tokens` is the same, but as a property it doubles the cost.
    return sum([len(r._all_token_ids) - r.num_computed_tokens for r in waiting])


def _waiting_requests(scheduler: Any) -> tuple[Collection[Any], list[Any]]:
    """Those in the main queue, and those in every other."""
    queue = _unordered(scheduler.waiting)
    others = [r for name in _OTHER_QUEUES for r in _unordered(getattr(scheduler, name, ()))]
    if scheduler.get_request_counts()[1] > len(queue) + len(others):  # a queue by another name
        running = set(map(id, scheduler.running))
        requests = scheduler.requests.values()
        return (), [r for r in requests if id(r) not in running and not r.is_finished()]
    return queue, others


def _unordered(queue: Any) -> Collection[Any]:
    """Iterating a priority queue sorts it, in Python, which costs more than all the rest."""
    inner = getattr(queue, "_queue", queue)
    requests: Collection[Any] = getattr(inner, "_heap", inner)
    return requests


def _kv_fields(scheduler: Any) -> dict[str, Any]:
    manager = scheduler.kv_cache_manager
    pool, used_frac = manager.block_pool, manager.usage
    total, free = pool.num_gpu_blocks, pool.get_num_free_blocks()
    usable = total - 1  # the null block is never free, and never in use
    fields = {
        "gpu_blocks_total": total,
        "gpu_blocks_free": free,
        "gpu_kv_used_frac": used_frac,
        "kv_pool_used_frac": {"full": used_frac},
    }
    # The groups of a hybrid model share the pool, so its blocks do not convert to tokens.
    if manager.num_kv_cache_groups == 1:
        fields["kv_tokens_capacity"] = usable * scheduler.block_size
        fields["kv_tokens_used"] = (usable - free) * scheduler.block_size
    return fields


def _lora_fields(scheduler: Any) -> dict[str, Any]:
    if (config := scheduler.lora_config) is None:
        return {}
    adapters = {r.lora_request.lora_int_id for r in scheduler.running if r.lora_request}
    return {"lora_slots": config.max_loras, "lora_slots_used": len(adapters)}


def _blocked_fields(scheduler: Any) -> dict[str, Any]:
    if (blocked := getattr(scheduler, "deferred_waiting", None)) is None:
        return {}
    statuses = [request.status._name_ for request in blocked]
    fields = {"num_waiting_grammar": statuses.count("WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR")}
    if scheduler.connector is not None:
        fields["num_waiting_kv_transfer"] = statuses.count("WAITING_FOR_REMOTE_KVS")
    return fields
