"""What SGLang's configuration says about this rank, the legal values and the features in use."""

from __future__ import annotations

import importlib
from typing import Any

from guard_telemetry.engines import modules

# With these, the table and a step's slots both hold plain rows of the KV pool.
_PLAIN_ALLOCATORS = frozenset(
    {"TokenToKVPoolAllocator", "PagedTokenToKVPoolAllocator", "SWATokenToKVPoolAllocator"}
)


def setting_group(name: str) -> Any:
    """SGLang's resolved settings, such as `parallel` or `schedule`."""
    return getattr(importlib.import_module("sglang.srt.runtime_context"), f"get_{name}")()


def rank_index() -> int:
    parallel = setting_group("parallel")
    return int(parallel.pp_rank * parallel.tp_size + parallel.tp_rank)


def is_elastic() -> bool:
    """Whether ranks may join and leave while the engine runs."""
    return setting_group("exec").moe.elastic_ep_backend is not None


def role(scheduler: Any) -> str | None:
    """`prefill` or `decode` on a disaggregated engine. It can change while the engine runs."""
    mode: str = scheduler.disaggregation_mode.value
    return None if mode == "null" else mode


def why_kv_is_unknown(scheduler: Any) -> str | None:
    """Why the legal KV slots cannot be told here. A guess could repair a slot that is right."""
    parallel, allocator = setting_group("parallel"), scheduler.token_to_kv_pool_allocator
    if parallel.attn_cp_size > 1 or parallel.attn_dcp_size > 1:
        return "context parallelism lays them out by rank"
    if type(allocator).__name__ not in _PLAIN_ALLOCATORS:
        return f"{type(allocator).__name__} numbers its slots in a way of its own"
    return None


def input_id_high(runner: Any) -> int:
    return max(int(runner.model_config.vocab_size), modules.embedded_ids(runner.model))


def draft_position_high(runner: Any) -> int:
    """A draft may run past the context, but not past its own table of positions."""
    lengths = modules.position_table_lengths(runner.model)
    return max(lengths, default=runner.req_to_token_pool.req_to_token.shape[1])


def features(scheduler: Any) -> list[str]:
    parallel, schedule = setting_group("parallel"), setting_group("schedule")
    sizes = {
        "tensor_parallel": parallel.tp_size,
        "pipeline_parallel": parallel.pp_size,
        "data_parallel": parallel.dp_size,
        "attention_data_parallel": parallel.attn_dp_size,
        "page_size": schedule.page_size,
    }
    switches = {
        "chunked_prefill": (schedule.chunked_prefill_size or 0) > 0,
        "hierarchical_cache": scheduler.enable_hierarchical_cache,
        "lora": scheduler.enable_lora,
        "multimodal": scheduler.model_config.is_multimodal,
        "overlap_schedule": not schedule.disable_overlap_schedule,
        "pooling": not scheduler.is_generation,
        "prefix_caching": not scheduler.disable_radix_cache,
    }
    names = [name for name, on in switches.items() if on]
    names += [f"{name}={size}" for name, size in sizes.items() if size > 1]
    if algorithm := setting_group("spec").speculative_algorithm:
        names.append(f"speculative={algorithm.lower()}")
    if disaggregated := role(scheduler):
        names.append(f"disaggregation={disaggregated}")
    return names
