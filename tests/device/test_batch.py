import dataclasses

import pytest
import torch

from guard_telemetry import sites
from guard_telemetry.device import descriptions, twin
from guard_telemetry.device.batch import BatchChecker, Ids, KvGroup, Launch, Rows
from guard_telemetry.device.counters import Counters
from guard_telemetry.sites import Sites
from guard_telemetry.violations import NO_STEP
from tests.device.batch_cases import MAX_ROWS, MAX_TOKENS
from tests.device.batch_oracle import assert_batch_matches_oracle


def new_checker(kernel):
    counters = Counters(torch.device("cpu"), Sites())
    checker = BatchChecker(counters, MAX_ROWS, MAX_TOKENS)
    if kernel:  # not by uses_kernel, which would hide a broken kernel behind the twin
        from guard_telemetry.device.batch_kernel import BatchKernel

        checker._run = BatchKernel(checker).run
    return checker


@pytest.fixture(params=["kernel", "twin", "twin with no shortcut"])
def make_checker(request, monkeypatch):
    if request.param == "twin with no shortcut":  # as on every device but a CPU
        monkeypatch.setattr(twin, "is_surely_clean", lambda *_: False)
    return lambda: new_checker(request.param == "kernel")


@pytest.fixture
def checker(make_checker):
    return make_checker()


def hits(checker):
    return {report.site: report.count for report in checker.counters.read_now()}


def test_random_batches_are_repaired_counted_and_flagged_as_the_oracle_says(make_checker, request):
    slots_hit = set()
    for seed in range(40 if "kernel" in request.node.callspec.id else 120):
        print(f"seed {seed}")
        slots_hit |= assert_batch_matches_oracle(seed, make_checker())
    assert slots_hit >= set(range(len(sites.ENGINE_SITES)))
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
    assert (report.step, report.phase, checker.flagged_rows(5, False)) == (5, "draft", [])


def test_flags_outlast_later_steps(checker):
    for step, ids in enumerate([[1, -5], [-5, 1], [1, 1]], start=1):
        checker.check(Launch(Rows(2, 2), Ids(torch.tensor(ids), 10)), step)
    assert [checker.flagged_rows(step, False) for step in (1, 2, 3)] == [[1], [0], []]


@pytest.mark.parametrize("starts", [[-(2**40), 1, 2**40], [3, -7, 2], [2**62, 2**63 - 1, -(2**63)]])
def test_corrupt_row_starts_do_not_send_the_guard_out_of_bounds(checker, starts):
    memory = torch.full((12,), -5)
    checker.check(Launch(Rows(2, 4, torch.tensor(starts)), Ids(memory[4:8], 10)), step=1)
    assert memory[:4].tolist() == memory[8:].tolist() == [-5] * 4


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
        ({"groups": [KvGroup(FOUR.view(2, 2))]}, "needs seq_lens"),
        ({"groups": [KvGroup(FOUR.view(2, 2).T)], "seq_lens": FOUR}, "table must be"),
    ],
)
def test_a_tensor_that_the_kernel_could_overrun_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        new_checker(kernel=False).check(dataclasses.replace(Launch(Rows(4, 4)), **change), step=1)


def describe(kept, slot_high):
    buffer, at, _ = kept.of([KvGroup(slots=torch.zeros(1).long(), slot_high=slot_high)])
    return buffer[at : at + descriptions.GROUP_WORDS]


def test_slots_that_are_allocated_anew_share_one_description():
    kept = descriptions.Descriptions(Counters(torch.device("cpu"), Sites()))
    launches = [[KvGroup(slots=torch.zeros(1).long())] for _ in range(3)]
    assert len({kept.of(groups)[1] for groups in launches}) == 1


def test_a_captured_description_needs_no_copy_and_outlives_the_ring(monkeypatch):
    monkeypatch.setattr(descriptions, "RING_WORDS", 3 * descriptions.GROUP_WORDS)
    counters = Counters(torch.device("cpu"), Sites())
    kept = descriptions.Descriptions(counters)
    with monkeypatch.context() as capture:
        capture.setattr(counters, "is_capturing", lambda: True)
        capture.setattr(torch.Tensor, "copy_", None)
        captured = describe(kept, 77)
    for slot_high in (*range(1, 9), 1, 77):
        assert describe(kept, slot_high)[-1] == slot_high
        assert captured[-1] == 77
