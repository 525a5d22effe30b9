import pytest
import torch

from guard_telemetry.demo.engine import build_decoder
from guard_telemetry.runtime import guard


@pytest.fixture(autouse=True)
def stopped_reader():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    guard.stop_reader()
    torch.set_num_threads(threads)


@pytest.fixture
def decoder():
    return build_decoder(torch.device("cpu"))
