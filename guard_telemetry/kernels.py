"""For kernel authors: count into the guard's sites from inside your own Triton kernel."""

from __future__ import annotations

import functools

import torch

from guard_telemetry.config import Mode
from guard_telemetry.device.counters import Counters
from guard_telemetry.device.kernel import guarded
from guard_telemetry.errors import GuardError
from guard_telemetry.runtime import guard

__all__ = ["guarded", "site"]


def site(name: str, device: torch.device | str) -> torch.Tensor | None:
    """The argument that `guarded` counts into. Ask for it once before any graph capture.

    In mode `off` it is None, and `guarded` then counts and repairs nothing.
    """
    if guard.settings.mode is Mode.OFF:
        return None
    return _handle(guard.counters_on(torch.device(device)), guard.sites.slot(name))


@functools.cache  # for good: a captured kernel holds the address
def _handle(counters: Counters, slot: int) -> torch.Tensor:
    if counters.is_capturing():
        raise GuardError("a site was first asked for during CUDA graph capture: ask before it")
    words = [counters.buffer.data_ptr(), slot]
    return torch.tensor(words, dtype=torch.int64, device=counters.device)
