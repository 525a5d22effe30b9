import dataclasses

import pytest
import torch

from guard_telemetry import sites
from guard_telemetry.device.launch import Ids, KvGroup, KvLayout, Launch, Rows
from guard_telemetry.sites import Sites
from guard_telemetry.violations import NO_ROW, NO_STEP
from tests.device.batch_cases import MAX_ROWS, MAX_TOKENS
from tests.device.batch_oracle import assert_batch_matches_oracle
from tests.device.conftest import new_checker


def hits(checker):
    return {report.site: report.count for report in checker.counters.read_now()}


def test_random_batches_are_repaired_counted_and_flagged_as_the_oracle_says(make_checker, request):
    slots_hit = set()
    for seed in range(40 if "kernel" in request.node.callspec.id else 120):
        print(f"seed {seed}")
        slots_hit |= assert_batch_matches_oracle(seed, make_checker())
    assert slots_hit >= set(range(len(sites.ENGINE_SITES))) - {
        *(sites.LOGITS, sites.MASKS, sites.EMBEDDINGS)
    }
    assert any(map(Sites.is_drill, slots_hit))


def test_a_table_is_checked_exactly_as_far_as_each_request_reaches(checker):
    table, lengths = torch.full((6, 3), -1), torch.tensor([0, 1, 16, 17, 999])
    checker.check(Launch(Rows(5, 5), groups=[KvGroup(table, 9, 16)], seq_lens=lengths), step=1)
    assert (table == 0).sum(dim=1).tolist() == [0, 1, 1, 2, 3, 0]


@pytest.mark.parametrize(("pad_slot", "repaired"), [(-1, [-1, -1, 0, 8, -1]), (0, [0, 0, 0, 8, 0])])
def test_a_bad_slot_becomes_the_engines_padding_which_is_itself_legal(checker, pad_slot, repaired):
    group = KvGroup(slots=torch.tensor([-2, -1, 0, 8, 9]), slot_high=9)
    checker.check(Launch(Rows(5, 5), groups=[group], pad_slot=pad_slot), step=1)
    assert (group.slots.tolist(), hits(checker)) == (repaired, {"slot_mapping": 3 + pad_slot})


def test_a_repaired_position_voids_its_slot_in_that_step_only(checker):
    rows, slots = Rows(2, 2), torch.tensor([7, 8])
    checker.check(Launch(rows, positions=torch.tensor([3, 99]), position_high=10), step=1)
    checker.check(Launch(rows, groups=[KvGroup(slots=slots, slot_high=20)]), step=1)
    assert slots.tolist() == [7, -1]
    slots[1] = 8
    checker.check(Launch(rows, groups=[KvGroup(slots=slots, slot_high=20)]), step=2)
    assert slots.tolist() == [7, 8]
    assert hits(checker) == {"positions": 1}


def test_a_lost_table_row_is_counted_once_and_voids_its_slots_in_every_group(checker):
    table_rows, lengths = torch.tensor([1, 99]), torch.tensor([1, 1])
    groups = [KvGroup(torch.ones(2, 2).int(), 5, 1, torch.tensor([7, 8]), 20) for _ in range(2)]
    checker.check(Launch(Rows(2, 2), None, None, 0, groups, lengths, table_rows, pad_row=0), 1)
    assert [group.slots.tolist() for group in groups] == [[7, -1], [7, -1]]
    assert (table_rows.tolist(), hits(checker)) == ([1, 0], {"block_table": 1})


def test_a_table_row_that_two_requests_share_is_repaired_to_the_null_block(checker):
    table, ones = torch.tensor([[1], [99]]), torch.tensor([1, 1])
    checker.check(Launch(Rows(2, 2), groups=[KvGroup(table, 5)], seq_lens=ones, table_rows=ones), 1)
    assert table.tolist() == [[1], [0]]


def test_a_draft_is_reported_under_the_step_that_came_before_it(checker):
    checker.check(Launch(Rows(1, 1), Ids(torch.tensor([1]), 10)), step=5)
    checker.check(Launch(Rows(1, 1), Ids(torch.tensor([-1]), 10), draft=True), NO_STEP)
    (report,) = checker.counters.read_now()
    assert (report.step, report.phase, checker.flagged(5)) == (5, "draft", {})


def test_flags_outlast_later_steps(checker):
    for step, ids in enumerate([[1, -5], [-5, 1], [1, 1]], start=1):
        checker.check(Launch(Rows(2, 2), Ids(torch.tensor(ids), 10)), step)
    assert [list(checker.flagged(step)) for step in (1, 2, 3)] == [[1], [0], []]


@pytest.mark.parametrize("starts", [[-(2**40), 1, 2**40], [3, -7, 2], [2**62, 2**63 - 1, -(2**63)]])
def test_corrupt_row_starts_do_not_send_the_guard_out_of_bounds(checker, starts):
    memory = torch.full((12,), -5)
    checker.check(Launch(Rows(2, 4, torch.tensor(starts)), Ids(memory[4:8], 10)), step=1)
    assert memory[:4].tolist() == memory[8:].tolist() == [-5] * 4


@pytest.mark.parametrize(
    "starts", [[0, 5, 2, 6], [1, 2, 4, 6], [0, -1, 4, 6], [0, 1, 2, 7], [0, 2**40, 2**41, 2**42]]
)
def test_row_starts_out_of_order_are_one_hit_on_the_whole_step(checker, starts):
    rows, slots = Rows(3, 6, torch.tensor(starts)), torch.arange(6)
    lengths = torch.tensor([1, 9, 9])
    checker.check(Launch(rows, None, torch.arange(6), 99, (), lengths, exact_lengths=True), step=1)
    checker.check(Launch(rows, groups=[KvGroup(slots=slots)]), step=1)
    assert (hits(checker), checker.flagged(1)) == ({"seq_lens": 1}, {NO_ROW: 1 << sites.SEQ_LENS})
    assert (rows.starts.tolist(), lengths.tolist()) == ([0, 2, 4, 6], [2, 9, 9])
    assert slots.tolist() == [-1] * 6


FOUR = torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": Rows(MAX_ROWS + 1, 4)}, "requests is past"),
        ({"rows": Rows(4, MAX_TOKENS + 1), "positions": FOUR}, "tokens is past"),
        ({"rows": Rows(4, 4, FOUR[:3])}, "starts must be 4 or more"),
        ({"rows": Rows(4, 4, used=FOUR[:3])}, "used must be 4 or more"),
        ({"ids": Ids(FOUR[:3], 9)}, "ids must be 4 or more"),
        ({"ids": Ids(FOUR.float(), 9)}, "not torch.float32"),
        ({"ids": Ids(FOUR, 9, is_id=FOUR)}, "is_id must be .* torch.bool"),
        ({"positions": FOUR.repeat(2)[::2]}, r"positions must be .* strides \(2,\)"),
        ({"seq_lens": FOUR.to("meta")}, "seq_lens must be .* on cpu, not .* on meta"),
        ({"table_rows": FOUR[:1]}, "table_rows must be"),
        ({"groups": [KvGroup(slots=FOUR[:3])]}, "slots must be"),
        ({"groups": [KvGroup(FOUR.view(2, 2), held_at=0)], "seq_lens": FOUR}, "needs held"),
        ({"logits_indices": FOUR, "logit_ends": FOUR[:3]}, "logit_ends must be"),
        ({"penalty_ids": FOUR.view(2, 2)}, "penalty_ids must be 8 or more"),
        ({"groups": [KvGroup(FOUR.view(2, 2))]}, "needs seq_lens"),
        ({"groups": [KvGroup(FOUR.view(2, 2).T)], "seq_lens": FOUR}, "table must be"),
    ],
)
def test_a_tensor_that_the_kernel_could_overrun_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        new_checker(kernel=False).check(dataclasses.replace(Launch(Rows(4, 4)), **change), step=1)


def test_a_layout_is_described_once_and_new_bounds_land_where_a_graph_reads_them():
    checker, slots = new_checker(kernel=True), torch.tensor([8])
    launch = Launch(Rows(1, 1), groups=KvLayout([KvGroup(slots=slots, slot_high=9)]))
    checker.check(launch, step=1)
    captured = launch.groups.description
    checker.replace_groups(launch.groups, [KvGroup(slots=slots, slot_high=8)])
    checker.check(launch, step=2)
    assert launch.groups.description is captured
    assert (slots.tolist(), checker.flagged(1), list(checker.flagged(2))) == ([-1], {}, [0])


def test_a_description_that_only_a_replay_will_write_is_not_used_outside_the_graph(monkeypatch):
    checker, layout = new_checker(kernel=True), KvLayout([KvGroup(slots=torch.tensor([8]))])
    monkeypatch.setattr(checker.counters, "is_capturing", lambda: True)
    checker.check(Launch(Rows(1, 1), groups=layout), step=1)
    assert layout.description is None


def test_a_table_is_checked_as_far_as_the_blocks_that_a_request_holds(checker):
    table, held = torch.full((2, 4), -1), torch.tensor([3, 0])
    launch = Launch(Rows(2, 2), groups=[KvGroup(table, 9, 16, held_at=0)], held=held)
    launch.seq_lens = torch.tensor([1, 17])
    checker.check(launch, step=1)
    assert table.tolist() == [[0, 0, 0, -1], [0, 0, -1, -1]]


@pytest.mark.parametrize(("given", "repaired"), [(20, 20), (8, 20), (0, 20), (10**6, 20)])
def test_a_length_must_agree_with_its_positions(checker, given, repaired):
    lengths, slots = torch.tensor([given]), torch.tensor([5, 6])
    launch = Launch(Rows(1, 2, width=2), None, torch.tensor([18, 19]), 99, [KvGroup(slots=slots)])
    launch.seq_lens, launch.exact_lengths = lengths, True
    checker.check(launch, step=1)
    assert (lengths.item(), slots.tolist()) == (repaired, [5, 6] if given == 20 else [-1, -1])


def test_a_length_past_the_blocks_of_its_request_writes_into_no_stale_one(checker):
    group = KvGroup(torch.ones(1, 4).int(), 9, 16, torch.tensor([24]), held_at=0, spans=True)
    launch = Launch(Rows(1, 1), None, torch.tensor([40]), 99, [group], torch.tensor([41]))
    launch.held, launch.exact_lengths = torch.tensor([2]), True
    checker.check(launch, step=1)
    assert (launch.seq_lens.item(), group.slots.item(), hits(checker)) == (32, -1, {"seq_lens": 1})


def test_a_request_that_samples_from_anothers_token_gets_its_own_last(checker):
    indices, rows = torch.tensor([4, 4]), Rows(2, 5, torch.tensor([0, 3]))
    checker.check(Launch(rows, logits_indices=indices), step=1)
    assert (indices.tolist(), list(checker.flagged(1))) == ([2, 4], [0])


def test_a_drafts_padding_is_repaired_and_not_counted(checker):
    ids, group = torch.tensor([-1, -1]), KvGroup(slots=torch.tensor([3, -1]))
    checker.check(Launch(Rows(2, 2), Ids(ids, 9), groups=[group], draft=True), NO_STEP)
    assert (ids.tolist(), hits(checker)) == ([0, 0], {"token_ids": 1})


def test_ids_that_are_not_contiguous_are_repaired_in_place(checker):
    memory = torch.tensor([[3, -5], [99, -5]])
    checker.check(Launch(Rows(2, 2), Ids(memory[:, :1], 9)), step=1)
    assert (memory.tolist(), list(checker.flagged(1))) == ([[3, -5], [0, -5]], [1])


def test_flags_that_stay_on_the_device_name_the_same_requests(checker):
    checker.workspace.host_flags = None
    checker.check(Launch(Rows(2, 2), Ids(torch.tensor([1, -5]), 10)), step=3)
    assert (checker.flagged(3), checker.flagged(4)) == ({1: 1 << sites.TOKEN_IDS}, {})
