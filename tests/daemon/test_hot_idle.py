import itertools

import pytest

from guard_telemetry.daemon.gpus import HotIdle
from guard_telemetry.power.sample import Gpu, Sample
from tests.power.made_up import H100, H100_BOOSTED, H100_IDLE, NO_PROCESS, P2, P5, RTX_3090


def verdicts(*stretches, name=H100):
    """Each stretch is (seconds, readings, engine), and its engine is idle from when it appears."""
    rule, clock, since_s, seen = HotIdle(within_s=30), itertools.count(), {}, set()
    for length_s, readings, engine in stretches:
        for now_s in itertools.islice(clock, length_s):
            idle_s = now_s - since_s.setdefault(engine, now_s)
            rule.observe(now_s, Sample(Gpu(0, name=name), **readings), idle_s, [engine])
            seen.add(rule.is_hot)
    return seen


@pytest.mark.parametrize(
    "before",
    [
        pytest.param([(20, H100_IDLE, "a")], id="before its model was loaded"),
        pytest.param([(60, H100_IDLE | NO_PROCESS, "a")], id="before it had a context"),
        pytest.param([(60, H100_IDLE, "b")], id="under another engine"),
        pytest.param([(60, H100_BOOSTED, "a"), (1, H100_IDLE, "a")], id="for one sample"),
    ],
)
def test_an_h100_that_idles_in_p0_is_not_hot_for_having_drawn_less(before):
    assert True not in verdicts(*before, (90, H100_BOOSTED, "a"))


def test_it_is_hot_if_it_has_idled_lower_under_the_same_engine():
    assert True in verdicts((60, H100_IDLE, "a"), (9, H100_BOOSTED, "a"))


def test_a_geforce_card_may_rest_in_p5_and_not_in_p2():
    assert True in verdicts((40, P2, "a"), name=RTX_3090)
    rule = HotIdle(within_s=30)
    for now_s in range(60):
        rule.observe(now_s, Sample(Gpu(0, name=RTX_3090), **P5), now_s, ["a"])
    assert rule.is_hot is False
