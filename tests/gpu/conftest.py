import importlib.util
import os

import pytest
import torch

import guard_telemetry as gt
from guard_telemetry.device.cuda import new_counters
from guard_telemetry.runtime import guard
from guard_telemetry.sites import Sites
from tests.gpu.support import IS_EMULATED


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if not IS_EMULATED and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU, and a build of torch with CUDA")
    assert importlib.util.find_spec("triton"), "install triton"
    assert os.environ.get("TRITON_INTERPRET") != "1", "run tests/gpu alone, with no interpreter"
    for name in [name for name in os.environ if name.startswith("VLLM_E2_GUARD_")]:
        monkeypatch.delenv(name)
    device = torch.device("cuda", torch.cuda.current_device())
    assert guard.counters_on(device).uses_kernel, "the kernel did not build: see the log"
    yield device
    torch.cuda.synchronize()
    gt.drain()  # so that no hit is left for the next test
    gt.stop_reader()


@pytest.fixture
def counters(device):
    """Counters that no reader reads."""
    return new_counters(device, Sites())
