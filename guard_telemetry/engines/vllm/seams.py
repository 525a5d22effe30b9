"""The names of vLLM's that the guard verifies at its start, and how releases differ.

What it reads besides is listed in doctor/vllm_parts.py, for the check of a release's source.
"""

from __future__ import annotations

from typing import Any

from guard_telemetry.engines.hooks import Seam

REMEDY = "Run 'guard-telemetry doctor', and use a release from docs/support.md."
FORK_READER = "vllm.v1.worker.guard_telemetry"

WORKER_BASE = Seam("vllm.v1.worker.worker_base:WorkerBase", fields=("vllm_config", "rank"))
WORKER = Seam(
    "vllm.v1.worker.gpu_worker:Worker",
    {
        "compile_or_warm_up_model": (),
        "execute_model": ("scheduler_output",),
        "sample_tokens": (),
        "execute_dummy_batch": (),
        "sleep": (),
        "wake_up": ("tags",),
        "shutdown": (),
    },
    ("model_runner", "device"),
)
# Hooked where a release has them.
WORKER_RUNS_MODEL = ("sample_tokens", "execute_dummy_batch", "probe_forward")
WORKER_MOVES_MEMORY = ("extend_kv_cache", "discard", "elastic_ep_execute")

RUNNER_V1 = Seam(
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner",
    {"_prepare_inputs": ("scheduler_output",), "_get_slot_mappings": (), "_sample": ()},
    ("input_batch", "input_ids", "is_token_ids", "kv_cache_config", "query_start_loc", "seq_lens"),
)
BATCH_V1 = Seam(
    "vllm.v1.worker.gpu_input_batch:InputBatch",
    fields=("block_table", "num_computed_tokens_cpu", "num_prompt_tokens", "req_ids"),
)
TABLES_V1 = Seam(
    "vllm.v1.worker.block_table:MultiGroupBlockTable",
    {"compute_slot_mapping": ("num_reqs", "query_start_loc", "positions")},
    ("block_tables",),
)
TABLE_V1 = Seam(
    "vllm.v1.worker.block_table:BlockTable",
    fields=("block_size", "block_table", "slot_mapping"),
)
DRAFTER_V1 = Seam(
    "vllm.v1.spec_decode.llm_base_proposer:SpecDecodeBaseProposer",
    {"_get_slot_mapping": ("num_tokens",)},
    ("draft_model_config", "input_ids", "model", "supports_mm_inputs"),
)

RUNNER_V2 = Seam(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
    {
        "prepare_inputs": ("scheduler_output",),
        "prepare_attn": ("input_batch",),
        "sample": ("hidden_states", "input_batch"),
    },
    ("block_tables", "kv_cache_config", "speculator"),
)
BATCH_V2 = Seam(
    "vllm.v1.worker.gpu.input_batch:InputBatch",
    fields=(
        *("idx_mapping", "input_ids", "is_prefilling_np", "num_computed_tokens_np"),
        *("num_draft_tokens", "num_reqs", "num_tokens", "positions", "query_start_loc"),
        *("req_ids", "seq_lens"),
    ),
)
TABLES_V2 = Seam(
    "vllm.v1.worker.gpu.block_table:BlockTables",
    fields=("block_sizes", "block_tables", "cp_size", "input_block_tables"),
)
DRAFTER_V2 = Seam(
    "vllm.v1.worker.gpu.spec_decode.speculator:DraftModelSpeculator",
    fields=("draft_model_config", "input_buffers", "model"),
)

OUTPUT = Seam("vllm.v1.outputs:ModelRunnerOutput", fields=("num_nans_in_logits",))
SCHEDULER = Seam(
    "vllm.v1.core.sched.scheduler:Scheduler",
    {
        "schedule": (),
        "update_from_output": ("scheduler_output", "model_runner_output"),
        "finish_requests": ("request_ids", "finished_status"),
        "_preempt_request": ("request", "timestamp"),
        "shutdown": (),
    },
    ("connector", "kv_cache_manager", "requests", "running", "vllm_config"),
)
KV_MANAGER = Seam(
    "vllm.v1.core.kv_cache_manager:KVCacheManager",
    {"evict_blocks": ("block_ids",), "get_block_ids": ("request_id",)},
    ("block_pool", "coordinator"),
)
REQUEST = Seam(
    "vllm.v1.request:Request",
    {"get_finished_reason": (), "is_finished": (), "take_events": ()},
    (
        *("arrival_time", "block_hashes", "cache_salt", "client_index"),
        *("num_output_tokens", "num_prompt_tokens", "pooling_params", "request_id"),
    ),
)


def columns_per_block(tables: Any, group: int) -> int:
    """Through 0.31 the V2 runner's tables hold kernel blocks; from 0.32 they hold whole blocks."""
    split = getattr(tables, "blocks_per_kv_block", None)
    return 1 if split is None else int(split[group])


def columns_per_block_v1(table: Any) -> int:
    """The same holds for the V1 runner, which has a table object for each group."""
    return int(getattr(table, "blocks_per_kv_block", 1))


def block_count(kv_cache_config: Any, group: int) -> int:
    """A group that lives on the host has a pool of its own."""
    if getattr(kv_cache_config.kv_cache_groups[group], "host_resident", False):
        return int(kv_cache_config.hisparse_host_num_blocks)
    return int(kv_cache_config.num_blocks)


def error_fields(message: str) -> dict[str, Any]:
    """From 0.32 a request's error can carry a message to its client."""
    import vllm.outputs

    error = getattr(vllm.outputs, "RequestError", None)
    return {} if error is None else {"error": error("bounds_guard", message)}
