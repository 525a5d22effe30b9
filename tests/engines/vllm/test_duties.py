import math
from types import SimpleNamespace as Fields

import pytest
import torch

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.repairs import duties_of
from guard_telemetry.engines.vllm import link, seams
from guard_telemetry.engines.vllm.duties import Duties
from tests.engines.vllm import stand_in


@pytest.fixture
def worker(monkeypatch):
    stand_in.install(monkeypatch)
    utils = Fields(load=lambda: Fields(async_tensor_h2d=torch.tensor))
    monkeypatch.setattr(seams, "TORCH_UTILS", utils)
    # Two kernel blocks to each of the scheduler's four.
    runner = Fields(kv_caches=[torch.full((8, 3), math.nan)])
    runner.kv_cache_config = Fields(num_blocks=4, kv_cache_groups=[])
    worker = Fields(model_runner=runner, vllm_config=stand_in.Scheduler().vllm_config)
    worker.rank = Rank(0, torch.device("cpu"), Settings(Mode.RETRY), "vllm")
    worker.duties = Duties(worker, Fields(rank=worker.rank))
    return worker


def step(worker, orders=None, stamped=True, tokens=1):
    output = Fields(total_num_scheduled_tokens=tokens)
    if stamped:
        link.stamp(output, 1, orders)
    worker.duties.on_step(output)


def clean_blocks(worker):
    return worker.model_runner.kv_caches[0].view(4, -1).eq(0).all(dim=1).tolist()


def test_the_null_block_is_scrubbed_first_and_other_blocks_only_when_ordered(worker):
    step(worker)
    assert clean_blocks(worker) == [True, False, False, False]
    worker.model_runner.kv_caches[0].fill_(math.nan)
    step(worker, link.Orders([2], [], {}), tokens=0)
    assert clean_blocks(worker) == [False] * 4, "the engine may be asleep"
    step(worker)
    assert clean_blocks(worker) == [True, False, True, False]


@pytest.mark.parametrize("blocks_after_warm_up", [2, 3, 4])
@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_a_block_is_scrubbed_whole_and_alone_in_any_layout(worker, layout, blocks_after_warm_up):
    sizes = {"L": 1, "B": 8, "H": 2, "N": 3, "C": 5}
    memory = torch.full([sizes[dim] for dim in layout], math.nan)
    [cache] = worker.model_runner.kv_caches = list(memory.permute(*map(layout.index, sizes)))
    worker.model_runner.kv_cache_config.num_blocks = blocks_after_warm_up
    step(worker, link.Orders([1], [], {}))
    assert cache[:4].eq(0).all() and cache[4:].isnan().all()


def test_a_resumed_request_gets_back_the_images_that_are_not_in_shared_memory(worker):
    whole, held = [Fields(data={"pixels": 1}), Fields(data={"address": 8})], ["stripped", "read"]
    worker.model_runner.requests = {"a": Fields(mm_features=held)}
    step(worker, link.Orders([], [], {}, {"a": whole}))
    assert held == [whole[0], "read"]


def test_a_duty_that_the_scheduler_has_lost_shows_in_the_ranks_status(worker):
    step(worker, link.Orders([], [], {"end_requests": "its hook failed"}))
    assert worker.rank.status().lost == {"end_requests": "in the scheduler, its hook failed"}


def test_a_scheduler_that_says_nothing_is_not_trusted_with_any_duty(worker):
    step(worker, stamped=False)
    assert set(worker.rank.status().lost) == set(duties_of(Mode.RETRY))
