from types import SimpleNamespace

import pytest
import torch
import torch.distributed as distributed

import guard_telemetry as gt
from guard_telemetry.config import Mode
from guard_telemetry.engines.sglang import peers
from tests.engines.sglang.stand_in import Scheduler, batch_of


def test_the_token_of_a_repaired_prefill_never_reaches_the_client(guarded, caplog):
    hit, clean = guarded().step(batch_of({"hit": [-1], "clean": [1]})).reqs
    assert (hit.output_ids, clean.output_ids) == ([], [1])
    assert hit.to_finish and not clean.to_finish
    assert "bounds-guard ended a request request=hit" in caplog.messages


def test_repairs_are_read_only_once_the_steps_output_is_there(guarded, late_device):
    batch = batch_of({"a": [-1]}, copy_done=torch.cpu.Event())
    assert guarded().step(batch).reqs[0].to_finish


def test_a_clean_step_adds_no_wait_of_its_own(guarded, late_device):
    guarded().step(batch_of({"a": [1]}))
    assert late_device


def test_a_request_that_ends_under_a_repaired_step_is_not_cached(guarded, late_device):
    scheduler, clean = guarded(), batch_of({"a": [1], "b": [1]}, "DECODE")
    bad = batch_of({"a": [-1], "b": [1]}, "DECODE", reqs=clean.reqs)
    scheduler.run_batch(clean), scheduler.run_batch(bad)
    scheduler.process_batch_result(clean, clean)
    for request in clean.reqs:
        scheduler.release(request)
    scheduler.process_batch_result(bad, bad)
    scheduler.on_idle()
    assert (scheduler.tree_cache.kept, scheduler.flushes) == (["b"], 0)
    assert not any(request.to_finish for request in clean.reqs), "their answers were whole"


@pytest.mark.parametrize(("ids", "kept"), [([1, -1], []), ([1, 2], ["a"])])
def test_a_running_chunk_is_cached_only_if_its_check_passes(guarded, late_device, ids, kept):
    scheduler, chunk = guarded(), batch_of({"a": ids})
    scheduler.run_batch(chunk)
    scheduler.tree_cache.checkpoint(chunk.reqs[0], up_to=2)
    assert scheduler.tree_cache.kept == kept


def test_repaired_kv_is_not_offloaded(guarded):
    scheduler, offloaded = Scheduler(), []
    scheduler.decode_offload_manager = manager = SimpleNamespace(offload_kv_cache=offloaded.append)
    hit, clean = guarded(scheduler).step(batch_of({"hit": [-1], "clean": [1]})).reqs
    manager.offload_kv_cache(hit), manager.offload_kv_cache(clean)
    assert offloaded == [clean]


@pytest.mark.parametrize("mode", [Mode.WARN, Mode.ABORT])
def test_what_a_middle_chunk_samples_ends_nothing(guarded, mode):
    chunk = batch_of({"a": [1, 2]}, next_token_ids=torch.tensor([-1]))
    chunk.chunked_req = chunk.reqs[0]
    (request,) = guarded(mode=mode).step(chunk).reqs
    assert request.vocab_size and not request.to_finish and not request.skip_radix_cache_insert


def test_a_prefill_engine_cannot_heal_and_so_ends_a_hit_request_in_warn_too(guarded, caplog):
    scheduler = Scheduler()
    scheduler.disaggregation_mode = SimpleNamespace(value="prefill")
    batch = batch_of({"a": [1]}, next_token_ids=torch.tensor([777]))
    (request,) = guarded(scheduler, Mode.WARN).step(batch).reqs
    assert request.to_finish and gt.stats().violations == {"sampled_ids": 1}
    assert "duty not active rank=0 duty=heal_requests" in caplog.text


def test_an_abort_of_sglangs_own_keeps_its_reason(guarded):
    batch = batch_of({"a": [-1]})
    batch.reqs[0].to_finish = "timed out"
    (request,) = guarded().step(batch).reqs
    assert (request.to_finish, request.skip_radix_cache_insert) == ("timed out", True)


def test_a_pipeline_stage_changes_no_schedule_and_leaves_sglang_its_stop(guarded, parallel, caplog):
    parallel.pp_size, parallel.pp_rank = 2, 1
    batch = batch_of({"a": [1]}, positions=torch.tensor([-1]), next_token_ids=torch.tensor([777]))
    (request,) = guarded().step(batch).reqs
    assert "will NOT end a repaired request" in caplog.text
    assert not request.to_finish and not request.skip_radix_cache_insert
    assert (batch.positions.tolist(), batch.next_token_ids.tolist()) == ([0], [777])
    assert gt.stats().violations == {"positions": 1, "sampled_ids": 1}


def test_no_collective_is_tried_where_a_rank_is_unguarded(guarded, monkeypatch, caplog):
    store = distributed.HashStore()
    monkeypatch.setattr(peers, "store", lambda: store)
    monkeypatch.setattr(distributed, "get_rank", lambda: 0)
    monkeypatch.setattr(distributed, "all_reduce", lambda *_: pytest.fail("it would hang"))
    (request,) = guarded(Scheduler(tp_size=2)).step(batch_of({"a": [-1]})).reqs
    assert "not every rank is guarded" in caplog.text
    assert not request.to_finish and not request.skip_radix_cache_insert
