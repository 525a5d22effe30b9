"""A power sensor may freeze at any point of a log, and a steady load is no freeze."""

import pytest


@pytest.fixture
def report(powerlog, tmp_path):
    """report(samples, *options), where each sample is its watts and its utilization."""

    def run(samples, *options):
        rows = "".join(f"{at_s},{w},{pct}\n" for at_s, (w, pct) in enumerate(samples))
        (tmp_path / "log.csv").write_text("time_s,power_w,util\n" + rows)
        return powerlog("report", tmp_path / "log.csv", *options)

    return run


def wavering(count, power_w, utilization_pct):
    return [(power_w + (-1) ** n * 0.13, utilization_pct) for n in range(count)]


LOAD, IDLE, STUCK = wavering(100, 300, 90), wavering(100, 20, 0), [(300.5, 90)] * 101


@pytest.mark.parametrize(
    ("samples", "frozen_s", "share"),
    [
        (LOAD + STUCK, 100, 0.5),
        (LOAD + STUCK + LOAD + LOAD, 100, 0.25),
        (IDLE + [(20, 0)] * 21 + [(20, 90)] * 80, 100, 0.5),
    ],
    ids=["to the end", "for a time", "as the load begins"],
)
def test_a_freeze_is_flagged_with_the_share_of_energy_in_doubt(report, samples, frozen_s, share):
    (gpu,) = report(samples, "--json").json["gpus"]
    assert (gpu["frozen_sensor"], gpu["frozen_s"]) == (True, frozen_s)
    assert gpu["frozen_energy_frac"] == pytest.approx(share, abs=0.005)
    assert f"for {frozen_s} s, so {share:.0%} of the energy is in doubt" in report(samples).out


def test_a_sensor_that_ends_frozen_gives_no_years_cost(report):
    assert report(LOAD + STUCK, "--json").json["total"]["kwh_per_year"] is None


@pytest.mark.parametrize(
    "samples",
    [
        LOAD + [(20.5, 0)] * 500,
        [(20, 0)] * 50 + [(299, 100), (301, 100)] * 20 + [(300, 100)] * 500,
        [sample for sample in LOAD for _ in range(30)],
    ],
    ids=["a steady idle card", "whole watts at the power limit", "an exporter that lags"],
)
def test_a_reading_that_may_well_repeat_is_no_freeze(report, samples):
    (gpu,) = report(samples, "--json").json["gpus"]
    assert (gpu["frozen_sensor"], gpu["frozen_s"]) == (False, 0)


def test_one_sample_gives_no_years_cost(report):
    assert report(LOAD[:1], "--json").json["total"]["kwh_per_year"] is None
    assert "there is no year's cost" in report(LOAD[:1]).out
