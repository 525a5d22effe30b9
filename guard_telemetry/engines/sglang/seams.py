"""Every name of SGLang's that the guard hooks or reads."""

from __future__ import annotations

import inspect

from guard_telemetry.engines.hooks import Seam

REMEDY = "Run 'guard-telemetry doctor', and use a release from docs/support.md."
_PARTS = "sglang.srt.managers.scheduler_components"

ENGINE = Seam("sglang.srt.entrypoints.engine:Engine", {"_launch_subprocesses": ("server_args",)})
TOKENIZER_MANAGER = Seam(
    "sglang.srt.managers.tokenizer_manager:TokenizerManager",
    {"_validate_one_request": ("obj", "input_ids")},
    ("model_config", "tokenizer"),
)
SCHEDULER = Seam(
    "sglang.srt.managers.scheduler:Scheduler",
    {
        "init_model_worker": (),
        "init_all_cuda_graphs": (),
        "run_batch": ("batch",),
        "process_batch_result": ("batch", "result"),
        "request_lists": (),
        "on_idle": (),
        "is_fully_idle": (),
        "flush_cache": ("empty_cache",),
        "release_host_resources": (),
    },
    (
        *("attn_cp_group", "attn_tp_group", "draft_worker", "forward_ct", "is_generation"),
        *("model_worker", "req_to_token_pool", "spec_algorithm", "token_to_kv_pool_allocator"),
        *("decode_offload_manager", "running_batch", "tp_group", "tp_worker", "tree_cache"),
        "weight_updater",
    ),
)
RUNNER = Seam(
    "sglang.srt.model_executor.model_runner:ModelRunner",
    {"forward": ("forward_batch",), "sample": ("logits_output", "forward_batch")},
    ("device", "gpu_id", "model", "model_config", "req_to_token_pool"),
)
# Not `recapture_decode_cuda_graph`, which the weight updater has taken before any hook is on.
RUNNER_CAPTURES = ("init_decode_cuda_graph", "_recapture_elastic_cuda_graphs")
MODEL_CONFIG = Seam(
    "sglang.srt.configs.model_config:ModelConfig",
    fields=("context_len", "is_multimodal", "token_id_vocab_size", "vocab_size"),
)
WEIGHT_UPDATER = Seam(
    f"{_PARTS}.weight_updater:SchedulerWeightUpdaterManager",
    fields=("memory_saver_adapter", "offload_tags"),
)
FORWARD_BATCH = Seam(
    "sglang.srt.model_executor.forward_batch_info:ForwardBatch",
    {"contains_mm_inputs": ()},
    (
        *("batch_size", "extend_start_loc", "forward_mode", "input_ids", "out_cache_loc"),
        *("positions", "ragged_verify_layout", "req_pool_indices", "rids", "seq_lens"),
    ),
)
SCHEDULE_BATCH = Seam(
    "sglang.srt.managers.schedule_batch:ScheduleBatch",
    fields=(
        *("chunked_req", "decoding_reqs", "forward_iter", "forward_mode", "prefix_lens"),
        *("req_pool_indices", "reqs"),
    ),
)
RESULT = Seam(
    "sglang.srt.managers.utils:GenerationBatchResult",
    fields=("accept_lens", "copy_done", "next_token_ids"),
)
REQUEST = Seam(
    "sglang.srt.managers.req:Req",
    {"finished": (), "request_discard": ("reason",), "request_finish": ("reason",)},
    ("kv", "rid", "skip_radix_cache_insert", "to_finish", "vocab_size"),
)
REQUEST_KV = Seam(
    "sglang.srt.managers.req:ReqKvInfo",
    fields=("cache_protected_len", "holds_kv", "kv_allocated_len", "req_pool_idx"),
)
ABORT = Seam("sglang.srt.managers.req_types:FINISH_ABORT")
SPECULATIVE_WORKER = Seam(
    "sglang.srt.speculative.base_spec_worker:BaseSpecWorker", {"_draft_model_runners": ()}
)

SCHEDULER_STATE = Seam(
    SCHEDULER.owner,
    {
        "_process_input_request": (),
        "_record_scheduler_state_for_paused_engine": (),
        "request_lists": (),
    },
    (
        *("chunked_req", "disaggregation_mode", "enable_lora", "load_inquirer"),
        *("metrics_reporter", "new_token_ratio_tracker", "page_size", "pause_state"),
        *("pool_stats_observer", "request_retirer"),
    ),
)
REPORTER = Seam(
    f"{_PARTS}.metrics_reporter:SchedulerMetricsReporter",
    {
        "report_prefill_stats": ("batch", "prefill_stats"),
        "update_spec_metrics": ("bs", "num_correct_drafts"),
        "_active_spec_config_snapshot": (),
        "_update_lora_metrics": (),
    },
    ("forward_pass_device_timer", "kv_transfer_latency_ms", "kv_transfer_speed_gb_s", "stats"),
)
# Without one of these there is no state record, but the guards work.
STATE = (
    SCHEDULER_STATE,
    REPORTER,
    Seam(f"{_PARTS}.load_inquirer:SchedulerLoadInquirer", {"get_loads": ()}),
    Seam(f"{_PARTS}.request_retirer:RequestRetirer", {"retract": ("req",)}),
    Seam(
        f"{_PARTS}.request_list:ListKind",
        fields=("CHUNKED", "DECODING", "GRAMMAR", "PREFILL_LAUNCHED", "WAITING"),
    ),
    Seam(
        f"{_PARTS}.pool_stats_observer:PoolStats",
        {"get_kv_token_stats": (), "get_max_pool_usage": (), "target_window_stats": ()},
        (
            *("full_available_size", "full_capacity", "full_evictable_size"),
            *("full_token_usage", "mamba_usage"),
        ),
    ),
    Seam(
        "sglang.srt.managers.load_snapshot:LoadSnapshot",
        fields=(
            *("max_running_requests", "max_total_num_tokens", "num_total_tokens"),
            "num_waiting_uncached_tokens",
        ),
    ),
    Seam(REQUEST.owner, fields=("extend_end", "output_ids", "prefix_len", "seqlen")),
    Seam(
        RESULT.owner,
        fields=(
            *("can_run_cuda_graph", "emitted_accept_tokens", "expert_distribution_metrics"),
            "output_emitted",
        ),
    ),
)

VARIABLES = Seam(
    "sglang.srt.environ:Envs",
    fields=(
        *("SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION", "SGLANG_OPT_SCHEDULER_SHM_SYNC"),
        *("SGLANG_RUST_SERVER", "SGLANG_SCHEDULER_SKIP_ALL_GATHER"),
    ),
)
SLEEPING_SCHEDULER = Seam(
    SCHEDULER.owner,
    {
        "ingest_requests": (),
        "process_input_requests": ("recv_reqs",),
        "is_fully_idle": (),
        "on_idle": (),
        "_record_scheduler_state_for_paused_engine": (),
    },
    (
        *("deferred_responses", "forward_ct", "idle_sleeper", "input_blocker", "ipc_channels"),
        *("mm_receiver", "pause_state", "tp_group"),
    ),
)
# Without one of these VLLM_E2_GUARD_SAVE saves less, but the guards work.
SAVINGS = (
    VARIABLES,
    SLEEPING_SCHEDULER,
    Seam(f"{_PARTS}.idle_sleeper:IdleSleeper", fields=("poller",)),
    Seam(f"{_PARTS}.ipc_channels:SchedulerIpcChannels", fields=("recv_from_tokenizer",)),
    Seam(
        "sglang.srt.arg_groups.fields.parallel:Parallel",
        fields=("enable_dp_attention_local_control_broadcast", "nnodes"),
    ),
    Seam("sglang.srt.arg_groups.fields.exec_:ExecMoe", fields=("elastic_ep_backend",)),
    Seam(
        "sglang.srt.entrypoints.http_server",
        {"get_global_state": ()},
        ("HEALTH_CHECK_TIMEOUT", "ServerStatus", "app"),
    ),
    Seam(
        "sglang.srt.managers.tokenizer_manager:TokenizerManager",
        fields=("gracefully_exit", "server_status"),
    ),
)


def missing_from_class(seam: Seam) -> list[str]:
    """For a class that has no instance before the first request."""
    owner = seam.load()
    # A plain class's fields show only as names that its __init__ uses.
    known = {*dir(owner), *getattr(owner, "__dataclass_fields__", ())}
    known.update(inspect.unwrap(owner.__init__).__code__.co_names)
    return [f"{owner.__name__}.{n}" for n in (*seam.methods, *seam.fields) if n not in known]
