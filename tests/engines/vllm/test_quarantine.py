import sys
from types import SimpleNamespace as Fields

import pytest

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines.repairs import Action, Outcome, Repair, duties_of
from guard_telemetry.engines.vllm import link, quarantine
from tests.engines.vllm import stand_in
from tests.engines.vllm.stand_in import Status


@pytest.fixture
def guarded(monkeypatch):
    stand_in.install(monkeypatch)

    def new(mode, connector=None):
        scheduler = stand_in.Scheduler()
        scheduler.connector = scheduler.vllm_config.kv_transfer_config = connector
        quarantine.attach(scheduler, Settings(Mode(mode)))
        return scheduler

    return new


def answer(scheduler, step, *hits, of_step=None):
    """Each hit is (request, first bad token, site). Gives what the clients are sent."""
    number, output = (
        of_step or link.read_stamp(step)[0],
        Fields(req_ids=[0], num_nans_in_logits=None),
    )
    link.attach_repairs(output, [Repair(*hit[:2], hit[2:], step=number) for hit in hits])
    sent = scheduler.update_from_output(step, output)
    assert not output.num_nans_in_logits
    return [each for outputs in sent.values() for each in outputs.outputs]


def hit(scheduler, *hits, **options):
    return answer(scheduler, scheduler.schedule(), *hits, **options)


def next_orders(scheduler):
    return link.read_stamp(scheduler.schedule())[1]


def test_abort_ends_the_request_tells_its_client_and_leaves_the_rest(guarded):
    scheduler = guarded("abort")
    request, bystander = scheduler.run("a", [1, 2, 3]), scheduler.run("b", [1, 4])
    [sent] = hit(scheduler, ("a", 5, "token_ids"))
    assert (sent.request_id, sent.finish_reason, sent.new_token_ids) == ("a", "error", [])
    assert (request.status, bystander.status) == (Status.FINISHED_ERROR, Status.RUNNING)
    assert {1, 2, 3, 4} - scheduler.cached == {2, 3}
    assert next_orders(scheduler).outcomes == [Outcome("a", Action.END, False)]


def test_a_stream_that_has_sent_nothing_is_given_a_chunk_to_carry_its_error(guarded):
    scheduler = guarded("abort")
    scheduler.run("a", [1]).sampling_params.output_kind.name = "DELTA"
    assert hit(scheduler, ("a", 0, "token_ids"))[0].new_token_ids == [2]


@pytest.mark.parametrize("has_field", [False, True], ids=["as in 0.32", "as from 0.33"])
def test_an_error_gets_a_message_only_where_the_output_has_a_field_for_it(
    guarded, monkeypatch, has_field
):
    sys.modules["vllm.outputs"].RequestError = lambda code, message: code
    if has_field:
        monkeypatch.setattr(stand_in.Output, "error", None, raising=False)
    scheduler = guarded("abort")
    scheduler.run("a", [1])
    [sent] = hit(scheduler, ("a", 0, "token_ids"))
    assert vars(sent).get("error") == ("bounds_guard" if has_field else None)


def test_a_request_that_shares_the_bad_blocks_is_computed_again(guarded):
    scheduler = guarded("abort")
    scheduler.run("a", [1, 2])
    sharer = scheduler.run("b", [1, 2, 3])
    hit(scheduler, ("a", 4, "positions"))
    assert (sharer.status, sharer.drop_stale_output) == (Status.PREEMPTED, True)
    assert {1, 2, 3} & scheduler.cached == {1}


@pytest.mark.parametrize(
    ("mode", "last"), [("retry", Status.FINISHED_ERROR), ("warn", Status.RUNNING)]
)
def test_a_request_is_healed_once_only(guarded, mode, last):
    scheduler = guarded(mode)
    request = scheduler.run("a", [1], num_output_tokens=3)
    assert hit(scheduler, ("a", 0, "token_ids")) == []
    assert (request.status, request.drop_stale_output) == (Status.PREEMPTED, True)
    assert request.block_hashes == [b"true"]

    request = scheduler.run("a", [2], num_output_tokens=3)
    hit(scheduler, ("a", 0, "token_ids"))
    assert (request.status, 2 in scheduler.cached) == (last, False)
    assert request.block_hashes != [b"true"]
    assert mode == "retry" or request.kv_transfer_params is None


def test_a_step_in_flight_and_another_ranks_word_are_no_second_hit(guarded):
    scheduler = guarded("retry")
    scheduler.run("a", [1])
    first, in_flight = scheduler.schedule(), scheduler.schedule()
    answer(scheduler, first, ("a", 0, "token_ids"))
    request = scheduler.run("a", [2])
    answer(scheduler, in_flight, ("a", 1, "token_ids"))
    hit(scheduler, ("a", 0, "token_ids"), of_step=1)
    assert request.status is Status.RUNNING


@pytest.mark.parametrize("mode", ["retry", "warn"])
def test_a_hit_that_is_heard_of_after_its_token_went_out_ends_the_request(guarded, mode):
    scheduler = guarded(mode)
    request = scheduler.run("a", [1], num_output_tokens=1)
    hit(scheduler)
    hit(scheduler, ("a", 0, "token_ids"), of_step=1)
    assert request.status is Status.FINISHED_ERROR


def test_blocks_that_may_hold_nan_are_scrubbed_in_the_next_step(guarded):
    scheduler = guarded("retry")
    scheduler.run("a", [1, 2])
    sharer, bystander = scheduler.run("b", [1, 3], 5), scheduler.run("c", [4])
    hit(scheduler, ("a", 0, "logits"))
    assert (sharer.status, bystander.status) == (Status.PREEMPTED, Status.RUNNING)
    assert next_orders(scheduler).scrub == [1, 2, 3]
    assert next_orders(scheduler) is None


def test_a_block_is_scrubbed_only_once_it_is_free_and_out_of_the_cache(guarded):
    scheduler = guarded("warn")
    for blocks in ([1], [2]):
        scheduler.run("a", blocks)
        hit(scheduler, ("a", 0, "logits"))
    assert next_orders(scheduler) is None, "it goes on with the repaired value"
    scheduler.cached.add(2)
    scheduler.finish_requests(["a"], Status.FINISHED_ERROR)
    assert (next_orders(scheduler).scrub, 2 in scheduler.cached) == ([2], False)


def test_a_connector_is_given_no_zeros_to_save_and_gives_a_healed_request_nothing_back(guarded):
    scheduler = guarded("retry", connector="offloading")
    request = scheduler.run("a", [1])
    hit(scheduler, ("a", 0, "logits"))
    assert (next_orders(scheduler).scrub, request.skip_reading_prefix_cache) == ([], True)


def test_where_the_bad_blocks_were_given_back_the_whole_cache_goes(guarded):
    scheduler = guarded("abort")
    hit(scheduler, ("cancelled", 0, "token_ids"))
    assert scheduler.cached == set()


def test_a_hook_that_fails_tells_the_workers_which_duties_are_lost(guarded):
    scheduler = guarded("retry")
    scheduler.update_from_output(scheduler.schedule(), None)
    lost = next_orders(scheduler).lost
    assert set(lost) == set(duties_of(Mode.RETRY))
    assert "update_from_output failed" in lost["isolate_kv"]


def test_bad_kv_from_a_step_in_flight_is_evicted_although_the_first_hit_left_it_clean(guarded):
    scheduler = guarded("abort")
    scheduler.run("a", [1, 2])
    first, in_flight = scheduler.schedule(), scheduler.schedule()
    answer(scheduler, first, ("a", 0, "penalty_ids"))
    assert {1, 2} <= scheduler.cached
    answer(scheduler, in_flight, ("a", 4, "token_ids"))
    assert 2 not in scheduler.cached


def test_two_requests_that_meet_nan_in_one_prefix_cost_only_their_own_blocks(guarded):
    scheduler = guarded("retry")
    requests = [scheduler.run("a", [1, 2]), scheduler.run("b", [1, 3])]
    hit(scheduler, ("a", 0, "logits"), ("b", 0, "logits"))
    assert [request.status for request in requests] == [Status.PREEMPTED] * 2
    assert set(range(1, 10)) - scheduler.cached == {1, 2, 3}


def test_a_reader_is_not_blamed_for_what_its_dropped_step_met(guarded):
    scheduler = guarded("abort")
    scheduler.run("a", [1])
    reader, first, in_flight = (
        scheduler.run("b", [1, 2]),
        scheduler.schedule(),
        scheduler.schedule(),
    )
    answer(scheduler, first, ("a", 0, "logits"))
    assert answer(scheduler, in_flight, ("b", 0, "logits")) == []
    assert reader.status is Status.PREEMPTED
