import subprocess
import sys
from types import SimpleNamespace

import pytest

from guard_telemetry.power.diagnose import observation
from tests.power.made_up import (
    H100,
    LOAD,
    NO_PROCESS,
    P2,
    P5,
    P8,
    level,
    record,
)
from tests.power.scripted_nvml import BUSY, IDLE, STUCK, state

SERVER = {"pids": [9_000_000]}
BOOSTED = state(122, 0, 1980, 2619, 0, 5) | {"name": H100, "limit_mw": 700_000}


def signatures(result):
    return [finding["signature"] for finding in result.json["gpus"][0]["findings"]]


@pytest.mark.parametrize(
    ("card", "expected", "status"),
    [
        (IDLE | SERVER, [], 0),
        (state(72, 0, 345, 2619, 0, 5) | {"name": H100}, [], 0),
        (BUSY | SERVER, [], 3),
        (STUCK | SERVER, ["periodic_device_work"], 1),
        (state(45, 8, 210, 405, 0, 1), ["high_idle_power"], 1),
        (BOOSTED | SERVER | {"utilization_pct": 100}, ["spinning_kernel"], 1),
        (BOOSTED | SERVER, ["context_boost"], 1),
        (state(50, 0, 1303, 3615, 0, 3) | SERVER | {"name": "Tesla P40"}, ["held_by_memory"], 1),
        (state(27, 0, 585, 5000, 0, 3) | SERVER | {"name": "Tesla T4"}, ["held_by_memory"], 1),
        (state(40, 5, 600, 810, 0, 2) | {"display_active": 1}, ["display"], 1),
        (STUCK | SERVER | {"name": "NVIDIA RTX A6000"}, ["held_by_memory"], 1),
        (STUCK | {"memory_used_mib": 2, "persistence_mode": 0}, ["monitor_wakeups"], 1),
        (STUCK | SERVER | {"clock_reasons": 2}, ["fixed_clocks"], 1),
        (BOOSTED | {"application_clock_mhz": 1980, "default_clock_mhz": 1500}, ["fixed_clocks"], 1),
        (STUCK | {"display_active": 1}, ["display"], 1),
        (STUCK | SERVER | {"memory_used_mib": 700}, ["context_boost"], 1),
        (state(98, 0, 2520, 9001, 0, 4) | SERVER | {"name": "NVIDIA L40S"}, ["context_boost"], 1),
        (BOOSTED | {"utilization_pct": 100, "memory_used_mib": 1}, ["stuck_utilization"], 1),
    ],
)
def test_each_signature_is_told_from_the_others(driver, proc, powerlog, card, expected, status):
    driver.add(**card)
    result = powerlog("diagnose", "--duration", 0.1, "--json")
    assert (signatures(result), result.status) == (expected, status)
    assert result.json["notes"] == []


def test_the_cause_the_process_and_the_remedy_are_named(driver, holder, powerlog):
    driver.add(**STUCK, pids=[pid := holder()])
    out = powerlog("diagnose", "--duration", 0.1).out
    for words in ("polling reader", f"VLLM::(Worker) (pid {pid})", "GUARD_IDLE_TAIL", "GUARD_SAVE"):
        assert words in out


def test_a_container_says_what_it_cannot_see_and_finds_its_own_process(
    driver, proc, holder, powerlog
):
    pid = holder()
    (proc / "self/ns/pid").unlink()
    (proc / "self/ns/pid").symlink_to("pid:[4026532999]")
    driver.add(**STUCK, pids=[900_001])
    document = powerlog("diagnose", "--duration", 0.1, "--json").json
    assert "cannot see the host's processes" in document["notes"][0]
    assert [process["pid"] for process in document["gpus"][0]["processes"]] == [pid]


def test_a_process_that_spins_beside_an_idle_gpu_is_named(driver, powerlog):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            driver.add(pids=[spinner.pid])
            result = powerlog("diagnose", "--duration", 1, "--json")
        finally:
            spinner.kill()
    (finding,) = result.json["gpus"][0]["findings"]
    assert finding["signature"] == "cpu_spin"
    assert [process["pid"] for process in finding["processes"]] == [spinner.pid]


def test_whoever_keeps_a_laptop_gpu_from_suspending_is_named(
    driver, holder, powerlog, runtime_status
):
    driver.add(name="NVIDIA GeForce RTX 4070 Laptop GPU")
    assert f"(pid {holder()})" in powerlog("diagnose", "--duration", 0.1).out
    runtime_status.write_text("suspended")
    assert powerlog("diagnose", "--duration", 0.1).status == 0


@pytest.mark.parametrize(
    ("stretches", "expected"),
    [
        ([(9, P2), (1, LOAD)] * 3, ["health_probe"]),
        ([(4, P2), (1, P2 | {"power_w": 170})] * 6, ["health_probe"]),
        ([(2, P2), (1, LOAD), (3, P2), (1, LOAD), (25, P8)], []),
        ([(10, LOAD), (12, P2), (15, P8)], []),
        ([(10, LOAD), (9, P2)], []),
        ([(10, LOAD), (40, P2)], ["periodic_device_work"]),
        ([(40, P2 | NO_PROCESS)], ["fixed_clocks"]),
    ],
)
def test_a_pattern_in_time_is_told_from_a_normal_step_down(powerlog, tmp_path, stretches, expected):
    path = record(tmp_path / "log", *stretches)
    assert signatures(powerlog("diagnose", path, "--json")) == expected


def test_a_video_player_is_not_taken_for_a_polling_reader(driver, holder, powerlog):
    driver.add(**STUCK, pids=[holder("mpv")])
    result = powerlog("diagnose", "--duration", 0.1, "--json")
    assert signatures(result) == ["context_boost"]
    assert "CUDA_DISABLE_PERF_BOOST" in result.out


def test_a_desktop_card_named_max_q_is_not_asked_to_suspend(
    driver, holder, powerlog, runtime_status
):
    driver.add(name="NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", pids=[holder()])
    assert powerlog("diagnose", "--duration", 0.1).status == 0


@pytest.mark.parametrize(("others_w", "expected"), [(14, ["fixed_clocks"]), (24, [])])
def test_a_card_is_compared_with_its_equals(driver, proc, powerlog, others_w, expected):
    for watts in (29, others_w, others_w):
        driver.add(**state(watts, 8, 210, 405, 0, 1))
    driver.add(**state(5, 8, 210, 405, 0, 1), name="NVIDIA GeForce GT 1030")
    result = powerlog("diagnose", "--duration", 0.1, "--json")
    assert signatures(result) == expected
    assert not any(gpu["findings"] for gpu in result.json["gpus"][1:])


def test_a_lost_card_is_named_as_lost(driver, proc, powerlog):
    driver.add(error=999), driver.add()
    result = powerlog("diagnose", "--duration", 0.1, "--json")
    assert [gpu["state"] for gpu in result.json["gpus"]] == ["lost", "idle"]
    assert (signatures(result), result.status) == (["gpu_lost"], 1)


def woken(*gaps_s, burst=LOAD):
    """A burst every so many seconds, each of which leaves the card awake for 10 s."""
    return [(5, P8), *(s for gap_s in gaps_s for s in ((1, burst), (10, P2), (gap_s - 11, P8)))]


@pytest.mark.parametrize(
    ("stretches", "step_s", "period_s"),
    [
        (woken(30, 30, 25), 1, 30),
        (woken(30, 30, 25), 0.1, 30),
        (woken(30, 30, 12), 1, 30),
        (woken(*[15] * 5), 1, 15),
        (woken(*[300] * 3), 1, 300),
        (woken(*[60] * 4, burst=P2), 1, 60),
        (woken(60, 60, 23, 37, 60, 60), 1, 60),
        ([(50, LOAD), (200, P8), *woken(*[30] * 6)], 1, 30),
        (woken(30, 47, 19, 95, 33, 61), 1, None),
        (woken(30, 25), 1, None),
        (woken(30, 30, 30, 200), 1, None),
        (woken(90, 17, 44, 30, 30, 25), 1, None),
        ([(25, P8), (30, LOAD)] * 4 + [(20, P8)], 1, None),
    ],
)
def test_a_probe_is_named_at_any_period_and_irregular_requests_are_not(
    powerlog, tmp_path, stretches, step_s, period_s
):
    result = powerlog("diagnose", record(tmp_path / "log", *stretches, step_s=step_s), "--json")
    (gpu,) = result.json["gpus"]
    found = [(finding["signature"], finding["period_s"]) for finding in gpu["findings"]]
    assert found == ([("health_probe", period_s)] if period_s else [])
    assert (gpu["state"], result.status) == (("awake", 1) if period_s else ("idle", 0))


@pytest.mark.parametrize(("probe_s", "watched_s"), [(None, 30), (30, 100), (5, 30)])
def test_a_watch_goes_on_until_dockers_probe_can_show(
    driver, proc, powerlog, monkeypatch, probe_s, watched_s
):
    gpu, clock = driver.add(**SERVER), SimpleNamespace(now_s=0.0)
    clock.monotonic = lambda: clock.now_s

    def ticks(interval_s, length_s):
        for done_s in range(int(length_s)):
            clock.now_s += 1
            gpu.set(**BUSY if probe_s and clock.now_s % probe_s == 3 else IDLE)
            yield done_s

    monkeypatch.setattr(observation, "time", clock)
    monkeypatch.setattr(observation, "ticks", ticks)
    (found,) = powerlog("diagnose", "--json").json["gpus"]
    assert found["watched_s"] == watched_s - 1
    assert [finding["period_s"] for finding in found["findings"]] == [probe_s] * bool(probe_s)


def test_a_spin_needs_no_power_limit_where_no_memory_is_in_use(powerlog, tmp_path):
    spin = level(None, 108, 2900, 14001, 100, memory_used_mib=0) | NO_PROCESS
    path = record(tmp_path / "log", (40, spin), name=None)
    assert signatures(powerlog("diagnose", path, "--json")) == ["stuck_utilization"]
    assert powerlog("verify", path).status == 1
    path = record(tmp_path / "log", (40, spin | {"memory_used_mib": 9000}), name=None)
    assert powerlog("diagnose", path, "--json").json["gpus"][0]["state"] == "busy"


@pytest.mark.parametrize(
    ("name", "first_mib", "expected"),
    [("Tesla P40", 400, "context_boost"), ("Tesla P40", 9000, "held_by_memory")],
)
def test_a_bare_context_is_told_from_a_loaded_model(powerlog, tmp_path, name, first_mib, expected):
    free = level(8, 10, 544, 405, memory_used_mib=0) | NO_PROCESS
    up = level(0, 50, 1303, 3615)
    stretches = (30, up | {"memory_used_mib": first_mib}), (30, up | {"memory_used_mib": 9000})
    result = powerlog(
        "diagnose", record(tmp_path / "a", (9, free), *stretches, name=name), "--json"
    )
    assert (signatures(result), result.json["gpus"][0]["context_cost_w"]) == ([expected], 40)


@pytest.mark.parametrize(("memory_pct", "expected"), [(0, ["spinning_kernel"]), (60, [])])
def test_a_spin_needs_no_power_limit_where_no_memory_moves(
    powerlog, tmp_path, memory_pct, expected
):
    header = "power.draw,utilization.gpu,utilization.memory,memory.used\n"
    (tmp_path / "log").write_text(header + f"130,100,{memory_pct},70000\n" * 40)
    assert signatures(powerlog("diagnose", tmp_path / "log", "--interval", 1, "--json")) == expected


def test_a_geforce_in_p0_with_no_sign_of_an_engine_may_be_a_desktop(powerlog, tmp_path):
    desktop = level(0, 48, 2500, 10501, memory_used_mib=1900) | {"compute_processes": None}
    path = record(tmp_path / "log", (60, desktop))
    assert signatures(powerlog("diagnose", path, "--json"))[0] == "display"


def test_a_card_that_a_load_left_up_is_not_blamed_on_a_display(powerlog, tmp_path):
    only = ("power_w", "utilization_pct")
    path = record(tmp_path / "log", (9, P8), (9, LOAD), (60, P2), only=only)
    assert signatures(powerlog("diagnose", path, "--json")) == ["periodic_device_work"]


def test_a_card_that_rests_in_p5_with_a_model_is_idle(powerlog, tmp_path):
    assert powerlog("diagnose", record(tmp_path / "log", (60, P5))).status == 0


def test_one_polled_card_among_idle_ones_does_not_have_locked_clocks(driver, proc, powerlog):
    driver.add(**STUCK | SERVER), driver.add(**SERVER), driver.add(**SERVER)
    assert signatures(powerlog("diagnose", "--duration", 0.1, "--json")) == ["periodic_device_work"]


def test_a_slow_log_that_ends_on_a_probe_is_not_under_load(powerlog, tmp_path):
    path = record(tmp_path / "log", *[(285, P8), (15, LOAD)] * 5, step_s=15)
    assert signatures(powerlog("diagnose", path, "--json")) == ["health_probe"]


@pytest.mark.parametrize("gaps_s", [[9] * 8, [9, 3, 17, 6, 25, 4]])
def test_a_desktops_blips_are_no_probe_and_do_not_hide_its_display(powerlog, tmp_path, gaps_s):
    desktop = level(0, 60, 2500, 10501, 2, memory_used_mib=1400) | {"compute_processes": None}
    blip = (1, desktop | {"utilization_pct": 9})
    path = record(tmp_path / "log", *(s for gap_s in gaps_s for s in (blip, (gap_s, desktop))))
    assert signatures(powerlog("diagnose", path, "--json"))[0] == "display"


@pytest.mark.parametrize(
    ("name", "stretches", "expected"),
    [
        (H100, [(0, 125, 1980, 100, 70_000)], "spinning_kernel"),
        (H100, [(0, 140, 1980, 0, 4)], "fixed_clocks"),
        ("NVIDIA GeForce RTX 4080", [(2, 50, 2505, 2, 600)], "context_boost"),
        ("NVIDIA L4", [(8, 12, 210, 0, 1), (0, 28, 2040, 0, 190)], "context_boost"),
    ],
)
def test_a_log_with_no_processes_and_no_limit(tmp_path, powerlog, name, stretches, expected):
    rows = [row for row in stretches for _ in range(60)]
    (path := tmp_path / "log.csv").write_text(
        "t,name,pstate,power.draw,clocks.sm,utilization.gpu,memory.used\n"
        + "".join(f"{s},{name},P{','.join(map(str, row))}\n" for s, row in enumerate(rows))
    )
    result = powerlog("diagnose", path, "--json")
    assert (signatures(result), result.json["gpus"][0]["notes"]) == ([expected], [])
