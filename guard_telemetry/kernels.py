"""For kernel authors: count into the guard's sites from inside your own Triton kernel."""

from __future__ import annotations

import functools

import torch

from guard_telemetry.device.kernel import guarded
from guard_telemetry.runtime import guard

__all__ = ["guarded", "site"]


@functools.cache
def site(name: str, device: torch.device | str) -> torch.Tensor:
    """The argument that `guarded` counts into. Make it once, before any graph capture."""
    counters = guard.counters_on(torch.device(device))
    handle = [counters.buffer.data_ptr(), guard.sites.slot(name)]
    return torch.tensor(handle, dtype=torch.int64, device=counters.device)
