import subprocess
import sys

import pytest
import torch

from guard_telemetry.device.counters import Counters
from guard_telemetry.doctor import machine, trial
from guard_telemetry.errors import GuardError
from tests.power.scripted_nvml import driver  # noqa: F401


def test_it_names_the_driver_the_gpus_and_the_packages(doctor, driver):  # noqa: F811
    driver.add(uuid="GPU-a")
    found = doctor("--no-gpu-trial")
    assert found.json["driver"] and found.json["gpu_trial"] is None
    assert found.json["gpus"] == [{"gpu": 0, "name": "NVIDIA GeForce RTX 3090", "uuid": "GPU-a"}]
    assert found.json["installed"]["torch"].startswith(torch.__version__.partition("+")[0])


def test_no_driver_and_no_engine_are_warnings_with_remedies(doctor, driver):  # noqa: F811
    driver.init_error = 9
    found = doctor()
    assert found.status == 0 and found.json["engines"] == {"vllm": None, "sglang": None}
    assert "driver is not loaded | load it" in found.at("warning")
    assert "neither vLLM nor SGLang" in found.at("warning")


def test_a_gpu_that_torch_cannot_see_is_pointed_out(doctor, driver):  # noqa: F811
    driver.add()
    assert "sees no GPU" in doctor(CUDA_VISIBLE_DEVICES="").at("warning")


def test_a_trial_that_hangs_is_a_problem(doctor, driver, monkeypatch):  # noqa: F811
    driver.add()
    monkeypatch.setattr(machine, "TRIAL_TIMEOUT_S", 0.01)
    assert "trial on the GPU failed: no answer" in doctor().at("problem")


def test_the_trial_passes_only_if_the_bad_index_is_repaired_and_reported(monkeypatch):
    assert trial.trial(torch.device("cpu")) == ("twin", "cpu")
    monkeypatch.setattr(Counters, "check", lambda *_: True)
    with pytest.raises(GuardError, match="wrong repairs"):
        trial.trial(torch.device("cpu"))


def test_the_doctor_itself_imports_no_torch():
    code = "import sys; from guard_telemetry.cli.main import main; main(['doctor'])\n"
    done = subprocess.run(
        [sys.executable, "-c", code + "print('torch' in sys.modules)"], capture_output=True
    )
    assert done.stdout.splitlines()[-1] == b"False"


def test_a_lost_gpu_is_named_as_lost(doctor, driver):  # noqa: F811
    driver.add(handle=-15)
    assert "GPU 0 is lost" in doctor("--no-gpu-trial").at("warning")
