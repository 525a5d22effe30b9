import pytest

from guard_telemetry.errors import InputError
from guard_telemetry.power.judge.verdict import judge
from guard_telemetry.power.logs.parse import read_log
from tests.power.made_up import (
    GAP,
    H100,
    H100_BOOSTED,
    H100_IDLE,
    H100_LOAD,
    LOAD,
    NO_PROCESS,
    P2,
    P5,
    P8,
    level,
    record,
)

WORK = ((5, P8), (10, LOAD))


@pytest.fixture
def verdict(tmp_path):
    def of(*stretches, within_s=30, baseline=None, max_idle_w=None, **options):
        log = read_log(record(tmp_path / "run.csv", *stretches, **options))
        if baseline:
            baseline = read_log(record(tmp_path / "baseline.csv", *baseline, **options))
        return judge(log, within_s, baseline, max_idle_w).gpus[0]

    return of


@pytest.mark.parametrize(
    ("tail", "expected", "recovery_s"),
    [
        pytest.param([(5, P2), (30, P8)], "recovered", 6, id="steps down"),
        pytest.param([(8, P2), (3, P5), (30, P8)], "recovered", 12, id="through P5"),
        pytest.param([(5, P2), (4, P8)], "recovered", 6, id="idle for just 3 s"),
        pytest.param([(5, P2), (3, P8)], "inconclusive", None, id="idle for 2 s"),
        pytest.param([(5, P2), (2, P8), (2, P2), (9, P8)], "recovered", 10, id="a brief dip"),
        pytest.param([(5, P2), (9, P8), (2, P2), (9, P8)], "recovered", 6, id="a 2 s blip"),
        pytest.param([(5, P2), (9, P8), (3, P2), (9, P8)], "recovered", 18, id="a 3 s excursion"),
        pytest.param([(5, P2), (9, P8), (1, P2)], "recovered", 6, id="ends in a blip"),
        pytest.param([(29, P2), (9, P8)], "recovered", 30, id="just in time"),
        pytest.param([(30, P2), (9, P8)], "stuck", 31, id="just too late"),
        pytest.param([(40, P2)], "stuck", None, id="never steps down"),
        pytest.param([(20, P2), (1, P8), (20, P2)], "stuck", None, id="never for long"),
        pytest.param([(5, P2), (9, P8), (60, P2)], "stuck", None, id="wakes for good"),
        pytest.param([(5, P2), (90, P8), (5, P2), (90, P8)], "inconclusive", 101, id="wakes once"),
        pytest.param([(20, P2)], "inconclusive", None, id="too short"),
        pytest.param([], "inconclusive", None, id="ends under load"),
        pytest.param([(5, P2), (600, GAP), (5, P2)], "inconclusive", None, id="gap, then awake"),
        pytest.param([(5, P2), (600, GAP), (9, P8)], "inconclusive", None, id="gap, then idle"),
        pytest.param([(5, P2), (40, P8 | NO_PROCESS)], "inconclusive", None, id="process exits"),
        pytest.param([(40, P2), (9, P8 | NO_PROCESS)], "stuck", None, id="stuck until it exits"),
        pytest.param([(5, P2), (9, P8), (9, P8 | NO_PROCESS)], "recovered", 6, id="exits later"),
        pytest.param([(5, P2), (40, {"status": "lost"})], "inconclusive", None, id="lost"),
        pytest.param([(5, P2), (40, {"status": "asleep"})], "recovered", 6, id="suspends"),
        pytest.param([(9, P8 | {"utilization_pct": 30})], "recovered", 1, id="draws a desktop"),
    ],
)
def test_a_geforce_card_is_judged_by_what_follows_its_load(verdict, tail, expected, recovery_s):
    result = verdict(*WORK, *tail)
    assert (result.verdict, result.recovery_s) == (expected, recovery_s), result.reason


@pytest.mark.parametrize(
    "only",
    [
        ("pstate", "utilization_pct"),
        ("pstate", "power_w"),
        ("mem_clock_mhz", "utilization_pct"),
        ("sm_clock_mhz", "power_w"),
        ("power_w", "utilization_pct"),
        ("power_w",),
    ],
)
def test_any_one_kind_of_evidence_gives_the_same_verdicts(verdict, only):
    back = verdict(*WORK, (5, P2), (40, P8), only=only, name=None)
    assert (back.verdict, back.recovery_s) == ("recovered", 6)
    assert verdict(*WORK, (45, P2), only=only, name=None).verdict == "stuck"


def test_with_no_load_an_idle_card_passes_and_one_in_p2_is_stuck(verdict):
    idle = verdict((10, P8))
    assert (idle.verdict, idle.recovery_s, idle.idle_power_w) == ("recovered", None, 21)
    assert verdict((10, H100_IDLE), name=H100).verdict == "recovered"
    assert verdict((40, P2), name=None).verdict == "stuck"
    assert verdict((20, P2)).verdict == "inconclusive"
    assert verdict((20, P2), within_s=10).verdict == "stuck"
    assert verdict((40, LOAD), only=("pstate", "power_w")).verdict == "inconclusive"


def test_a_geforce_card_that_was_awake_before_the_load_is_still_stuck(verdict):
    result = verdict((5, P8 | NO_PROCESS), (20, P2), (10, LOAD), (40, P2))
    assert (result.verdict, result.idle_power_w, result.context_cost_w) == ("stuck", 112, None)


def test_a_card_that_idles_in_p0_is_judged_by_its_clock(verdict):
    work = (5, H100_IDLE), (10, H100_LOAD)
    assert verdict(*work, (3, H100_BOOSTED), (9, H100_IDLE), name=H100).recovery_s == 4
    assert verdict(*work, (40, H100_BOOSTED), name=H100).verdict == "stuck"


def test_a_pass_against_a_level_that_was_already_raised_says_so(verdict):
    result = verdict((5, H100_BOOSTED), (10, H100_LOAD), (40, H100_BOOSTED), name=H100)
    assert result.verdict == "recovered"
    assert "on watts alone, at 1980 MHz" in result.notes[0]


def test_what_a_bare_context_costs_is_reported_apart_from_stuck(verdict):
    bare, tail = (5, H100_IDLE | NO_PROCESS), ((10, H100_LOAD), (40, H100_BOOSTED))
    result = verdict(bare, (5, H100_BOOSTED), *tail, name=H100)
    assert (result.verdict, result.context_cost_w) == ("recovered", 50)
    unknown = verdict(bare, *tail, name=H100)
    assert unknown.verdict == "inconclusive"
    assert "CUDA context" in unknown.reason


def test_a_baseline_or_a_wattage_sets_the_bar_where_the_log_has_none(verdict):
    run = (10, H100_LOAD), (40, H100_BOOSTED)
    assert "--baseline" in verdict(*run, name=H100).reason
    assert verdict(*run, name=H100, baseline=[(9, H100_BOOSTED)]).verdict == "recovered"
    assert verdict(*run, name=H100, baseline=[(9, H100_IDLE)]).verdict == "stuck"
    assert verdict(*run, name=H100, max_idle_w=130).verdict == "recovered"
    assert verdict(*run, name=H100, max_idle_w=100).verdict == "stuck"


def test_a_baseline_of_other_gpus_is_refused(tmp_path):
    (tmp_path / "a").write_text("index,power.draw\n0,20\n")
    (tmp_path / "b").write_text("index,power.draw\n1,20\n2,20\n")
    with pytest.raises(InputError, match="lacks GPU 0"):
        judge(read_log(tmp_path / "a"), baseline=read_log(tmp_path / "b"))


def test_p8_at_twice_the_usual_watts_is_noted_and_not_stuck(verdict):
    result = verdict(*WORK, (40, P8 | {"power_w": 45}))
    assert result.verdict == "recovered"
    assert "not the engine" in result.notes[0]


def test_full_utilization_at_low_flat_power_is_a_spin_and_not_a_load(verdict):
    work, spin = ((5, H100_IDLE), (10, H100_LOAD)), level(0, 130, 1980, 2619, 100)
    result = verdict(*work, (40, spin), name=H100, limit_w=700)
    assert (result.verdict, "spins" in result.reason) == ("stuck", True)
    assert verdict(*work, (40, H100_LOAD), name=H100, limit_w=700).verdict == "inconclusive"


def test_a_frozen_power_sensor_is_no_evidence_of_idling(verdict):
    frozen = [(n, s | {"power_w": 46}) for n, s in (*WORK, (40, P2))]
    result = verdict(*frozen, only=("power_w", "utilization_pct"), name=None)
    assert (result.verdict, result.idle_power_w) == ("inconclusive", None)


def test_samples_far_apart_are_no_evidence_of_being_stuck(verdict):
    assert verdict((180, P8), (180, LOAD), (300, P8), step_s=60).verdict == "inconclusive"


def test_only_the_last_load_decides_and_earlier_failures_are_noted(verdict):
    result = verdict(*WORK, (60, P2), (5, LOAD), (5, P2), (9, P8))
    assert (result.verdict, result.recovery_s) == ("recovered", 6)
    assert result.notes == ["after 1 earlier load(s) it did not idle within 30 s"]


def test_a_wake_up_long_after_an_earlier_load_is_no_failure_to_idle(verdict):
    assert verdict(*WORK, (5, P2), (40, P8), (9, P2), (20, P8), (5, LOAD), (9, P8)).notes == []


def test_in_a_cycle_bursts_after_the_load_are_what_keeps_the_card_stuck(verdict):
    probes = [(9, P2), (1, P2 | {"utilization_pct": 20})] * 4
    assert verdict((5, P8), (10, LOAD | {"phase": "load"}), *probes).verdict == "stuck"


@pytest.mark.parametrize("only", [("power_w", "utilization_pct"), None])
def test_a_desktops_short_blips_are_no_load(verdict, only):
    blip = (1, P5 | {"utilization_pct": 8, "power_w": 25})
    result = verdict((20, P8), blip, (40, P8), blip, (1, P8), only=only, name=None)
    assert (result.verdict, result.idle_power_w, result.load_end_s) == ("recovered", 21, None)
    request = (1, P2 | {"utilization_pct": 8})
    assert verdict((20, P8), request, (9, P2), (9, P8), only=only, name=None).recovery_s == 10


@pytest.mark.parametrize("idle_s", [5, 25, 30, 200])
@pytest.mark.parametrize(("awake_s", "expected"), [(12, "recovered"), (45, "stuck")])
def test_a_wake_with_no_load_is_timed_from_its_own_start(verdict, idle_s, awake_s, expected):
    result = verdict((idle_s, P8), (awake_s, P2), (60, P8))
    assert (result.verdict, result.awake_s) == (expected, awake_s)


def test_a_gap_may_hide_how_long_a_wake_with_no_load_lasted(verdict):
    assert verdict((9, P8), (5, P2), (600, GAP), (9, P8)).verdict == "inconclusive"


@pytest.mark.parametrize(("loaded_s", "is_noted"), [(20, False), (0, True)])
def test_freed_memory_matters_only_if_the_card_had_not_idled_by_then(verdict, loaded_s, is_noted):
    model = {"memory_used_mib": 16_000, "compute_processes": None}
    freed = model | {"memory_used_mib": 900}
    result = verdict((10, LOAD | model), (5, P2 | model), (loaded_s, P8 | model), (20, P8 | freed))
    assert (result.recovery_s, "freed" in " ".join(result.notes)) == (6, is_noted)


def test_a_card_whose_rows_end_early_is_lost_and_not_recovered(tmp_path):
    rows = [f"{t},{gpu},P8,0" for t in range(40) for gpu in (0, 1) if t < 2 or not gpu]
    (tmp_path / "log").write_text("\n".join(["time,index,pstate,utilization.gpu", *rows]))
    first, second = judge(read_log(tmp_path / "log")).gpus
    assert (first.verdict, second.verdict) == ("recovered", "inconclusive")
    assert "lost" in second.reason


def test_one_stuck_gpu_decides_the_whole_log(tmp_path):
    rows = [f"{t},{gpu},P{8 if gpu else 2},0" for t in range(40) for gpu in (0, 1)]
    (tmp_path / "log").write_text("\n".join(["time,index,pstate,utilization.gpu", *rows]))
    judgement = judge(read_log(tmp_path / "log"))
    assert judgement.verdict == "stuck"
    assert [gpu.verdict for gpu in judgement.gpus] == ["stuck", "recovered"]


def test_a_card_that_was_lost_and_answers_again_is_noted(verdict):
    result = verdict((9, P8), (9, {"status": "lost"}), *WORK, (40, P8))
    assert (result.verdict, "was lost" in result.notes[0]) == ("recovered", True)


def test_a_large_cards_blip_in_p0_is_no_load(verdict):
    blip = (1, level(0, 58, 2520, 10_501, 9))
    assert verdict((20, P8), blip, (20, P8)).load_end_s is None


@pytest.mark.parametrize(("power_w", "expected"), [(104, "stuck"), (230, "inconclusive")])
def test_full_utilization_that_adds_little_to_idle_power_is_a_spin(verdict, power_w, expected):
    pinned = level(0, power_w, 1980, 2619, 100)
    assert verdict((20, H100_IDLE), (60, pinned), name=H100).verdict == expected


def test_a_card_that_alone_never_answers_is_lost(tmp_path):
    rows = [f"{t},{gpu},{'[Unknown Error]' if gpu else 'P8'}" for t in range(9) for gpu in (0, 1)]
    (tmp_path / "log").write_text("\n".join(["time,index,pstate", *rows]))
    assert "lost" in judge(read_log(tmp_path / "log")).gpus[1].reason


def test_a_dip_in_a_steady_loads_utilization_is_no_idle_level(verdict):
    steady = level(0, 190, 1980, 2619, 100)
    dip = (1, steady | {"utilization_pct": 0, "power_w": 170})
    assert verdict((9, steady), dip, (60, steady), name=H100).verdict == "inconclusive"
