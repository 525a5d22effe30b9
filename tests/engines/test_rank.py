import pytest
import torch

import guard_telemetry as gt
from guard_telemetry.config import Mode, Settings
from guard_telemetry.device.batch import Ids, KvGroup, Launch, Rows
from guard_telemetry.engines import rank as rank_module
from guard_telemetry.engines.drill import drill_request_id
from guard_telemetry.engines.rank import Batch, Rank


@pytest.fixture
def new_rank(start):
    ranks = []

    def new(warm_up=lambda rank: None, **settings):
        rank = Rank(len(ranks), torch.device("cpu"), Settings(**settings), "vllm")
        ranks.append(rank)
        rank.prepare(max_requests=4, max_tokens=16)
        with gt.suspended():
            warm_up(rank)
            rank.start()
        return rank

    yield new
    for rank in ranks:
        rank.close()


def step(rank, ids_by_request, **launch):
    ids = torch.tensor(list(ids_by_request.values()))
    count = len(ids)
    with gt.step():
        rank.begin_batch(Batch(list(ids_by_request), [32] * count, [False] * count))
        rank.check(Launch(Rows(count, count), Ids(ids, high=100), **launch))
    gt.drain()
    return rank.repairs(rank.batch)


def test_every_offender_of_a_step_is_flagged_and_one_is_named(new_rank):
    rank = new_rank()
    assert step(rank, {"a": 100, "b": 5, "c": -1}) == {"a": 32, "c": 32}
    [report] = gt.recent_violations()
    assert (report.count, report.request_id, report.phase, report.rank) == (2, "a", "decode", 0)
    assert step(rank, {"a": 1, "b": 5, "c": 1}) == {}


def test_hits_during_warm_up_are_discarded(new_rank):
    def draft(rank):
        rank.check(Launch(Rows(1, 1), Ids(torch.tensor([-5]), high=100), draft=True))

    rank = new_rank(warm_up=draft, mode=Mode.RAISE)
    step(rank, {"a": 1})
    assert set(rank.status().violations.values()) == {0}


def test_a_drill_mark_does_nothing_unless_drills_are_allowed(new_rank):
    assert step(new_rank(), {drill_request_id("token_ids", "x"): 1}) == {}


def test_a_drill_never_stops_the_server_and_never_hides_a_real_hit(new_rank, monkeypatch):
    ended = []
    monkeypatch.setattr(rank_module.Rank, "_end_process", lambda _, message: ended.append(message))
    rank, marked = new_rank(mode=Mode.RAISE, drill=True), drill_request_id("token_ids", "x")
    assert step(rank, {"a": 1, marked: 1}).keys() == {marked}
    assert (ended, gt.stats().violations) == ([], {"drill": 1})
    step(rank, {"a": 100, marked: 1})
    [message] = ended
    assert "count=1 index=0 value=100" in message


def test_a_drill_leaves_the_block_table_as_it_was(new_rank):
    rank, table = new_rank(drill=True), torch.tensor([[3, 4]], dtype=torch.int32)
    ids = {drill_request_id("block_table", "x"): 1}
    assert step(rank, ids, groups=[KvGroup(table, 9, 16)], seq_lens=torch.tensor([20]))
    assert table.tolist() == [[3, 4]]


def test_two_runners_share_a_process_and_each_names_its_own_requests(new_rank):
    first, second = new_rank(), new_rank()
    step(first, {"of the first": -1})
    step(second, {"of the second": -1})
    second.close()
    step(first, {"later": -1})
    assert [(report.rank, report.request_id) for report in gt.recent_violations()] == [
        (0, "of the first"),
        (1, "of the second"),
        (0, "later"),
    ]


def test_a_sleeping_rank_suspends_the_reader_and_can_still_shut_down(new_rank):
    rank = new_rank(interval_s=3600)
    rank.set_sleeping(True)
    assert not gt.drain()
    assert rank.status().sleeping
    rank.close()
    assert gt.stats().state == "stopped"


def test_a_site_that_is_lost_shows_in_the_log_and_the_status(new_rank, caplog):
    rank = new_rank()
    rank.deactivate(["positions"], "its hook failed")
    assert 'site not active rank=0 site=positions reason="its hook failed"' in caplog.text
    assert "positions" not in rank.status().active_sites


def test_a_misspelt_fatal_site_is_pointed_out(new_rank, caplog):
    new_rank(fatal_sites=frozenset({"token_id", "positions"}))
    assert "VLLM_E2_GUARD_FATAL_SITES names token_id, which" in caplog.text
