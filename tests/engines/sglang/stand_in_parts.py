"""The requests, memory and sampler of the scheduler in stand_in.py."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import torch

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
    grammar: object = None
    session: object = None
    extra_key: str | None = None
    finished_len: int | None = None
    input_embeds: object = None
    positional_embed_overrides: object = None
    multimodal_inputs: object = None
    resumable_by_reprefill: bool = True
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


class Abort(NamedTuple):
    message: str
    status_code: int

    def to_json(self):
        return self._asdict()


class HeadsPool:
    dtype, is_quantized_kv_cache = torch.float32, False

    def __init__(self, page_size):
        self.k_buffer, self.v_buffer = ([torch.ones(SLOTS + page_size, 2)] for _ in "kv")

    def _kv_tokens_per_row(self):
        return 1

    def get_contiguous_buf_infos(self):
        buffers = [*self.k_buffer, *self.v_buffer]
        return [each.data_ptr() for each in buffers], [each.nbytes for each in buffers], None


class TokenToKVPoolAllocator:
    size = size_full = SLOTS
    has_window_pool, free_group = False, None

    def __init__(self, page_size=1):
        self.page_size, self.free_page_ids_group = page_size, []
        self.free_pages = list(range(1, SLOTS // page_size + 1))
        self.pool = HeadsPool(page_size)

    def get_kvcache(self):
        return self.pool

    def get_all_free_pages(self):
        return torch.tensor(self.free_pages, dtype=torch.int64)


class Cache:
    def __init__(self, allocator):
        self.kept, self.slots, self.sessions, self._allocator = [], [], {}, allocator
        self.on_host, self.in_storage = ["a prefix"], ["a prefix"]
        self.cache_controller = SimpleNamespace(mem_pool_host=SimpleNamespace(size=SLOTS))
        self.cache_controller.storage_backend = {}  # which has a `clear` of its own

    def supports_mamba(self):
        return False

    def evict(self, params):
        self._allocator.free_pages += {slot // self._allocator.page_size for slot in self.slots}
        self.slots = []

    def evict_host(self, num_tokens):
        self.on_host = self.on_host[num_tokens:]

    def clear_storage_backend(self):
        self.in_storage = []
        return True

    def checkpoint(self, req, *, up_to=0):
        self.kept.append(req.rid)
        req.kv.cache_protected_len = max(req.kv.cache_protected_len, up_to)

    def claim_kv_row(self, req):
        return False

    def all_values_flatten(self):
        return torch.tensor(self.slots, dtype=torch.int64)

    def session_records(self):
        return self.sessions


def forward_batch_class():
    """A new one for each test, since a hook on a class stays."""

    class ForwardBatch:
        @classmethod
        def init_new(cls, batch, model_runner):
            return batch

    return ForwardBatch


class ScheduleBatch(SimpleNamespace):
    def filter_batch(self, reqs_to_exclude):
        self.reqs = [request for request in self.reqs if request not in reqs_to_exclude]


class Sampler:
    def __init__(self):
        self.output_logprob_processor = self

    def forward(self, logits_output, sampling_info):
        if sampling_info.return_logprob:
            self.compute_logprobs(logits_output, (), (), sampling_info.next_token_ids)
        return sampling_info.next_token_ids

    def compute_logprobs(
        self, logprobs, top_logprobs_nums, token_ids_logprobs, batch_next_token_ids
    ):
        logprobs.gather(1, batch_next_token_ids[:, None])


class Model(torch.nn.Module):
    def forward(self, input_ids, positions, forward_batch): ...
