"""Faults that only the CUDA path shows. Each is put in through vLLM's own objects."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import guard_telemetry as gt
from tests.emulated import device
from tests.emulated.vllm.engine import BLOCK_TOKENS
from tests.emulated.vllm.faults import once_around
from tests.emulated.vllm.scenarios import SCENARIOS, VOCABULARY

FAR = 2**30


@pytest.fixture
def dense(shared_engine):
    return shared_engine(SCENARIOS["dense"])


@pytest.fixture
def eagle(shared_engine):
    return shared_engine(SCENARIOS["eagle"])


def last_report(engine, since):
    """The site and value of the one site that was hit since those counts."""
    [site] = [site for site, count in engine.violations().items() if count > since.get(site, 0)]
    report = gt.recent_violations()[-1]
    assert report.site == site
    return site, report.value


@pytest.mark.runner("v2")  # V1 clamps a draft itself
@pytest.mark.parametrize("draft", [-1, -2, VOCABULARY])
def test_a_bad_draft_token_is_repaired_counted_and_contained(eagle, draft):
    def spoil_the_first_request(propose, *args, **kwargs):
        drafts = propose(*args, **kwargs).clone()
        drafts[0] = draft
        return drafts

    undisturbed, before = eagle.generate(5, 9, tokens=6), eagle.violations()
    with once_around(eagle.drafter, "propose", spoil_the_first_request):
        answers = eagle.generate(5, 9, tokens=6)
    assert last_report(eagle, before) == ("token_ids", draft)
    [hit] = [n for n in (0, 1) if answers[n] != undisturbed[n]]
    assert answers[hit].finish_reason == "error"


def test_a_bad_lookahead_block_is_caught(eagle):
    def spoil_the_block_past_the_prompt(schedule, *args, **kwargs):
        output = schedule(*args, **kwargs)
        request = output.scheduled_new_reqs[0]
        request.block_ids = tuple([prompt, FAR] for prompt, _lookahead in request.block_ids)
        return output

    [undisturbed], before = eagle.generate(9), eagle.violations()
    with once_around(eagle.scheduler, "schedule", spoil_the_block_past_the_prompt):
        hit, healthy = eagle.generate(BLOCK_TOKENS, 9)
    assert last_report(eagle, before) == ("block_table", FAR)
    assert (hit.finish_reason, healthy) == ("error", undisturbed)


def test_a_drafts_slot_past_the_cache_is_caught(eagle):
    def spoil_an_argument(method, *args, **kwargs):
        given = [*args, *kwargs.values()]
        slots = next(iter(given[2].values())) if eagle.is_v2 else given[1]
        slots[:1] = FAR
        return method(*args, **kwargs)

    before = eagle.violations()
    name = "_run_model" if eagle.is_v2 else "_get_slot_mapping"
    with once_around(eagle.drafter, name, spoil_an_argument):
        eagle.generate(7)
    assert last_report(eagle, before) == ("slot_mapping", FAR)
    assert gt.recent_violations()[-1].phase == "draft"


def test_sampled_ids_that_are_not_contiguous_are_checked(dense):
    def as_a_column(sample, *args, **kwargs):
        output = sample(*args, **kwargs)
        ids = output.sampled_token_ids
        output.sampled_token_ids = ids.new_full((len(ids), 8), -5)[:, :1].copy_(ids)
        output.sampled_token_ids[1] = VOCABULARY
        return output

    undisturbed, before = dense.generate(5, 9, tokens=1), dense.violations()
    with once_around(type(dense.runner.sampler), "__call__", as_a_column):
        answers = dense.generate(5, 9, tokens=1)
    assert last_report(dense, before) == ("sampled_ids", VOCABULARY)
    assert dense.violations()["sampled_ids"] == before.get("sampled_ids", 0) + 1
    [hit] = [n for n in (0, 1) if answers[n] != undisturbed[n]]
    assert answers[hit] == ("error", [])


@pytest.mark.parametrize("order", [1, -1], ids=["first", "last"])
@pytest.mark.parametrize("others_logprobs", [None, 2])
def test_a_request_with_logprobs_is_ended_alone(dense, order, others_logprobs):
    def serve(name):
        wishes = [(3, name, 2), (9, "other", others_logprobs)][::order]
        requests = [dense.submit(length, 4, name, logprobs=top) for length, name, top in wishes]
        choices = {}
        while dense.front.has_unfinished_requests():
            choices |= {output.request_id: output.outputs[0] for output in dense.front.step()}
        return [choices[request] for request in requests][::order]

    (_, undisturbed), (hit, other) = serve("healthy"), serve("guard-drill-token_ids")
    assert (hit.finish_reason, list(hit.token_ids)) == ("error", [])
    assert (other.finish_reason, other.token_ids) == ("length", undisturbed.token_ids)
    assert other.cumulative_logprob == pytest.approx(undisturbed.cumulative_logprob, abs=1e-4)


@pytest.mark.since("0.36")
@pytest.mark.parametrize("arguments", [(), ("a-new-engine-id",)], ids=["alone", "connector"])
def test_the_reader_is_back_after_a_checkpoint(dense, arguments):
    dense.worker.checkpoint_prepare()
    assert not gt.drain()
    with mock.patch.object(dense.worker.vllm_config, "kv_transfer_config"):
        dense.worker.checkpoint_restore(*arguments)
    assert gt.drain()
    before = dense.violations().get("drill", 0)
    dense.submit(3, 4, name="guard-drill-token_ids")
    dense.finish()
    assert dense.violations()["drill"] == before + 1


@pytest.mark.since("0.36")
def test_after_a_checkpoint_the_reader_waits_for_the_memory_to_wake(dense):
    worker = dense.worker
    with mock.patch.object(type(worker), "sleep_mode_backend"):  # the weights stay where they are
        worker.sleep(2)
        worker.checkpoint_prepare()
        worker.checkpoint_restore()
        worker.wake_up(["weights"])
        is_read_too_soon = gt.drain()
        worker.wake_up(["kv_cache"])
    dense.empty_prefix_cache()
    assert (is_read_too_soon, gt.drain()) == (False, True)


def as_under_wsl():
    _without_mapped_memory(is_pin_memory_available=False)


def as_under_confidential_computing():
    from vllm.v1 import conf_compute_utils

    # It would ask NVIDIA's runtime library by its path, and so miss the emulated one.
    conf_compute_utils._new_external_stream = torch.cuda.Stream
    _without_mapped_memory(is_confidential_compute=True)


def _without_mapped_memory(**answers):
    from vllm.platforms import current_platform
    from vllm.utils import platform_utils

    for question, answer in answers.items():
        setattr(type(current_platform), question, staticmethod(lambda answer=answer: answer))
    platform_utils.is_pin_memory_available.cache_clear()
    platform_utils.is_uva_available.cache_clear()
    device.lose_coherence()


@pytest.fixture(
    params=[
        as_under_wsl,
        pytest.param(as_under_confidential_computing, marks=pytest.mark.runner("v2")),
    ]
)
def unmapped(request, shared_engine):
    return shared_engine(replace(SCENARIOS["sliding"], prepare=request.param))


def test_without_mapped_memory_a_request_is_still_named_and_ended(unmapped):
    [undisturbed] = unmapped.generate(9)
    drilled, healthy = unmapped.submit(5, 4, name="guard-drill-token_ids"), unmapped.submit(9, 4)
    assert unmapped.finish() == {drilled: ("error", []), healthy: undisturbed}
    assert unmapped.violations().keys() == {"drill"}
    assert gt.recent_violations()[-1].request_id == drilled


@pytest.fixture
def strict_drafter(shared_engine):
    return shared_engine(replace(SCENARIOS["drafter"], mode="raise"))


@pytest.mark.runner("v2")
def test_a_stale_id_in_a_drafters_padding_ends_no_request_and_no_server(strict_drafter):
    drafter, padding = strict_drafter.drafter, []
    prepare = drafter._prepare_decode_inputs

    def note_padding(batch, rejected, count, skip_attention, graph):
        prepare(batch, rejected, count, skip_attention, graph)
        padding.extend(drafter.input_buffers.input_ids[count : graph.num_tokens].tolist())

    with mock.patch.object(drafter, "_prepare_decode_inputs", note_padding):
        answers = [
            *strict_drafter.generate(*range(2, 10), tokens=1),
            *strict_drafter.generate(*range(2, 9)),
        ]
    torch.cuda.synchronize()
    assert -1 in padding
    assert {answer.finish_reason for answer in answers} == {"length"}
    assert strict_drafter.violations() == {}
    gt.check_pending()
