import subprocess
import sys

import pytest

from guard_telemetry.power.diagnose import processes
from tests.power.made_up import H100, LOAD, NO_PROCESS, P2, P8, record
from tests.power.scripted_nvml import BUSY, IDLE, STUCK, state

SERVER = {"pids": [4242]}
BOOSTED = state(122, 0, 1980, 2619, 0, 5) | {"name": H100, "limit_mw": 700_000}


@pytest.fixture
def proc(tmp_path, monkeypatch):
    """A /proc of the host, where pid 4242 holds the first GPU open."""
    for folder in ("self/ns", "4242/fd"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "self/ns/pid").symlink_to("pid:[4026531836]")
    (tmp_path / "4242/fd/9").symlink_to("/dev/nvidia0")
    (tmp_path / "4242/stat").write_text("4242 (VLLM::(Worker)) S" + " 0" * 20)
    monkeypatch.setattr(processes, "PROC", tmp_path)
    return tmp_path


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
        (STUCK | SERVER | {"name": "NVIDIA RTX A6000"}, ["held_by_memory"], 1),
        (STUCK | {"memory_used_mib": 2, "persistence_mode": 0}, ["monitor_wakeups"], 1),
        (STUCK | SERVER | {"clock_reasons": 2}, ["fixed_clocks"], 1),
        (BOOSTED | {"application_clock_mhz": 1980, "default_clock_mhz": 1500}, ["fixed_clocks"], 1),
        (STUCK | {"display_active": 1}, ["display"], 1),
    ],
)
def test_each_signature_is_told_from_the_others(driver, proc, powerlog, card, expected, status):
    driver.add(**card)
    result = powerlog("diagnose", "--duration", 0.1, "--json")
    assert (signatures(result), result.status) == (expected, status)
    assert result.json["notes"] == []


def test_the_cause_the_process_and_the_remedy_are_named(driver, proc, powerlog):
    driver.add(**STUCK | SERVER)
    out = powerlog("diagnose", "--duration", 0.1).out
    for words in ("polling reader", "VLLM::(Worker) (pid 4242)", "VLLM_E2_GUARD_IDLE_TAIL"):
        assert words in out


def test_a_container_says_what_it_cannot_see_and_finds_its_own_process(driver, proc, powerlog):
    (proc / "self/ns/pid").unlink()
    (proc / "self/ns/pid").symlink_to("pid:[4026532999]")
    driver.add(**STUCK, pids=[900_001])
    document = powerlog("diagnose", "--duration", 0.1, "--json").json
    assert "cannot see the host's processes" in document["notes"][0]
    assert [process["pid"] for process in document["gpus"][0]["processes"]] == [4242]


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
    driver, proc, powerlog, runtime_status
):
    driver.add(name="NVIDIA GeForce RTX 4070 Laptop GPU")
    assert "(pid 4242)" in powerlog("diagnose", "--duration", 0.1).out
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
