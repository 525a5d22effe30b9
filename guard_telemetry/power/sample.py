"""A GPU, and one reading of it. A value that the card does not give is `None`."""

from __future__ import annotations

from typing import Literal, NamedTuple

IDLE_PSTATE = 8
DESKTOP_MIB = 1000  # more memory in use than this is taken to be a program's


class Gpu(NamedTuple):
    number: int  # NVML's index, as nvidia-smi shows it; CUDA may number the cards differently
    uuid: str | None = None
    name: str | None = None
    power_limit_w: float | None = None


class Sample(NamedTuple):
    gpu: Gpu
    pstate: int | None = None
    power_w: float | None = None  # nvidia-smi's power.draw: a 1 s average on most recent cards
    power_instant_w: float | None = None
    power_average_w: float | None = None
    energy_j: float | None = None  # the card's own counter, which restarts with the driver
    sm_clock_mhz: int | None = None
    mem_clock_mhz: int | None = None
    utilization_pct: int | None = None
    memory_used_mib: int | None = None
    temperature_c: int | None = None
    pcie_gen: int | None = None
    clock_reasons: int | None = None
    compute_processes: int | None = None
    xids: tuple[int, ...] = ()  # since the previous sample
    status: Literal["ok", "asleep", "lost"] = "ok"
