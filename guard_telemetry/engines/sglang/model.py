"""What SGLang's configuration says about this rank, the legal values and the features in use."""

from __future__ import annotations

from typing import Any

from guard_telemetry.engines import modules
from guard_telemetry.engines.sglang import seams


def setting_group(name: str) -> Any:
    """SGLang's resolved settings, such as `parallel` or `schedule`."""
    return getattr(seams.SETTINGS.load(), f"get_{name}")()


def parallel() -> Any:
    return setting_group("parallel")


def rank_index() -> int:
    return int(parallel().pp_rank * parallel().tp_size + parallel().tp_rank)


def is_last_stage() -> bool:
    return bool(parallel().pp_rank == parallel().pp_size - 1)


def splits_context() -> bool:
    return bool(parallel().attn_cp_size > 1 or parallel().attn_dcp_size > 1)


def is_elastic() -> bool:
    """Whether ranks may join and leave while the engine runs."""
    return setting_group("exec").moe.elastic_ep_backend is not None


def role(scheduler: Any) -> str | None:
    """`prefill` or `decode` on a disaggregated engine. It can change while the engine runs."""
    mode: str = scheduler.disaggregation_mode.value
    return None if mode == "null" else mode


def has_plain_slots(scheduler: Any) -> bool:
    kind = type(scheduler.token_to_kv_pool_allocator)
    return kind in [seam.load() for seam in seams.PLAIN_ALLOCATORS]


def plain_pool(scheduler: Any) -> Any:
    """The KV pool, if all that it holds for a token is one row of each layer's buffers."""
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    if type(pool) is seams.HYBRID_POOL.load():
        pool = pool.full_kv_pool  # SGLang clears a Mamba state itself, when it hands it out
    if type(pool) is seams.HEADS_POOL.load():
        return None if pool.is_quantized_kv_cache else pool
    return pool if type(pool) is seams.LATENT_POOL.load() else None


def has_outer_store(scheduler: Any) -> bool:
    """Whether cached KV is also written where this engine's evictions do not reach."""
    memory = setting_group("memory")
    others = (
        memory.enable_lmcache,
        memory.enable_flexkv,
        memory.enable_unified_cache_external_linker,
    )
    return bool(scheduler.enable_hicache_storage or any(others))


def shares_memory() -> bool:
    """Under confidential computing, the host does not see what a kernel writes to pinned memory."""
    return not seams.DEVICES.load().is_confidential_compute()


def input_id_high(runner: Any) -> int:
    embedded = modules.embedded_ids(runner.model, seams.EMBEDDING.load())
    return max(int(runner.model_config.vocab_size), embedded)


def trained_tokens(runner: Any) -> int:
    return int(seams.HF_CONFIGS.load().get_context_length(runner.model_config.hf_text_config))


def position_high(runner: Any, longest: int) -> int:
    """`longest`, unless it was allowed past the model's table of positions."""
    if longest <= (trained := trained_tokens(runner)):
        return longest
    return min(longest, modules.position_rows(runner.model, trained) or longest)


def features(scheduler: Any) -> list[str]:
    ranks, schedule = parallel(), setting_group("schedule")
    sizes = {
        "tensor_parallel": ranks.tp_size,
        "pipeline_parallel": ranks.pp_size,
        "data_parallel": ranks.dp_size,
        "attention_data_parallel": ranks.attn_dp_size,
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
