import math
from types import SimpleNamespace

import pytest
import torch

from guard_telemetry.config import Mode
from tests.engines.sglang.stand_in import Scheduler, batch_of, decode_of
from tests.engines.sglang.stand_in_parts import Request


def hit_again(scheduler, request, **fields):
    request.kv.holds_kv = True
    return scheduler.step(batch_of({request.rid: [-1]}, reqs=[request], **fields))


@pytest.mark.parametrize("mode", [Mode.WARN, Mode.RETRY])
def test_a_first_hit_drops_the_steps_token_and_queues_the_request_again(guarded, mode):
    scheduler, batch = guarded(mode=mode), batch_of({"hit": [-1], "clean": [1]})
    hit, clean = batch.reqs
    assert scheduler.step(batch).reqs == [clean]
    assert (scheduler.waiting_queue, hit.output_ids, clean.output_ids) == ([hit], [], [1])
    assert not hit.to_finish and (scheduler.status().healed, scheduler.status().ended) == (1, 0)


@pytest.mark.parametrize(("mode", "is_ended"), [(Mode.WARN, False), (Mode.RETRY, True)])
def test_a_second_hit_is_not_healed(guarded, mode, is_ended):
    scheduler, request = guarded(mode=mode), Request("a")
    hit_again(scheduler, request), hit_again(scheduler, request)
    assert (len(scheduler.waiting_queue), bool(request.to_finish)) == (1, is_ended)
    assert request.skip_radix_cache_insert and request.vocab_size


def test_warn_leaves_a_second_bad_sample_to_sglangs_own_stop(guarded):
    scheduler, request = guarded(mode=Mode.WARN), Request("a")
    hit_again(scheduler, request)
    batch = hit_again(scheduler, request, next_token_ids=torch.tensor([777]))
    assert (batch.next_token_ids.tolist(), request.vocab_size) == ([0], 0)


def test_the_step_that_a_healed_request_has_left_is_read_before_it_can_come_back(guarded):
    scheduler = guarded(mode=Mode.RETRY)
    hit, clean = scheduler.admit("hit", 3), scheduler.admit("clean", 3)
    first, second = decode_of(scheduler), decode_of(scheduler)
    first.input_ids[0] = second.input_ids[0] = -1
    scheduler.run_batch(first), scheduler.run_batch(second)
    assert not scheduler.should_process_last_batch_early(second)
    scheduler.process_batch_result(first, first)
    assert scheduler.running_batch.reqs == second.reqs == [clean]
    assert scheduler.should_process_last_batch_early(second)
    scheduler.process_batch_result(second, second)
    assert not hit.to_finish, "the same fault in the stale step is no second hit"
    assert not scheduler.should_process_last_batch_early(second)


@pytest.mark.parametrize(
    "keeps_the_step",
    [
        {"beam_group": SimpleNamespace(member_rows=None)},
        {"session": SimpleNamespace(streaming=True)},
        {"resumable_by_reprefill": False},
        {"grammar": "has read the token"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_request_that_cannot_be_computed_again_is_ended(guarded, keeps_the_step):
    scheduler, request = guarded(mode=Mode.RETRY), Request("a", **keeps_the_step)
    hit_again(scheduler, request, output_ids=[[1]])
    assert request.to_finish and not scheduler.waiting_queue


def test_a_decode_engine_ends_the_request_and_says_so_at_the_start(guarded, caplog):
    scheduler, request = Scheduler(), Request("a")
    scheduler.disaggregation_mode = SimpleNamespace(value="decode")
    guarded(scheduler, Mode.RETRY)
    assert "duty not active rank=0 duty=heal_requests" in caplog.text
    hit_again(scheduler, request)
    assert request.to_finish and not scheduler.waiting_queue


def test_a_full_queue_turns_away_neither_a_healed_request_nor_another_for_it(guarded):
    scheduler, request = guarded(mode=Mode.RETRY), Request("a")
    scheduler.max_queued_requests, scheduler.waiting_queue = 1, ["healthy"]
    hit_again(scheduler, request)
    assert (scheduler.waiting_queue, scheduler.max_queued_requests) == (["healthy", request], 1)


def test_warn_ends_a_second_hit_after_which_the_request_would_read_anothers_kv(guarded):
    scheduler, request = guarded(mode=Mode.WARN), Request("a")
    hit_again(scheduler, request), hit_again(scheduler, request, positions=torch.tensor([-1]))
    assert request.to_finish


def step_with_grammars(scheduler, ids, **fields):
    batch = batch_of(ids, "DECODE", has_grammar=True, copy_done=torch.cpu.Event(), **fields)
    requests = batch.reqs[:]
    for request in requests:
        request.grammar = []
    scheduler.inflight_steps.append(SimpleNamespace(batch=batch, result=scheduler.run_batch(batch)))
    scheduler.tp_worker.sampling_barrier()
    scheduler.process_batch_result(batch, batch)
    return requests


def test_a_grammar_never_sees_a_bad_token_and_so_its_request_is_healed(guarded, late_device):
    scheduler = guarded(mode=Mode.RETRY)
    hit, clean = step_with_grammars(scheduler, {"hit": [-1], "clean": [1]})
    assert (hit.grammar, clean.grammar, scheduler.waiting_queue) == ([], [1], [hit])


def test_warn_ends_a_request_whose_grammar_has_missed_a_token(guarded):
    scheduler, request = guarded(mode=Mode.WARN), Request("a")
    hit_again(scheduler, request)
    request.kv.holds_kv = True
    step_with_grammars(scheduler, {"a": [-1]}, reqs=[request])
    assert request.to_finish and request.grammar is None


def test_a_request_whose_token_has_left_is_not_computed_again(guarded):
    scheduler, request = guarded(mode=Mode.RETRY), Request("a")
    hit_again(scheduler, request, output_emitted=True)
    assert request.to_finish and not scheduler.waiting_queue


def test_nan_that_may_be_anothers_costs_no_second_try_and_the_two_are_parted(guarded):
    scheduler, culprit, healthy = guarded(mode=Mode.RETRY), Request("culprit"), Request("healthy")
    both = batch_of({"culprit": [1], "healthy": [1]}, reqs=[culprit, healthy])
    both.next_token_logits[:] = math.nan
    scheduler.step(both)
    assert len({None, healthy.extra_key, culprit.extra_key}) == 3
    hit_again(scheduler, healthy)
    assert not healthy.to_finish and scheduler.waiting_queue.count(healthy) == 2
