import sys
from types import SimpleNamespace

import pytest
import torch

from guard_telemetry.config import Mode, Settings
from guard_telemetry.device.batch import BatchChecker
from guard_telemetry.engines.hooks import Seam
from guard_telemetry.engines.sglang import model, seams
from guard_telemetry.engines.sglang.scheduler import GuardedScheduler
from tests.engines.sglang.stand_in import CONTEXT, Scheduler


@pytest.fixture
def parallel(monkeypatch):
    sizes = ("tp", "pp", "dp", "attn_tp", "attn_dp", "attn_cp", "attn_dcp")
    settings = SimpleNamespace(
        **{f"{name}_size": 1 for name in sizes},
        **{f"{name}_rank": 0 for name in sizes},
        max_prefill_tokens=CONTEXT,
        page_size=1,
        chunked_prefill_size=None,
        disable_overlap_schedule=False,
        speculative_algorithm=None,
        kernel=SimpleNamespace(enable_nvidia_megakernel=False),
        served_model_name="tiny",
    )
    monkeypatch.setattr(model, "setting_group", lambda _: settings)
    return settings


@pytest.fixture
def guarded(start, parallel, monkeypatch):
    """guarded(scheduler, **settings) starts the guard in it, as its `__init__` would."""
    monkeypatch.setattr(seams, "missing_from_class", lambda seam: [])
    monkeypatch.setitem(sys.modules, "aborts", SimpleNamespace(Abort=lambda *words: words))
    monkeypatch.setattr(seams, "ABORT", Seam("aborts:Abort"))
    monkeypatch.setattr(seams, "FORWARD_BATCH", Seam(f"{Scheduler.__module__}:ForwardBatch"))
    started = []

    def guard(scheduler=None, mode=Mode.ABORT, **settings):
        started.append(scheduler := scheduler or Scheduler())
        with GuardedScheduler(scheduler, Settings(mode=mode, **settings)).starting():
            scheduler.init_model_worker()
            scheduler.init_all_cuda_graphs()
        return scheduler

    yield guard
    for scheduler in started:
        scheduler.release_host_resources()


@pytest.fixture
def late_device(monkeypatch):
    """A device that runs the guard's launches only once the host waits for it."""
    queued, check = [], BatchChecker.check

    def catch_up(*_):
        while queued:
            check(*queued.pop(0))

    monkeypatch.setattr(BatchChecker, "check", lambda *launch: queued.append(launch))
    monkeypatch.setattr(torch.cpu.Event, "synchronize", catch_up)
    return queued
