import pytest
import torch

from guard_telemetry import sites
from guard_telemetry.device.launch import Ids, KvGroup, KvLayout, Launch, Rows
from guard_telemetry.device.plan import Plan, whole_buffer
from tests.device.conftest import new_checker

FRESH = ["ids", "used", "table_rows", "held", "logits_indices", "logit_ends"]


def new_step(kernel):
    checker, table = new_checker(kernel), torch.tensor([[1, 1], [1, 99], [99, 99]])
    layout = KvLayout([KvGroup(table, 9, 16, held_at=0)])
    launch = Launch(Rows(3, 6, width=2), Ids(torch.ones(0).int(), 9), groups=layout)
    launch.seq_lens = torch.ones(3).int()
    values = ([1, 99, 99, 1], [1, 2], [0, 1], [1, 2, 2], [0, 0], [1, 2])
    return checker, Plan(checker, launch, FRESH), table, [torch.tensor(each) for each in values]


@pytest.mark.parametrize("kernel", [True, False], ids=["kernel", "twin"])
def test_a_plan_does_what_its_launch_does(kernel):
    checker, plan, table, fresh = new_step(kernel)
    assert plan.run(2, 4, 1, sites.ALL_SITES, fresh) is kernel
    if not kernel:
        checker.check(plan.as_launch(2, 4, fresh), 1)
    assert (fresh[0].tolist(), fresh[4].tolist()) == ([1, 99, 0, 1], [0, 3])
    assert table.tolist() == [[1, 1], [1, 0], [99, 99]]
    hit = sites.site_bits(["token_ids", "block_table", "logits_indices"])
    assert checker.flagged(1) == {1: hit}


@pytest.mark.parametrize("name", FRESH)
@pytest.mark.parametrize(
    "spoil",
    [lambda t: t.float(), lambda t: t.repeat(2)[::2], lambda t: t.to("meta"), lambda t: t[:1]],
)
def test_a_tensor_that_the_kernel_could_overrun_is_left_to_the_checker(name, spoil):
    _, plan, _, fresh = new_step(kernel=True)
    at = FRESH.index(name)
    fresh[at] = spoil(fresh[at])
    is_only_short = name == "logits_indices" and len(fresh[at]) == 1  # its size goes along
    assert plan.run(2, 4, 1, sites.ALL_SITES, fresh) is is_only_short


@pytest.mark.parametrize(("count", "tokens"), [(4, 4), (2, 7), (0, 0)])
def test_a_step_past_the_plans_size_is_left_to_the_checker(count, tokens):
    _, plan, _, fresh = new_step(kernel=True)
    assert not plan.run(count, tokens, 1, sites.ALL_SITES, [t.repeat(3) for t in fresh])


def test_a_buffers_front_stands_for_all_that_lies_behind_it():
    assert whole_buffer(torch.arange(6)[2:3]).tolist() == [2, 3, 4, 5]
