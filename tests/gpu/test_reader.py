import collections
import math
import time

import pytest
import torch

import guard_telemetry as gt
from guard_telemetry.config import Settings
from guard_telemetry.runtime import guard
from tests.gpu.support import cuda_activity, keep_busy, wait_until


def is_parked():
    return gt.stats().state == "parked"


def test_copies_keep_their_cadence_while_the_engines_stream_is_busy(device):
    ids = torch.tensor([-1], device=device)
    gt.start_reader()
    with gt.step():
        gt.check("ids", ids, 0, 9)
        later_work = keep_busy(3)
    wait_until(lambda: gt.stats().violations == {"ids": 1} and gt.stats().polls >= 10)
    assert not later_work.query()
    assert guard.counters_on(device)._landing.is_pinned()


@pytest.mark.parametrize("own_stream", [False, True])
def test_work_that_outlasts_the_tail_is_reported_before_the_reader_parks(device, own_stream):
    ids = torch.tensor([1, -1], device=device)
    guard.start_reader(Settings(idle_tail_s=0))
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None), gt.step():
        keep_busy(1)
        gt.check("ids", ids, 0, 9)
    wait_until(is_parked)
    assert [(v.index, v.value) for v in gt.recent_violations()] == [(1, -1)]


def calls_while_idle(device, tail_s):
    """What a trace of one idle second holds, besides the profiler's own calls."""
    ids = torch.tensor([1], device=device)
    guard.start_reader(Settings(idle_tail_s=tail_s))
    with gt.step():
        gt.check("ids", ids, 0, 9)
    wait_until(is_parked if tail_s < math.inf else lambda: gt.stats().polls)
    names = collections.Counter(cuda_activity(lambda: time.sleep(1)))
    gt.stop_reader()
    names -= collections.Counter(cuda_activity(lambda: time.sleep(0.1)))
    return {name: n for name, n in names.items() if name.startswith(("cu", "Mem"))}


def test_a_profiler_sees_a_reader_that_polls_and_no_cuda_call_of_one_that_is_parked(device):
    polling = calls_while_idle(device, math.inf)
    assert sum(count for name, count in polling.items() if "Memcpy" in name) >= 10
    assert calls_while_idle(device, 0.1) == {}


def test_a_second_gpu_is_checked_and_read_from_the_first(device):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    ids = torch.tensor([-1], device=f"cuda:{(device.index + 1) % torch.cuda.device_count()}")
    gt.start_reader()
    gt.check("ids", ids, 0, 9)
    assert gt.drain()
    assert (ids.tolist(), gt.stats().violations) == ([0], {"ids": 1})
    assert torch.cuda.current_device() == device.index


def test_the_doctors_trial_runs_the_kernel_and_the_copy():
    from guard_telemetry.doctor.machine import run_trial

    assert run_trial("cuda")["outcome"] == "kernel"
