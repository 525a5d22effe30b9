import pytest

from guard_telemetry.errors import InputError
from guard_telemetry.power.record import nvml as boundary
from guard_telemetry.power.record.nvml import NoGpuError, Nvml
from guard_telemetry.power.sample import Gpu, Sample
from tests.power.scripted_nvml import GPU_IS_LOST, NOT_SUPPORTED, STUCK


def test_a_sample_holds_every_reading_in_its_unit(driver):
    driver.add(**STUCK | {"instant_mw": 130_250, "average_mw": 111_000}, pids=[7, 8], uuid="GPU-a")
    with Nvml() as nvml:
        assert nvml.driver_version == "580.65.06"
        gpu = Gpu(0, "GPU-a", "NVIDIA GeForce RTX 3090", 350.0)
        assert nvml.sample() == [
            Sample(gpu, 2, 112.5, 130.25, 111.0, 1000.0, 1695, 9501, 0, 20_000, 40, 4, 1, 2)
        ]
        assert nvml.devices[0].compute_pids() == [7, 8]


@pytest.mark.parametrize("error", [3, 4, 6, 9, 12, 13, 15, 16, 18, 999])
def test_a_failed_query_is_unknown_for_as_long_as_it_fails_and_spares_the_others(driver, error):
    gpu = driver.add(utilization_pct=-error, energy_mj=-error, process_count=-error)
    with Nvml() as nvml:
        (sample,) = nvml.sample()
        assert (sample.utilization_pct, sample.energy_j, sample.compute_processes) == (None,) * 3
        assert (sample.power_w, sample.pstate) == (21.5, 8)
        gpu.set(utilization_pct=7)
        assert nvml.sample()[0].utilization_pct == 7


def test_zero_milliwatts_and_pstate_32_are_unknown(driver):
    driver.add(power_mw=0, instant_mw=0, average_mw=-NOT_SUPPORTED, pstate=32)
    with Nvml() as nvml:
        (sample,) = nvml.sample()
    assert sample[1:5] == (None, None, None, None)


def test_a_lost_gpu_reports_its_xid_and_does_not_end_the_others(driver):
    driver.add(handle=-GPU_IS_LOST)
    failing, _ = driver.add(), driver.add()
    with Nvml() as nvml:
        failing.set(error=GPU_IS_LOST).send_xid(79)
        assert [(s.status, s.xids, s.power_w) for s in nvml.sample()] == [
            ("lost", (), None),
            ("lost", (79,), None),
            ("ok", (), 21.5),
        ]
        assert nvml.sample()[1].xids == ()


@pytest.mark.parametrize("driver", ["old"], indirect=True)
def test_an_old_driver_is_asked_by_the_older_names(driver):
    driver.add(pids=[7])
    with Nvml() as nvml:
        (sample,) = nvml.sample()
    assert (sample.clock_reasons, sample.compute_processes, sample.memory_used_mib) == (1, 1, 20000)
    assert (sample.power_w, sample.power_instant_w) == (21.5, None)


def test_a_suspended_laptop_gpu_is_not_queried(driver, tmp_path, monkeypatch):
    gpu = driver.add()
    power = tmp_path / "fffe:00:00.0" / "power"
    power.mkdir(parents=True)
    (power / "control").write_text("auto\n")
    (power / "runtime_status").write_text("suspended\n")
    monkeypatch.setattr(boundary, "PCI_DEVICES", tmp_path)
    with Nvml() as nvml:
        queries = gpu.queries
        assert nvml.sample()[0].status == "asleep"
        assert gpu.queries == queries
        (power / "runtime_status").write_text("active\n")
        assert nvml.sample()[0].power_w == 21.5


def test_gpus_are_chosen_by_index_or_by_the_start_of_a_uuid(driver):
    for _ in range(3):
        driver.add()
    with Nvml(["GPU-00000003", "0"]) as nvml:
        assert [gpu.number for gpu in nvml.gpus] == [0, 2]
    for name in ("3", "GPU-", ""):
        with pytest.raises(InputError, match="does not name one GPU"):
            Nvml([name])


@pytest.mark.parametrize(
    ("error", "words"), [(0, "no usable GPU"), (9, "not loaded"), (18, "reboot"), (999, "999")]
)
def test_a_driver_that_cannot_be_used_is_named_with_a_remedy(driver, error, words):
    driver.init_error = error
    with pytest.raises(NoGpuError, match=words):
        Nvml()
