import numpy as np
import pytest

from guard_telemetry.power.judge.idle_state import classify
from guard_telemetry.power.judge.recovery import burst_starts_s, fixed_period
from guard_telemetry.power.series import Series


def period_s(starts_s, watch_s, interval_s):
    seen_s = np.unique(np.ceil(np.array(starts_s) / interval_s) * interval_s)
    period = fixed_period(seen_s, 0, watch_s, interval_s)
    return period and period.period_s


@pytest.mark.parametrize(("watch_s", "interval_s"), [(100, 0.1), (300, 1), (600, 10)])
def test_peoples_requests_hardly_ever_pass_for_a_probe(watch_s, interval_s):
    rng = np.random.default_rng(1)
    trials = [rng.uniform(0, watch_s, count) for count in (3, 4, 6, 12) for _ in range(150)]
    assert sum(bool(period_s(starts_s, watch_s, interval_s)) for starts_s in trials) <= 3


@pytest.mark.parametrize(
    ("starts_s", "expected_s"),
    [
        pytest.param([20, 50.2, 80.3], 30.2, id="three of Docker's"),
        pytest.param([20, 50, 81.3], None, id="three that are nearly in step"),
        pytest.param([5, 15, 25, 35, 45, 55, 65, 85, 95], 10, id="one was not seen"),
        pytest.param([5, 15, 21, 25, 35, 48, 55, 65, 75, 85, 89, 92, 95], 10, id="among people"),
        pytest.param([5, 15.4, 24.8, 35.3, 45, 54.6, 65.2, 75, 84.7, 95], 10, id="a busy prober"),
        pytest.param([5, 15, 25, 35, 45, 55, 65], None, id="it has stopped"),
    ],
)
def test_a_period_needs_many_events_or_exact_ones(starts_s, expected_s):
    assert period_s(starts_s, 100, 0.1) == pytest.approx(expected_s, abs=0.11)


@pytest.mark.parametrize("rise_w", [20, 35, 45, 50, 80])
def test_a_burst_is_counted_once_though_its_noisy_power_outlasts_it(rise_w):
    tenths = np.arange(400) % 20
    is_raised = (tenths >= 3) & (tenths < 12)
    readings = {
        "pstate": np.full(400, 2.0),
        "utilization_pct": 40.0 * np.isin(tenths, (3, 4)),
        "power_w": (112 + rise_w * is_raised) * np.random.default_rng(1).normal(1, 0.02, 400),
    }
    gpu = Series(0, np.arange(400) / 10, readings)
    assert burst_starts_s(gpu, classify(gpu)) == pytest.approx(np.arange(0.3, 40, 2))


def test_power_alone_shows_a_burst_that_takes_long_to_fade():
    power_w = np.tile(np.repeat([112.0, 200.0, 135.0, 112.0], [5, 10, 12, 23]), 6)
    gpu = Series(0, np.arange(300) / 10, {"pstate": np.full(300, 2.0), "power_w": power_w})
    assert burst_starts_s(gpu, classify(gpu)) == pytest.approx(np.arange(0.5, 30, 5))
