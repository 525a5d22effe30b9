"""The first of two ranks, whose peer's part in each exchange is scripted."""

import pytest
import torch.distributed as distributed

from guard_telemetry.config import Mode
from guard_telemetry.engines.repairs import Repair
from tests.engines.sglang.stand_in import Scheduler, decode_of


@pytest.fixture
def beside_a_peer(guarded, store, monkeypatch):
    """beside_a_peer(repair, has_lost_slot) runs one step that is clean on this rank."""

    def run(repair, has_lost_slot):
        flags = [True, has_lost_slot]

        def gather(parts, own, _):
            parts[:] = own, [repair]

        monkeypatch.setattr(distributed, "all_reduce", lambda own, *_: own.add_(flags.pop(0)))
        monkeypatch.setattr(distributed, "all_gather_object", gather)
        store.set("guard_telemetry/guarded/1", "1")
        scheduler = guarded(Scheduler(tp_size=2), Mode.RETRY)
        scheduler.admit("hit", 3), scheduler.admit("clean", 3)
        scheduler.step(decode_of(scheduler))
        return [request.rid for request in scheduler.waiting_queue], scheduler.flushes

    return run


def test_a_hit_that_only_the_peer_saw_is_healed_here_too(beside_a_peer):
    assert beside_a_peer(Repair("hit", 2, ("token_ids",)), False) == (["hit"], 0)


def test_a_slot_that_only_the_peer_lost_empties_this_pool_too(beside_a_peer):
    assert beside_a_peer(Repair("hit", 2, ("block_table",)), True) == (["hit", "clean"], 1)
