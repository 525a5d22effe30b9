"""Two pipeline stages in one process. tests/integration/sglang_variants.py runs real ones."""

import math
from types import SimpleNamespace

import pytest
import torch

import guard_telemetry as gt
from guard_telemetry.config import Mode
from guard_telemetry.engines.drill import drill_request_id
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.sglang import seams
from tests.engines.conftest import Halted
from tests.engines.sglang.stand_in import Scheduler, Tensors, batch_of

IDS = {"a": [1, 2], "b": [1, 2]}


@pytest.fixture
def stages(guarded, parallel, store):
    """stages() starts both. A stage's methods are run with its rank in SGLang's settings."""

    def start(is_other_guarded=True, **settings):
        parallel.pp_size, started = 2, []
        if is_other_guarded:
            store.set("guard_telemetry/guarded/1", "1")
        for parallel.pp_rank in range(2):
            started.append(guarded(Scheduler(), Mode.RETRY, **settings))
        return started

    return start


@pytest.fixture
def launch(parallel):
    """launch(stages, batches) runs each stage's copy of a batch, and gives the last's outputs."""

    def run(stages, batches):
        hidden_states = None
        for parallel.pp_rank, (stage, batch) in enumerate(zip(stages, batches, strict=True)):
            result = stage.run_batch(batch, hidden_states)
            assert not hidden_states or not hidden_states.tensors, "the model knows no such key"
            hidden_states = result.pp_hidden_states_proxy_tensors
        return Tensors(stages[-1]._pp_prepare_tensor_dict(result, batch))

    return run


def read(stage, batch, outputs):
    stage._pp_prep_batch_result(batch, None, outputs)
    stage.process_batch_result(batch, batch)


@pytest.mark.parametrize("hit_stage", [0, 1])
def test_a_hit_that_one_stage_sees_ends_its_request_on_all(stages, launch, hit_stage):
    both, batches = stages(), [batch_of(IDS), batch_of(IDS)]
    batches[hit_stage].positions[2] = -1
    outputs = launch(both, batches)
    for stage, batch in zip(both, batches, strict=True):
        read(stage, batch, outputs)
        a, b = batch.reqs
        assert (a.output_ids, b.output_ids) == ([1], [])
        assert b.to_finish and b.skip_radix_cache_insert and not stage.waiting_queue


def test_the_first_stage_stops_for_a_bad_chunk_that_all_have_cached(stages, launch):
    both, batches = stages(), [batch_of(IDS), batch_of(IDS)]
    batches[0].chunked_req, batches[1].positions[2] = batches[0].reqs[1], -1
    outputs = launch(both, batches)
    both[0].tree_cache.checkpoint(batches[0].chunked_req, up_to=2)
    with pytest.raises(Halted, match="cached before its hit was known"):
        read(both[0], batches[0], outputs)


def test_a_drill_in_a_chunk_is_not_cached_and_stops_no_stage(stages, launch):
    ids = {drill_request_id("token_ids", "a"): [1, 2]}
    both, batches = stages(drill=True), [batch_of(ids), batch_of(ids)]
    for batch in batches:
        (batch.chunked_req,) = batch.reqs
    outputs = launch(both, batches)
    for stage, batch in zip(both, batches, strict=True):
        stage.tree_cache.checkpoint(batch.chunked_req, up_to=2)
        read(stage, batch, outputs)
        assert batch.chunked_req.to_finish and not stage.tree_cache.kept


def test_the_last_stage_gives_a_decode_engine_no_token_before_its_hits_are_read(stages):
    batches = [SimpleNamespace(was_sent_early=False) for _ in range(2)]
    for stage, batch in zip(stages(), batches, strict=True):
        stage._pp_pd_early_send_last_chunks(batch, None, None)
    assert [batch.was_sent_early for batch in batches] == [True, False]


def test_the_first_stage_stops_for_a_later_ones_hit_that_names_no_request(stages, launch):
    both, batches = stages(), [batch_of(IDS), batch_of(IDS)]
    Hooks().before(both[1].runner, "sample", lambda *_: gt.check("own", torch.tensor([9]), 0, 1))
    outputs = launch(both, batches)
    with pytest.raises(Halted, match="cannot agree"):
        read(both[0], batches[0], outputs)


@pytest.mark.parametrize("why", ["a stage is unguarded", "SGLang sends no output"])
def test_a_hit_that_cannot_be_passed_on_stops_its_stage_before_it_sends(stages, launch, why):
    skips = SimpleNamespace(get=lambda: why == "SGLang sends no output")
    seams.VARIABLES.load().SGLANG_PP_SKIP_PURE_CHUNKED_OUTPUT_COMM = skips
    both = stages(is_other_guarded=why != "a stage is unguarded")
    batches = [batch_of(IDS, contains_last_prefill_chunk=False) for _ in both]
    batches[1].next_token_logits[0] = math.nan
    with pytest.raises(Halted):
        launch(both, batches)


def test_a_stage_whose_hit_did_not_come_round_stops(stages, launch):
    both, batches = stages(), [batch_of(IDS), batch_of(IDS)]
    batches[0].positions[2] = -1
    launch(both, batches)
    with pytest.raises(Halted, match="cannot agree"):
        read(both[0], batches[0], Tensors({}))


def test_a_stage_that_cannot_pass_hits_on_says_so_and_stops_at_one(stages, monkeypatch):
    monkeypatch.delattr(Scheduler, "_pp_prepare_tensor_dict")
    _, last = stages()
    assert "end_requests" in last.status().lost
    with pytest.raises(Halted, match="cannot tell each other"):
        last.step(batch_of({"a": [1]}, positions=torch.tensor([-1])))
