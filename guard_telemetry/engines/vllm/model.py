"""What vLLM's configuration says about the legal values and the features in use."""

from __future__ import annotations

import os
import re
from typing import Any

from guard_telemetry.engines import modules

_RANDOM_SUFFIX = re.compile(r"-[0-9a-f]{8}$")


def client_id(request_id: str) -> str:
    """The id without the suffix that vLLM adds for itself."""
    if os.environ.get("VLLM_DISABLE_REQUEST_ID_RANDOMIZATION", "0") != "0":
        return request_id
    return _RANDOM_SUFFIX.sub("", request_id)


def engine_key(config: Any) -> str | None:
    """Names the channel from ranks to their scheduler. None if it sees every rank's output."""
    parallel = config.parallel_config
    if parallel.world_size == 1 or parallel.distributed_executor_backend == "external_launcher":
        return None
    replica = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    return f"{config.instance_id}/{replica}"


def bypasses_worker(config: Any) -> bool:
    """The older Ray executor calls the model runner itself."""
    import vllm.envs

    uses_ray = config.parallel_config.distributed_executor_backend == "ray"
    return uses_ray and not getattr(vllm.envs, "VLLM_USE_RAY_V2_EXECUTOR_BACKEND", True)


def features(config: Any) -> list[str]:
    parallel, model = config.parallel_config, config.model_config
    sizes = {
        "tensor_parallel": parallel.tensor_parallel_size,
        "pipeline_parallel": parallel.pipeline_parallel_size,
        "data_parallel": parallel.data_parallel_size,
    }
    switches = {
        "async_scheduling": config.scheduler_config.async_scheduling,
        "chunked_prefill": config.scheduler_config.enable_chunked_prefill,
        "compiled": not model.enforce_eager,
        "kv_connector": config.kv_transfer_config,
        "lora": config.lora_config,
        "multimodal": model.is_multimodal_model,
        "pooling": model.runner_type == "pooling",
        "prefix_caching": config.cache_config.enable_prefix_caching,
        "prompt_embeds": model.enable_prompt_embeds,
    }
    names = [name for name, on in switches.items() if on]
    names += [f"{name}={size}" for name, size in sizes.items() if size > 1]
    if config.speculative_config:
        names.append(f"speculative={config.speculative_config.method}")
    return names


def input_id_high(config: Any, model: Any) -> int:
    return max(int(config.get_vocab_size()), modules.embedded_ids(model))


def has_placeholders_past_vocabulary(model: Any) -> bool:
    """Some multimodal models mark an image's place with such ids, and mask them themselves."""
    return any(getattr(module, "_has_oov_mm_tokens", False) for module in model.modules())


def draft_position_high(drafter: Any) -> int:
    """A draft may run past the context, but not past its own table of positions."""
    config = drafter.draft_model_config
    learned = getattr(config.hf_text_config, "max_position_embeddings", 0)
    lengths = modules.position_table_lengths(drafter.model)
    return min(lengths, default=max(learned, config.max_model_len))
