"""Where the demo's watts come from: a real card through NVML, or else a model of one."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Protocol

import torch

from guard_telemetry.errors import InputError
from guard_telemetry.power.model import RTX_3090, ModelledGpu
from guard_telemetry.power.record.nvml import Nvml
from guard_telemetry.power.sample import Gpu, Sample

SIMULATED_SPEED = 5.0
_INSTANT_S = 1e-6


class Card(Protocol):
    name: str
    device: torch.device  # where the model runs
    why_simulated: str | None
    speed: float  # of its clock against the real one
    settle_s: float  # how long it may take to rest after a warm-up or an earlier run

    def sample(self, now_s: float, steps: int, copies: int) -> list[Sample]:
        """`steps` and `copies` are running totals. A real card knows without being told."""


class MeasuredCard:
    why_simulated: str | None = None
    speed, settle_s = 1.0, 20.0

    def __init__(self, device: torch.device, nvml: Nvml) -> None:
        self.device, self._nvml = device, nvml
        self.name = nvml.gpus[0].name or f"GPU {nvml.gpus[0].number}"

    def sample(self, now_s: float, steps: int, copies: int) -> list[Sample]:
        return self._nvml.sample()


class SimulatedCard:
    """Is under load while the engine steps, and kept awake by each copy that the reader makes."""

    def __init__(self, why_simulated: str) -> None:
        self.why_simulated: str | None = why_simulated
        self.name, self.device = f"modelled {RTX_3090.name}", torch.device("cpu")
        self.speed, self.settle_s = SIMULATED_SPEED, 0.0
        self._model = ModelledGpu(RTX_3090)
        self._steps = self._copies = 0

    def sample(self, now_s: float, steps: int, copies: int) -> list[Sample]:
        if not steps:  # each run has a fresh card
            self._model = ModelledGpu(RTX_3090)
        elif steps != self._steps:
            self._model.load(now_s, now_s + _INSTANT_S)
        elif copies != self._copies:
            self._model.touch(now_s)
        self._steps, self._copies = steps, copies
        level = self._model.level_at(now_s)
        sample = Sample(
            Gpu(0, name=self.name),
            pstate=level.pstate,
            power_w=level.power_w,
            sm_clock_mhz=_whole(level.sm_clock_mhz),
            mem_clock_mhz=_whole(level.mem_clock_mhz),
            utilization_pct=_whole(level.utilization_pct),
            compute_processes=1,
        )
        return [sample]


class Clock:
    """Seconds since it was made, at a card's speed."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self.began_unix_s, self._began_s = time.time(), time.monotonic()

    def now_s(self) -> float:
        return (time.monotonic() - self._began_s) * self._speed

    def sleep(self, duration_s: float) -> None:
        time.sleep(duration_s / self._speed)


@contextlib.contextmanager
def open_card(gpu: int | None = None, simulate: bool = False) -> Iterator[Card]:
    """CUDA's device number `gpu`. With none given: the first, or else the model."""
    if simulate:
        yield SimulatedCard("--simulate was given")
        return
    try:
        nvml = _open_nvml(gpu or 0)
    except InputError as error:
        if gpu is not None:
            raise InputError(f"cannot measure GPU {gpu}: {error}; or pass --simulate") from error
        yield SimulatedCard(str(error))
        return
    with nvml, torch.cuda.device(gpu or 0):
        yield MeasuredCard(torch.device("cuda", gpu or 0), nvml)


def _open_nvml(index: int) -> Nvml:
    if not torch.cuda.is_available():
        has_cuda = torch.version.cuda is not None
        raise InputError("torch finds no GPU" if has_cuda else "this torch is built without CUDA")
    if index not in range(count := torch.cuda.device_count()):
        raise InputError(f"CUDA's devices are numbered 0 to {count - 1}")
    # NVML numbers the cards differently from CUDA.
    uuid = getattr(torch.cuda.get_device_properties(index), "uuid", None)
    if uuid is None:
        raise InputError("this torch does not give a GPU's UUID, which 2.5 and newer do")
    return Nvml(select=[f"GPU-{uuid}"])


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)
