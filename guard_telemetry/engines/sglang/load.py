"""The load of an SGLang scheduler, read from its own lists and observers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from guard_telemetry.engines.sglang import model

FULL_POOL_USAGE = 0.9  # what SGLang's own utilization takes for a full KV pool
_RUNNING = ("DECODING", "PREFILL_LAUNCHED", "CHUNKED", "DLLM", "HISPARSE_STAGING")
_AWAITING_KV = ("PD_PREALLOC", "PD_RECEIVING")
_WAITING = (
    *("WAITING", "GRAMMAR", "PD_BOOTSTRAP", "PD_ROOM_WAITERS", "PD_RETRACTED", "PD_HELD"),
    *_AWAITING_KV,
)


def scheduler_fields(scheduler: Any, launched: Mapping[Any, int]) -> dict[str, Any]:
    """`launched` has the tokens left of each prefill whose step has not come back yet.

    SGLang files such a request as decoding, and its chunk as computed, from the launch on.
    """
    lists = {kind.name: requests for kind, requests in scheduler.request_lists().items()}
    loads = scheduler.load_inquirer.get_loads()
    running = [request for name in _RUNNING for request in lists.get(name, ())]
    waiting = sum(len(lists.get(name, ())) for name in _WAITING)

    prefills = {request: launched[request] for request in running if request in launched}
    queued_tokens = loads.num_waiting_uncached_tokens + sum(r.seqlen for r in lists["GRAMMAR"])
    if (chunked := scheduler.chunked_req) is not None:
        queued_tokens -= max(0, chunked.seqlen - chunked.prefix_len)  # it is counted as running
        prefills.setdefault(chunked, chunked.seqlen - (chunked.extend_end or chunked.prefix_len))

    pools = scheduler.pool_stats_observer.get_pool_stats()
    utilization = max(
        len(running) / loads.max_running_requests, pools.get_max_pool_usage() / FULL_POOL_USAGE
    )
    role = model.role(scheduler)
    return {
        "role": role,
        "num_running": len(running),
        "num_waiting": waiting,
        "pending_prefill_tokens": sum(prefills.values()) + queued_tokens,
        "ongoing_decode_tokens": sum([r.seqlen for r in running if r not in prefills]),
        "num_prefilling": len(prefills),
        "max_prefill_remaining": max(prefills.values(), default=0),
        "request_slots": loads.max_running_requests,
        "request_slots_used": len(running),
        "load_tokens": loads.num_total_tokens,
        "kv_tokens_capacity": loads.max_total_num_tokens,
        "utilization_frac": None if role == "prefill" else round(utilization, 6),
        "new_token_frac": round(scheduler.new_token_ratio_tracker.current, 6),
        "num_paused": len(running) + waiting if scheduler.pause_state.paused else 0,
        "num_waiting_grammar": len(lists["GRAMMAR"]),
        **_pool_fields(pools, scheduler.page_size),
        **(_lora_fields(scheduler.metrics_reporter) if scheduler.enable_lora else {}),
        **(_transfer_fields(scheduler.metrics_reporter, lists) if role else {}),
    }


def _pool_fields(pools: Any, page_size: int) -> dict[str, Any]:
    used_tokens, used_frac = pools.get_kv_token_stats()
    window = pools.target_window_stats()
    shares = {
        "full": pools.full_token_usage,
        "swa": window.token_usage if window else None,
        "mamba": pools.mamba_usage,
    }
    return {
        "gpu_blocks_total": pools.full_capacity // page_size,
        "gpu_blocks_free": (pools.full_available_size + pools.full_evictable_size) // page_size,
        "gpu_kv_used_frac": used_frac,
        "kv_tokens_used": used_tokens,
        "kv_pool_used_frac": {pool: share for pool, share in shares.items() if share is not None},
    }


def _lora_fields(reporter: Any) -> dict[str, Any]:
    reporter._update_lora_metrics()
    stats = reporter.stats
    return {
        "lora_slots": stats.lora_pool_slots_total,
        "lora_slots_used": stats.lora_pool_slots_used,
    }


def _transfer_fields(reporter: Any, lists: Mapping[str, Any]) -> dict[str, Any]:
    """SGLang has 0 for a transfer's figures until it has sent one."""
    queues = {name[3:].lower(): len(each) for name, each in lists.items() if name[:3] == "PD_"}
    return {
        "disaggregation_queues": queues,
        "num_waiting_kv_transfer": sum(len(lists.get(name, ())) for name in _AWAITING_KV),
        "kv_transfer_bytes_per_s": reporter.kv_transfer_speed_gb_s * 2**30 or None,
        "kv_transfer_latency_s": reporter.kv_transfer_latency_ms / 1000 or None,
    }
