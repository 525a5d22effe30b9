"""Corrupts a request whose id holds `fault-SITE-VALUE`, as a bug in SGLang would.

The ids are those of vllm_faults. This knows nothing of the guard either.
"""

import multiprocessing
import sys

from guard_test_plugins.vllm_faults import after, faults


def register():
    if multiprocessing.parent_process() and "sglang.srt.managers.scheduler" in sys.modules:
        patch_scheduler()


def rows(batch, site):
    return faults(site, batch.rids, [batch.forward_mode.is_decode()] * len(batch.rids))


def patch_scheduler():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch
    from sglang.srt.model_executor.model_runner import ModelRunner

    init_new = ForwardBatch.init_new

    def corrupted(scheduled, runner, **options):
        batch = init_new(scheduled, runner, **options)
        tensors = {
            "token_ids": batch.input_ids,
            "positions": batch.positions,
            "slot_mapping": batch.out_cache_loc,
        }
        for site, tensor in tensors.items():
            for row, value in rows(batch, site):
                tensor[row if batch.extend_start_loc is None else batch.extend_start_loc[row]] = (
                    value
                )
        for row, value in rows(batch, "block_table"):
            table = runner.req_to_token_pool.req_to_token
            table[batch.req_pool_indices[row], batch.seq_lens[row] - 1] = value
        return batch

    def sampled(runner, token_ids, logits, batch):
        for row, value in rows(batch, "sampled_ids"):
            token_ids[row] = value

    ForwardBatch.init_new = staticmethod(corrupted)
    after(ModelRunner, "sample", sampled)
    # Data-parallel attention asks for this, and the CPU's backend lacks it.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda self: 1
