"""All that the plugin needs of vLLM: the seams that it verifies, and the names that it reads."""

from __future__ import annotations

from guard_telemetry.doctor.parts import Engine, Part, seams_in
from guard_telemetry.engines.hooks import Seam
from guard_telemetry.engines.vllm import seams, state
from guard_telemetry.sites import ENGINE_SITES

_DRAFTERS = "vllm.v1.worker.gpu.spec_decode"
_EAGLE = f"{_DRAFTERS}.target_dependent_ar.speculator:TargetDependentARSpeculator"
_STANDALONE = f"{_DRAFTERS}.standalone_ar.speculator:StandaloneARSpeculator"
_BEFORE_0_32 = {
    _EAGLE: f"{_DRAFTERS}.autoregressive.speculator:AutoRegressiveSpeculator",
    _STANDALONE: f"{_DRAFTERS}.draft_model.speculator:PlainDraftModelSpeculator",
}


def _uses(owner: str, fields: str = "", **methods: str) -> Seam:
    """Names and first parameters are separated by spaces."""
    return Seam(owner, {name: words.split() for name, words in methods.items()}, fields.split())


_WORKER = (
    _uses("vllm.plugins", load_general_plugins=""),
    _uses("vllm.envs", "environment_variables"),
    _uses("vllm.distributed", get_pp_group=""),
    _uses("vllm.distributed.parallel_state:GroupCoordinator", "is_first_rank is_last_rank"),
    _uses(
        "vllm.config:VllmConfig",
        "cache_config instance_id kv_transfer_config lora_config model_config parallel_config "
        "scheduler_config speculative_config",
    ),
    _uses(
        "vllm.config:ModelConfig",
        "enable_prompt_embeds enforce_eager hf_text_config is_multimodal_model max_model_len "
        "runner_type served_model_name",
        get_vocab_size="",
    ),
    _uses(
        "vllm.config:ParallelConfig",
        "data_parallel_rank data_parallel_size decode_context_parallel_size "
        "distributed_executor_backend pipeline_parallel_size tensor_parallel_size world_size",
    ),
    _uses(
        "vllm.config:SchedulerConfig",
        "async_scheduling enable_chunked_prefill max_num_batched_tokens max_num_seqs",
    ),
    _uses("vllm.config:CacheConfig", "enable_prefix_caching"),
    _uses("vllm.config:SpeculativeConfig", "method num_speculative_tokens"),
    _uses("vllm.v1.core.sched.output:SchedulerOutput", "total_num_scheduled_tokens"),
    _uses("vllm.v1.kv_cache_interface:KVCacheConfig", "kv_cache_groups num_blocks"),
    _uses("vllm.v1.outputs:AsyncModelRunnerOutput", get_output=""),
    _uses("vllm.v1.outputs:ModelRunnerOutput", "req_ids"),
)
_RUNNER_V1 = (
    *(seams.RUNNER_V1, seams.BATCH_V1, seams.TABLES_V1, seams.TABLE_V1),
    _uses(seams.RUNNER_V1.owner, "vllm_config", get_model=""),
    _uses("vllm.v1.utils:CpuGpuBuffer", "gpu np"),
    _uses("vllm.v1.outputs:SamplerOutput", "sampled_token_ids"),
)
_RUNNER_V2 = (
    *(seams.RUNNER_V2, seams.BATCH_V2, seams.TABLES_V2),
    _uses(seams.RUNNER_V2.owner, "vllm_config", get_model=""),
    _uses("vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor", "gpu"),
    _uses("vllm.v1.worker.gpu.sample.output:SamplerOutput", "sampled_token_ids"),
)
_DRAFTER_V2 = (
    seams.DRAFTER_V2,
    _uses("vllm.v1.worker.gpu.input_batch:InputBuffers", "input_ids positions"),
    *(
        _uses(owner, _run_model="num_tokens attn_metadata slot_mappings")
        for owner in (
            _EAGLE,
            f"{_DRAFTERS}.dflash.speculator:DFlashSpeculator",
            f"{_DRAFTERS}.multi_module_mtp.speculator:MultiModuleMTPSpeculator",
        )
    ),
)
_DRAFT_MODEL_V2 = (
    _uses(_STANDALONE, _run_model="input_ids positions attn_metadata slot_mappings"),
)
_SCHEDULER = (
    *(seams.SCHEDULER, seams.KV_MANAGER, seams.REQUEST, seams.OUTPUT),
    _uses("vllm.v1.request:RequestStatus", "FINISHED_ERROR"),
    _uses(
        "vllm.v1.engine:EngineCoreOutput",
        "events finish_reason new_token_ids pooling_output request_id",
    ),
    _uses("vllm.v1.engine:EngineCoreOutputs", "outputs"),
    _uses("vllm.v1.core.block_pool:BlockPool", "blocks"),
    _uses("vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator", "single_type_managers"),
    _uses("vllm.v1.core.single_type_kv_cache_manager:SingleTypeKVCacheManager", "block_size"),
)
_STATE = (
    *state.SEAMS,
    _uses(
        seams.REQUEST.owner, "num_computed_tokens num_in_flight_tokens num_prompt_tokens num_tokens"
    ),
    _uses("vllm.v1.core.block_pool:BlockPool", "num_gpu_blocks", get_num_free_blocks=""),
    _uses(
        "vllm.v1.core.sched.output:SchedulerOutput",
        "preempted_req_ids scheduled_cached_reqs scheduled_new_reqs",
    ),
    _uses("vllm.v1.core.sched.output:NewRequestData", "req_id"),
    _uses("vllm.v1.engine:EngineCoreOutput", "prefill_stats"),
    _uses("vllm.v1.metrics.stats:PrefillStats", "num_cached_tokens num_computed_tokens"),
)
_METRICS = (
    _uses("vllm.engine.arg_utils:AsyncEngineArgs", from_cli_args="args"),
    _uses("vllm.v1.metrics.prometheus", get_prometheus_registry=""),
    _uses("vllm.entrypoints.serve.instrumentator.metrics", get_prometheus_registry=""),
)

_NO_DRAFTS = "drafts are not checked"
_PARTS = (
    Part("V1 runner", _RUNNER_V1, "that runner is unguarded", ENGINE_SITES, optional=True),
    Part("V2 runner", _RUNNER_V2, "that runner is unguarded", ENGINE_SITES, optional=True),
    Part("V1 drafters", [seams.DRAFTER_V1], _NO_DRAFTS, optional=True),
    Part("V2 drafters", _DRAFTER_V2, _NO_DRAFTS, optional=True),
    Part("V2 draft model", _DRAFT_MODEL_V2, _NO_DRAFTS, optional=True),
    Part("scheduler", _SCHEDULER, "a repaired request is not ended or kept out of the cache"),
    Part("state", _STATE, "no state record is published"),
    Part("metrics", _METRICS, "/metrics lacks the guard's series"),
)
VLLM = Engine(
    "vllm",
    "vLLM",
    plugin_group="vllm.general_plugins",
    allow_list="VLLM_PLUGINS",
    core=Part("worker", [*seams_in(seams, besides=_PARTS), *_WORKER], "nothing is guarded"),
    parts=_PARTS,
    old_names=_BEFORE_0_32,
)
