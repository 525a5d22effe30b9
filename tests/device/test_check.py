import functools

import numpy as np
import pytest
import torch

import guard_telemetry as gt
from guard_telemetry.device import kernel, twin
from guard_telemetry.device.counters import Counters
from guard_telemetry.sites import Sites
from guard_telemetry.violations import COUNT, LOCK, NO_STEP
from tests.device.check_oracle import assert_check_matches_oracle


def new_counters():
    return Counters(torch.device("cpu"), Sites())


@pytest.fixture(params=["kernel", "twin", "twin with no shortcut"])
def launcher(request, monkeypatch):
    if request.param == "kernel":
        return lambda counters: functools.partial(kernel.check, counters.buffer)
    if request.param == "twin with no shortcut":  # as on every device but a CPU
        monkeypatch.setattr(twin, "is_surely_clean", lambda *_: False)
    return lambda counters: functools.partial(twin.check, counters)


def test_random_tensors_are_repaired_and_counted_as_the_oracle_says(launcher):
    counts = []
    for seed in range(100):
        print(f"seed {seed}")
        counters = new_counters()
        counts.append(assert_check_matches_oracle(seed, counters, launcher(counters)))
    assert 0 in counts
    assert max(counts) > kernel.BLOCK_ENTRIES


@pytest.mark.parametrize(
    ("dtype", "high"), [(torch.int8, 300), (torch.int16, 50257), (torch.int32, 2**31)]
)
def test_a_bound_past_the_dtype_does_not_wrap(launcher, dtype, high):
    counters, tensor = new_counters(), torch.tensor([torch.iinfo(dtype).max, -1], dtype=dtype)
    launcher(counters)(0, tensor, 0, high - 1, 3, 1)
    assert tensor.tolist() == [torch.iinfo(dtype).max, 3]


@pytest.mark.parametrize("value", [-(2**63), 2**63 - 1, 2**32, -(2**53) - 1])
def test_a_report_gives_any_int64_exactly(launcher, value):
    counters = new_counters()
    launcher(counters)(0, torch.tensor([[1, 2], [value, 3]]).T, 0, 9, 0, 2**40)
    (report,) = counters.read_now()
    assert (report.index, report.value, report.high, report.step) == (1, value, 10, 2**40)


def test_counts_add_up_and_a_later_hit_brings_its_own_witness(launcher):
    counters = new_counters()
    counters.step_word.fill_(8)
    for values in ([-1, -2], [5], [5, 77]):
        launcher(counters)(0, torch.tensor(values), 0, 9, 0, NO_STEP)
    (report,) = counters.read_now()
    assert (report.count, report.index, report.value, report.step) == (3, 1, 77, 8)


def test_a_program_that_loses_the_witness_lock_still_counts_and_repairs():
    counters, tensor = new_counters(), torch.tensor([-1, 4])
    counters.slots[0, LOCK] = 1
    kernel.check(counters.buffer, 0, tensor, 0, 9, 0, 1)
    assert (tensor.tolist(), counters.slots[0, COUNT]) == ([0, 4], 1)
    assert counters.slots[0, LOCK:].tolist() == [1] + [0] * 8


IDS = torch.tensor([1, -1, 2, 3])


@pytest.fixture
def reader():
    gt.start_reader()
    yield
    gt.stop_reader()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tensor": [1, 2]}, "not list"),
        ({"tensor": None}, "not NoneType"),
        ({"tensor": np.zeros(2, dtype=np.int64)}, "not ndarray"),
        ({"tensor": IDS.float()}, "torch.float32"),
        ({"tensor": IDS.bool()}, "torch.bool"),
        ({"tensor": IDS.to(torch.uint8)}, "torch.uint8"),
        ({"tensor": IDS.to_sparse()}, "sparse"),
        ({"tensor": IDS.to("meta")}, "meta"),
        ({"tensor": IDS.expand(2, 4)}, "share memory"),
        ({"tensor": IDS.unfold(0, 2, 1)}, "share memory"),
        ({"tensor": IDS.to(torch.int8), "fill": 128}, "fill=128 does not fit"),
        ({"fill": 2**63}, "does not fit"),
        ({"fill": 0.5}, "must be integers"),
        ({"low": None}, "must be integers"),
        ({"high": float("inf")}, "must be integers"),
        ({"site": 3}, "must be a string"),
    ],
)
def test_a_bad_argument_is_a_value_error_and_changes_nothing(reader, change, message):
    with pytest.raises(ValueError, match=message):
        gt.check(**{"site": "ids", "tensor": IDS, "low": 0, "high": 9} | change)
    assert IDS.tolist() == [1, -1, 2, 3]


def test_unusual_but_valid_arguments_are_taken(reader):
    with torch.inference_mode():
        from_an_engine = torch.tensor([-1])
    interleaved = torch.full((9,), -1).as_strided((2, 3), (3, 2))
    for tensor in (from_an_engine, interleaved, torch.tensor(-1), torch.zeros(0, 3).long()):
        gt.check("ids", tensor, np.int64(0), torch.tensor(9), fill=4)
        assert (tensor == 4).all()
    assert gt.drain()
    assert gt.stats().violations == {"ids": 8}
