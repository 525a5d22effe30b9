"""A scheduler in SGLang's shape, for what its CPU build cannot be made to do.

That is: images, speculation, pipeline stages, a device that runs late, and a release that lacks a
seam. The guard inside is real. tests/integration runs the real scheduler.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import torch

import guard_telemetry as gt
from tests.integration.servers import wait_until

VOCABULARY, CONTEXT, SLOTS = 100, 16, 64


@dataclass(frozen=True)
class ForwardMode:
    name: str

    def is_extend_without_speculative(self):
        return self.name == "EXTEND"

    is_extend = is_extend_without_speculative

    def is_decode(self):
        return self.name == "DECODE"

    def is_target_verify(self):
        return self.name == "TARGET_VERIFY"

    def is_draft_extend_v2(self):
        return self.name == "DRAFT_EXTEND_V2"

    def is_prebuilt(self):
        return self.name == "PREBUILT"


@dataclass(eq=False)
class Request:
    rid: str
    vocab_size: int = VOCABULARY
    skip_radix_cache_insert: bool = False
    to_finish: object = None
    discard_output_reason: object = None
    beam_group: object = None
    is_finished: bool = False
    output_ids: list = field(default_factory=list)
    kv: object = field(
        default_factory=lambda: SimpleNamespace(
            holds_kv=True, req_pool_idx=1, cache_protected_len=0, kv_allocated_len=2
        )
    )

    def finished(self):
        return self.is_finished

    def request_finish(self, reason):
        self.to_finish = reason

    def request_discard(self, reason):
        self.discard_output_reason = reason


class TokenToKVPoolAllocator:
    size = size_full = SLOTS
    has_window_pool, free_group = False, None

    def __init__(self, page_size=1):
        self.page_size, self.free_page_ids_group = page_size, []
        self.free_pages = list(range(1, SLOTS // page_size + 1))

    def get_all_free_pages(self):
        return torch.tensor(self.free_pages, dtype=torch.int64)


class Cache:
    def __init__(self):
        self.kept, self.slots, self.sessions = [], [], {}

    def checkpoint(self, req, *, up_to=None):
        self.kept.append(req.rid)

    def claim_kv_row(self, req):
        return False

    def all_values_flatten(self):
        return torch.tensor(self.slots, dtype=torch.int64)

    def session_records(self):
        return self.sessions


class ForwardBatch:
    @classmethod
    def init_new(cls, batch, model_runner):
        return batch


class Model(torch.nn.Module):
    def forward(self, input_ids, positions, forward_batch): ...


class Runner:
    device, gpu_id = "cpu", 0

    def __init__(self, pool, position_table=None):
        self.req_to_token_pool, self.model = pool, Model()
        self.model.cos_sin_cache = position_table
        self.weight_updater = SimpleNamespace(recapture=self.recapture_decode_cuda_graph)
        self.model_config = SimpleNamespace(
            context_len=CONTEXT,
            is_multimodal=False,
            token_id_vocab_size=VOCABULARY,
            vocab_size=VOCABULARY,
        )

    def forward(self, forward_batch):
        pass

    def sample(self, logits_output, forward_batch):
        return logits_output

    def recapture_decode_cuda_graph(self):
        return self.init_decode_cuda_graph()

    def init_decode_cuda_graph(self):
        return wait_for_state("suspended")


def wait_for_state(state):
    return wait_until(lambda: gt.stats().state == state, 5, f"the reader to be {state}")


class Scheduler:
    forward_ct, flushes, is_generation = 0, 0, True
    enable_hierarchical_cache = enable_lora = disable_radix_cache = False
    disaggregation_mode = SimpleNamespace(value="null")

    def __init__(self, speculative=False, tp_size=1, page_size=1):
        table = torch.ones((4, CONTEXT + 4), dtype=torch.int32)
        self.req_to_token_pool = pool = SimpleNamespace(req_to_token=table)
        self.runner, self.drafter = Runner(pool), Runner(pool, torch.zeros(8, 2))
        self.model_config = self.runner.model_config
        self.tp_worker = SimpleNamespace(model_runner=self.runner)
        self.model_worker = Worker(self)
        self.draft_worker = self.model_worker if speculative else None
        self.spec_algorithm = SimpleNamespace(
            is_none=lambda: not speculative, is_frozen_kv_mtp=lambda: False
        )
        self.token_to_kv_pool_allocator = TokenToKVPoolAllocator(page_size)
        self.tree_cache, self.decode_offload_manager = Cache(), None
        self.running_batch = SimpleNamespace(reqs=[])
        ranks = list(range(tp_size))
        self.tp_group = SimpleNamespace(world_size=tp_size, cpu_group=None, ranks=ranks)
        self.attn_tp_group, self.attn_cp_group = self.tp_group, SimpleNamespace(world_size=1)
        memory = SimpleNamespace(pause=lambda tag: None, resume=lambda tag: None)
        self.weight_updater = SimpleNamespace(memory_saver_adapter=memory, offload_tags=set())

    def run_batch(self, batch):
        self.forward_ct = batch.forward_iter = self.forward_ct + 1
        return self.model_worker.forward_batch_generation(batch)

    def flush_cache(self, empty_cache):
        self.flushes += 1
        return True

    def is_fully_idle(self):
        return True

    def request_lists(self):
        return {"running": self.running_batch.reqs}

    def process_batch_result(self, batch, result):
        for request, token in zip(batch.reqs, result.next_token_ids.tolist(), strict=False):
            if batch.forward_mode.is_extend() and request.discard_output_reason is None:
                request.output_ids.append(token)

    def admit(self, rid, tokens):
        """A running request, with a row of the table and pages from the pool."""
        pool, request = self.token_to_kv_pool_allocator, Request(rid)
        self.running_batch.reqs.append(request)
        request.kv.req_pool_idx, request.kv.kv_allocated_len = len(self.running_batch.reqs), tokens
        pages = [pool.free_pages.pop() for _ in range(0, tokens, pool.page_size)]
        slots = [page * pool.page_size + at for page in pages for at in range(pool.page_size)]
        self.slots_of(request)[:] = torch.tensor(slots[:tokens])
        return request

    def slots_of(self, request):
        kv = request.kv
        return self.req_to_token_pool.req_to_token[kv.req_pool_idx, : kv.kv_allocated_len]

    def release(self, request):
        """Gives the slots that are freed."""
        self.tree_cache.claim_kv_row(request)
        if not request.skip_radix_cache_insert:
            self.tree_cache.checkpoint(request)
        request.is_finished = True
        return self.slots_of(request).tolist()

    def init_model_worker(self): ...
    def init_all_cuda_graphs(self): ...
    def on_idle(self): ...
    def release_host_resources(self): ...

    def step(self, batch):
        self.process_batch_result(batch, self.run_batch(batch))
        gt.drain()
        return batch


class Worker:
    def __init__(self, scheduler):
        self._scheduler = scheduler

    def _draft_model_runners(self):
        return (self._scheduler.drafter,)

    def forward_batch_generation(self, batch):
        ForwardBatch.init_new(batch, self._scheduler.runner)
        batch.staged = [batch.input_ids.tolist(), batch.out_cache_loc.tolist()]
        self._scheduler.runner.forward(batch)
        if batch.accept_lens is None:
            self._scheduler.runner.sample(batch.next_token_ids, batch)
        return batch


def batch_of(ids, mode="EXTEND", **fields):
    """A schedule batch, its forward batch and its result in one. `ids` is {request: tokens}."""
    lengths = torch.tensor([len(tokens) for tokens in ids.values()], dtype=torch.int64)
    flat = torch.tensor([token for tokens in ids.values() for token in tokens], dtype=torch.int64)
    defaults = {
        "reqs": [Request(name) for name in ids],
        "rids": list(ids),
        "batch_size": len(ids),
        "forward_mode": ForwardMode(mode),
        "input_ids": flat,
        "positions": torch.zeros_like(flat),
        "out_cache_loc": torch.ones_like(flat),
        "extend_start_loc": lengths.cumsum(0) - lengths,
        "seq_lens": lengths,
        "prefix_lens": [0] * len(ids),
        "req_pool_indices": torch.arange(1, len(ids) + 1),
        "next_token_ids": torch.ones_like(lengths),
        "contains_mm_inputs": lambda: False,
        "copy_done": None,
        **dict.fromkeys(("accept_lens", "chunked_req", "decoding_reqs", "ragged_verify_layout")),
    }
    return SimpleNamespace(**defaults | fields)


def decode_of(scheduler):
    """The next step of every running request."""
    running = scheduler.running_batch
    running.req_pool_indices = torch.tensor([request.kv.req_pool_idx for request in running.reqs])
    return batch_of(
        {request.rid: [1] for request in running.reqs},
        "DECODE",
        reqs=running.reqs[:],
        req_pool_indices=running.req_pool_indices,
        seq_lens=torch.tensor([request.kv.kv_allocated_len for request in running.reqs]),
    )
