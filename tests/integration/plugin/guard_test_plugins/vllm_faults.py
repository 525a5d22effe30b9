"""Corrupts a request whose id holds `fault-SITE-VALUE`, as a bug in vLLM would.

`m` in VALUE is a minus sign. The suffix `-rankN` corrupts on that rank only, and `-decode` waits
for a decode step. This knows nothing of the guard, so it works on an unguarded server too.
"""

import functools
import os
import re

FAULT = re.compile(r"fault-([a-z_]+)-(m?\d+)(?:-rank(\d))?(-decode)?")


def register():
    from vllm.v1.worker.worker_base import WorkerBase

    before(WorkerBase, "__init__", lambda *_, **__: patch_runners())
    if os.environ.get("GUARD_TEST_ASYNC"):  # the default on a GPU, which the CPU platform forbids
        from vllm.platforms.cpu import CpuPlatform

        update = CpuPlatform.check_and_update_config

        def keep_async(config):
            update(config)
            config.scheduler_config.async_scheduling = True

        CpuPlatform.check_and_update_config = staticmethod(keep_async)


def before(owner, name, hook):
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args, **kwargs):
        hook(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, call)


def after(owner, name, hook):
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        hook(self, result, *args)
        return result

    setattr(owner, name, call)


def faults(site, request_ids, computed_tokens):
    """(row, value) for each request that asks for a fault at `site` in this step."""
    import torch.distributed

    for row, request_id in enumerate(request_ids):
        if (fault := FAULT.search(request_id)) and fault[1] == site:
            on_this_rank = fault[3] is None or int(fault[3]) == torch.distributed.get_rank()
            if on_this_rank and (computed_tokens[row] > 0) == bool(fault[4]):
                yield row, int(fault[2].replace("m", "-"))


@functools.cache
def patch_runners():
    patch_v2() if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "1" else patch_v1()


def patch_v1():
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner

    def rows(runner, site):
        batch = runner.input_batch
        return faults(site, batch.req_ids, batch.num_computed_tokens_cpu)

    def last_token(runner, row):
        return runner.query_start_loc.np[row + 1] - 1

    def before_slots(runner, *_):
        # The guard wraps this instance's method, and a bug would come before it.
        tables = runner.input_batch.block_table
        compute = tables.compute_slot_mapping

        def corrupt_then_compute(num_reqs, query_start_loc, positions):
            tables.compute_slot_mapping = compute
            for row, value in rows(runner, "positions"):
                positions[last_token(runner, row)] = value
            for row, value in rows(runner, "block_table"):
                tables[0].block_table.gpu[row, 0] = value
            compute(num_reqs, query_start_loc, positions)

        tables.compute_slot_mapping = corrupt_then_compute

    def inputs(runner, *_):
        for row, value in rows(runner, "token_ids"):
            runner.input_ids.gpu[runner.query_start_loc.np[row]] = value
        for row, value in rows(runner, "slot_mapping"):
            runner.input_batch.block_table[0].slot_mapping.gpu[last_token(runner, row)] = value

    def sampled(runner, output, *_):
        for row, value in rows(runner, "sampled_ids"):
            output.sampled_token_ids[row, 0] = value

    def pipeline_buffers(runner, *_, **__):
        # vLLM makes these in the warm-up run, which an eager CPU server skips.
        if runner.intermediate_tensors is None:
            runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
                runner.max_num_tokens, runner.model_config.dtype, runner.device
            )

    before(GPUModelRunner, "sync_and_gather_intermediate_tensors", pipeline_buffers)
    before(GPUModelRunner, "_prepare_inputs", before_slots)
    after(GPUModelRunner, "_prepare_inputs", inputs)
    after(GPUModelRunner, "_sample", sampled)


def patch_v2():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    def rows(batch, site):
        return faults(site, batch.req_ids, batch.num_computed_tokens_np)

    def inputs(runner, batch, *_):
        for row, value in rows(batch, "token_ids"):
            batch.input_ids[batch.query_start_loc_np[row]] = value
        for row, value in rows(batch, "positions"):
            batch.positions[batch.query_start_loc_np[row + 1] - 1] = value

    def attention(runner, result, batch):
        tables, slots = result
        for row, value in rows(batch, "block_table"):
            tables[0][row, 0] = value
        for row, value in rows(batch, "slot_mapping"):
            slots[0, batch.query_start_loc_np[row + 1] - 1] = value

    def sampled(runner, result, hidden_states, batch, *_):
        for row, value in rows(batch, "sampled_ids"):
            result[0].sampled_token_ids[row, 0] = value

    after(GPUModelRunner, "prepare_inputs", inputs)
    after(GPUModelRunner, "prepare_attn", attention)
    after(GPUModelRunner, "sample", sampled)
