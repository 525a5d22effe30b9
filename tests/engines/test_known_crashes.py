"""Public crash reports, each cut down to the lookup that fails unguarded."""

import types

import pytest
import torch

import guard_telemetry as gt
from guard_telemetry.config import Settings
from guard_telemetry.device.batch import Launch, Rows
from guard_telemetry.engines.rank import Batch, Rank
from guard_telemetry.engines.vllm.runner import RunnerGuard

VOCAB, ROPE_ROWS = 100, 64


@pytest.fixture
def runner_guard(start):
    config = types.SimpleNamespace(
        get_vocab_size=lambda: VOCAB, max_model_len=4096, hf_text_config=None
    )
    rope = torch.nn.Module()
    rope.cos_sin_cache = torch.zeros(ROPE_ROWS, 2)
    runner = types.SimpleNamespace(
        vllm_config=types.SimpleNamespace(model_config=config), get_model=torch.nn.Module
    )
    rank = Rank(0, torch.device("cpu"), Settings(), "vllm")
    rank.prepare(max_requests=2, max_tokens=8)
    with gt.suspended():
        rank.start()
    rank.begin_batch(Batch(["a", "b"], [9, 9], [False, False]))
    guard = RunnerGuard(runner, rank)
    guard.read_model()
    guard.prepare_drafts(types.SimpleNamespace(model=rope, draft_model_config=config))
    yield guard
    rank.close()


def assert_saved(indices, table_rows, check, site, value, phase):
    table = torch.zeros(table_rows, 2)
    with pytest.raises(IndexError):
        torch.embedding(table, indices)
    check()
    torch.embedding(table, indices)
    gt.drain()
    assert [(r.site, r.value, r.phase) for r in gt.recent_violations()] == [(site, value, phase)]


def test_vllm_40768_a_stale_placeholder_as_a_token(runner_guard):
    ids = torch.tensor([5, -1, -1, 7])  # only the first -1 stands for a missing draft
    launch = Launch(Rows(2, 4, width=2), runner_guard.input_ids(ids, True, False))
    assert_saved(ids[2:], VOCAB, lambda: runner_guard.rank.check(launch), "token_ids", -1, "decode")
    assert ids.tolist() == [5, -1, 0, 7], "the rejection sampler must still see the missing draft"


def test_vllm_53029_a_sampled_id_equal_to_the_vocabulary_size(runner_guard):
    sampled = torch.tensor([[3], [VOCAB]])
    assert_saved(
        sampled, VOCAB, lambda: runner_guard.check_sampled(sampled), "sampled_ids", VOCAB, "decode"
    )


@pytest.mark.parametrize("value", [-1, 1_000_003], ids=["vllm-47029", "a sentinel"])
def test_padding_or_a_multimodal_sentinel_in_the_drafters_ids(runner_guard, value):
    ids = torch.tensor([3, value])
    assert_saved(
        ids, VOCAB, lambda: runner_guard.check_draft(ids, None, None), "token_ids", value, "draft"
    )


@pytest.mark.parametrize("past", [0, 1000], ids=["just past", "vllm-48894"])
def test_draft_positions_past_the_rope_table(runner_guard, past):
    positions, slots = torch.tensor([ROPE_ROWS - 1, ROPE_ROWS + past]), torch.tensor([10, 11])

    def check():
        runner_guard.check_draft(torch.tensor([1, 2]), positions, {"layer": slots})

    assert_saved(positions, ROPE_ROWS, check, "positions", ROPE_ROWS + past, "draft")
    assert slots.tolist() == [10, -1]
    assert runner_guard.rank.repairs(runner_guard.rank.batch) == {}


def test_ids_that_a_model_embeds_or_masks_past_its_vocabulary_raise_no_alarm(runner_guard):
    model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Module()})
    model.embed_tokens.org_vocab_size = VOCAB + 8
    runner_guard.runner.get_model = lambda: model
    runner_guard.read_model()
    assert runner_guard.input_ids(torch.tensor([0]), False, True).high == VOCAB + 8

    config = runner_guard.config.model_config
    runner_guard.prepare_drafts(
        types.SimpleNamespace(
            model=model, draft_model_config=config, parallel_drafting_token_id=200
        )
    )
    ids = torch.tensor([200, 201])
    runner_guard.check_draft(ids, None, None)
    assert ids.tolist() == [200, 0]
