"""The step history in a vLLM worker. It is written from the scheduler's output, on entry."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from guard_telemetry.engines import history
from guard_telemetry.engines.hooks import Function, Hooks
from guard_telemetry.engines.vllm import model, seams, state
from guard_telemetry.engines.vllm.history_server import folder_name
from guard_telemetry.reports.history import ring
from guard_telemetry.reports.history.member import say_history_is_off
from guard_telemetry.reports.history.recorder import Recorder
from guard_telemetry.runtime import guard

if TYPE_CHECKING:
    from guard_telemetry.engines.rank import Rank

_GRAPHS = {"NONE": ring.EAGER, "PIECEWISE": ring.PIECEWISE, "FULL": ring.FULL}
_ARGUMENTS = {
    "dtype": "model_config.dtype",
    "quantization": "model_config.quantization",
    "max-model-len": "model_config.max_model_len",
    "enforce-eager": "model_config.enforce_eager",
    "enable-sleep-mode": "model_config.enable_sleep_mode",
    "block-size": "cache_config.block_size",
    "kv-cache-dtype": "cache_config.cache_dtype",
    "kv-cache-memory-bytes": "cache_config.kv_cache_memory_bytes",
    "gpu-memory-utilization": "cache_config.gpu_memory_utilization",
    "max-num-seqs": "scheduler_config.max_num_seqs",
    "max-num-batched-tokens": "scheduler_config.max_num_batched_tokens",
    "scheduling-policy": "scheduler_config.policy",
    "tensor-parallel-size": "parallel_config.tensor_parallel_size",
    "pipeline-parallel-size": "parallel_config.pipeline_parallel_size",
    "data-parallel-size": "parallel_config.data_parallel_size",
    "decode-context-parallel-size": "parallel_config.decode_context_parallel_size",
    "enable-expert-parallel": "parallel_config.enable_expert_parallel",
    "disable-custom-all-reduce": "parallel_config.disable_custom_all_reduce",
    "distributed-executor-backend": "parallel_config.distributed_executor_backend",
    "attention-backend": "attention_config.backend",
    "compilation-config.cudagraph_mode": "compilation_config.cudagraph_mode",
    "speculative-config.method": "speculative_config.method",
    "speculative-config.num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "kv-transfer-config.kv_connector": "kv_transfer_config.kv_connector",
    "kv-transfer-config.kv_role": "kv_transfer_config.kv_role",
    "max-loras": "lora_config.max_loras",
    "max-lora-rank": "lora_config.max_lora_rank",
}


def attach(worker: Any, rank: Rank, hooks: Hooks) -> None:
    """Call it after `rank.start()`, and before the guard wraps the steps and so counts them."""
    with history.or_else_no_history():
        config = worker.vllm_config
        parallel = config.parallel_config
        backends = (parallel.distributed_executor_backend, parallel.data_parallel_backend)
        recorder = history.start_recorder(
            rank,
            folder_name(config),
            state.engine_id(config),
            config.model_config.model,
            history.arguments_in_force(config, _ARGUMENTS),
            added_to_ids=model.added_to_ids(),
            is_killed_to_stop="ray" in backends,
        )
        if recorder:
            StepWriter(recorder, rank).hook(worker, hooks)


class StepWriter:
    def __init__(self, recorder: Recorder, rank: Rank) -> None:
        self._recorder, self._ring, self._rank = recorder, recorder.ring, rank
        self._is_off = False

    def hook(self, worker: Any, hooks: Hooks) -> None:
        runner = worker.model_runner
        stepped = runner if model.bypasses_worker(worker.vllm_config) else worker
        hooks.around(stepped, "execute_model", self._execute_model)
        hooks.around(stepped, "sample_tokens", self._sample_tokens)
        for name in seams.DUMMY_STEPS:
            if hasattr(worker, name):
                hooks.around(worker, name, self._run_dummy)
        if not seams.GRAPHS_V1.missing_from(runner):
            hooks.after(runner, "_determine_batch_execution_and_padding", self._note_graph_v1)
        elif not seams.GRAPHS_V2.missing_from(runner):
            hooks.before(runner, "prepare_inputs", self._note_graph_v2)

    def _execute_model(
        self, run: Function, /, scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_step = scheduler_output.total_num_scheduled_tokens and not self._rank.is_warming_up
        if not is_step or self._is_off:
            return run(scheduler_output, *args, **kwargs)
        try:
            slot = self._begin(scheduler_output)
        except Exception as error:
            self._is_off, slot = True, self._ring.slot
            say_history_is_off(error)
        output = self._recorder.run(slot, run, (scheduler_output, *args), kwargs)
        if output is not None and _follow_waits(output.__class__):  # a model that samples nothing
            output._guard_telemetry_step = (self._recorder, slot)
        return output

    def _begin(self, step: Any) -> int:
        cached, new = step.scheduled_cached_reqs, step.scheduled_new_reqs
        ids, computed = cached.req_ids, cached.num_computed_tokens
        tokens, number = step.total_num_scheduled_tokens, guard.activity.steps
        if not new and tokens == len(ids):  # most steps: one token each
            return self._ring.begin(number, ring.DECODE, ids, tokens, 0, computed, ())
        ids = ids + [request.req_id for request in new]
        computed = computed + [request.num_computed_tokens for request in new]
        scheduled = list(map(step.num_scheduled_tokens.__getitem__, ids))
        drafts = sum(map(len, step.scheduled_spec_decode_tokens.values()))
        prefills = len(new) + cached.num_output_tokens.count(0)
        phase = ring.phase_of(prefills, len(ids))
        return self._ring.begin(number, phase, ids, tokens, drafts, computed, scheduled)

    def _sample_tokens(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._rank.is_warming_up:
            return run(*args, **kwargs)
        slot = self._ring.slot
        output = self._recorder.run(slot, run, args, kwargs)
        if output is not None and _follow_waits(output.__class__):
            output._guard_telemetry_step = (self._recorder, slot)
        return output

    def _run_dummy(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        slot = self._ring.begin(guard.activity.steps, ring.DUMMY, (), ring.UNKNOWN, 0, (), ())
        return self._recorder.run(slot, run, args, kwargs)

    def _note_graph_v1(self, result: Any, *_: Any, **__: Any) -> None:
        self._ring.note_graph(_GRAPHS[result[0]._name_], result[1].num_tokens)

    def _note_graph_v2(self, _step: Any, _state: Any, batch_desc: Any, *_: Any, **__: Any) -> None:
        self._ring.note_graph(_GRAPHS[batch_desc.cg_mode._name_], batch_desc.num_tokens)


@functools.cache
def _follow_waits(output_class: Any) -> bool:
    """On a GPU, a stuck kernel or a CUDA error shows only in the wait for the step's output."""
    if (get_output := getattr(output_class, "get_output", None)) is None:
        return False

    @functools.wraps(get_output)
    def get_recorded_output(self: Any) -> Any:
        recorder, slot = getattr(self, "_guard_telemetry_step", (None, 0))
        return recorder.run(slot, get_output, (self,), {}) if recorder else get_output(self)

    if can_be_marked := bool(output_class.__dictoffset__):
        output_class.get_output = get_recorded_output
    return can_be_marked
