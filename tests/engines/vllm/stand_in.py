"""Just enough of vLLM for quick tests of the guard's rules. tests/integration runs the real one."""

import enum
import sys
import types
from types import SimpleNamespace as Fields

import torch

from guard_telemetry.engines.seam import Seam

BLOCK_TOKENS = 4
Status = enum.Enum("Status", "RUNNING PREEMPTED FINISHED_ERROR")


class Embedding(torch.nn.Module):
    pass


class Output(Fields):
    pass


def install(monkeypatch):
    classes = {
        "VocabParallelEmbedding": Embedding,
        "SupportsMultiModal": type("SupportsMultiModal", (), {}),
        "RequestStatus": Status,
        "EngineCoreOutput": Output,
        "EngineCoreOutputs": lambda: Fields(outputs=[]),
    }
    monkeypatch.setattr(Seam, "load", lambda seam: classes[seam.owner.partition(":")[2]])
    monkeypatch.setattr(Seam, "missing", lambda *_: [])
    stage = Fields(is_first_rank=True, is_last_rank=True)
    for name in ("vllm", "vllm.outputs", "vllm.distributed"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules["vllm.distributed"].get_pp_group = lambda: stage


class Request:
    arrival_time = client_index = num_prompt_tokens = 0
    pooling_params = None
    drop_stale_output = False

    def __init__(self, name, blocks, num_output_tokens):
        self.request_id, self.blocks, self.num_output_tokens = name, blocks, num_output_tokens
        self.status, self.block_hashes, self.kv_transfer_params = Status.RUNNING, [b"true"], {}
        self.sampling_params = Fields(
            prompt_logprobs=None, eos_token_id=2, output_kind=Fields(name="FINAL_ONLY")
        )

    def is_finished(self):
        return self.status is Status.FINISHED_ERROR

    def get_finished_reason(self):
        return "error"

    def take_events(self):
        return None


class Scheduler:
    """All of its blocks are in the prefix cache until they are evicted."""

    connector = None

    def __init__(self):
        self.requests, self.running, self.cached = {}, [], set(range(1, 10))
        self.kv_cache_config = Fields(kv_cache_groups=[])
        parallel = Fields(
            pipeline_parallel_size=1, world_size=1, distributed_executor_backend="uni"
        )
        self.vllm_config = Fields(
            speculative_config=None, parallel_config=parallel, kv_transfer_config=None
        )
        self._pool = [Fields(block_id=block, ref_cnt=0) for block in range(10)]
        self.kv_cache_manager = Fields(
            block_pool=Fields(blocks=self._pool),
            coordinator=Fields(single_type_managers=[Fields(block_size=BLOCK_TOKENS)]),
            evict_blocks=self.cached.difference_update,
            get_block_ids=lambda name: (self.requests[name].blocks,),
        )

    def run(self, name, blocks, num_output_tokens=0):
        request = self.requests[name] = Request(name, blocks, num_output_tokens)
        self.running.append(request)
        for block in blocks:
            self._pool[block].ref_cnt += 1
        return request

    def schedule(self):
        return Fields()

    def update_from_output(self, scheduler_output, model_runner_output):
        return {}

    def finish_requests(self, request_ids, finished_status):
        for name in request_ids:
            self.running.remove(request := self.requests[name])
            self._free(request, finished_status)

    def shutdown(self): ...

    def _preempt_request(self, request, timestamp, drop_stale_output):
        request.drop_stale_output = drop_stale_output
        self._free(request, Status.PREEMPTED)

    def _free(self, request, status):
        for block in request.blocks:
            self._pool[block].ref_cnt -= 1
        request.status, request.blocks = status, []
