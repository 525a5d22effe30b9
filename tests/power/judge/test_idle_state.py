"""`diagnose`, `verify` and the daemon share one rule, so none contradicts another."""

import pytest

from guard_telemetry.daemon.gpus import HotIdle
from guard_telemetry.power.sample import Gpu, Sample
from tests.power.made_up import H100, H100_BOOSTED, H100_IDLE, P2, P5, P8, RTX_3090, level, record

IDLE, HOT = ("idle", "recovered", False), ("awake", "stuck", True)
WATTS_ALONE = {"power_w": 112, "utilization_pct": 0, "compute_processes": 1}


@pytest.mark.parametrize(
    ("name", "levels", "expected"),
    [
        (RTX_3090, [P8], IDLE),
        (RTX_3090, [P5], IDLE),
        (RTX_3090, [P2], HOT),
        (RTX_3090, [P8, P5], HOT),
        (RTX_3090, [WATTS_ALONE], ("unknown", "inconclusive", None)),
        (H100, [H100_IDLE], IDLE),
        (H100, [H100_IDLE, H100_BOOSTED], HOT),
        # A CUDA context alone may hold these up.
        (H100, [H100_BOOSTED], ("awake", "inconclusive", None)),
        ("Tesla T4", [level(0, 27, 585, 5000)], ("awake", "recovered", None)),
    ],
)
def test_all_three_agree_about_one_card(powerlog, tmp_path, name, levels, expected):
    path = record(tmp_path / "log", *((60, readings) for readings in levels), name=name)
    daemon = HotIdle(within_s=30)
    for now_s in range(60 * len(levels)):
        daemon.observe(now_s, Sample(Gpu(0, name=name), **levels[now_s // 60]), now_s, ["engine"])
    (diagnosed,) = powerlog("diagnose", path, "--json").json["gpus"]
    verdict = powerlog("verify", path, "--json").json["verdict"]
    assert (diagnosed["state"], verdict, daemon.is_hot) == expected
