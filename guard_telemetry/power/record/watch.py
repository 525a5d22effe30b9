"""Samples the GPUs for as long as one likes, and closes NVML where keeping it open does harm.

An open session keeps a laptop GPU from suspending, and blocks a reset or a reload of the driver.
It covers all cards or none, and Xids are only seen while it is open. So it is held, except:

    a card is lost            open for each sample alone, so that the card can be reset
    no card is in use         the same, if samples are slow and persistence mode is on: with it
                              off, each new session would start the cards up
    a laptop GPU is at rest   closed until something else wakes it, or keeps it awake
    there is no driver        tried again every few seconds
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from guard_telemetry.power.record.nvml import Device, NoGpuError, Nvml
from guard_telemetry.power.sample import DESKTOP_MIB, IDLE_PSTATE, Gpu, Sample

RETRY_S = 5.0
SLOW_INTERVAL_S = 1.0  # opening a session takes too long to do it more often
LAPTOP_REST_S = 4.0  # so that a recording shows lasting idle state before it breaks off
LAPTOP_SUSPEND_S = 30.0  # left alone for this long, a card that can suspend has done so


class GpuWatch(AbstractContextManager["GpuWatch"]):
    """With `needs_driver`, having no GPU at the start raises `NoGpuError`; else see `error`."""

    def __init__(
        self,
        select: Sequence[str] | None = None,
        interval_s: float = SLOW_INTERVAL_S,
        *,
        needs_driver: bool = True,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.gpus: list[Gpu] = []
        self.devices: dict[Gpu, Device] = {}  # as each card was last found
        self.error: NoGpuError | None = None  # why the latest try to open NVML failed
        self.expects_work = False  # while set, NVML is closed only for a lost card
        self.watches_xids = False
        self._select, self._clock = select, clock
        self._is_slow = interval_s >= SLOW_INTERVAL_S
        self._nvml: Nvml | None = None
        self._open_at_s = self._worked_s = -math.inf
        self._open()
        if self.error and needs_driver:
            raise self.error

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._nvml is not None:
            self._nvml.close()
            self._nvml = None

    def sample(self) -> list[Sample]:
        """One reading of each GPU known, or none while a laptop GPU is left alone to suspend."""
        if self._nvml is None:
            if self.gpus and all(map(self._is_suspended, self.gpus)):
                self._open_at_s = -math.inf  # sample again as soon as something wakes it
                return [Sample(gpu, status="asleep") for gpu in self.gpus]
            if self._clock() >= self._open_at_s:
                self._open()
        if self._nvml is None:
            return [Sample(gpu, status="lost") for gpu in self.gpus] if self.error else []
        taken = dict(zip(self.devices, self._nvml.sample(self.devices.values()), strict=True))
        samples = [
            taken.get(gpu, Sample(gpu, status="lost"))._replace(gpu=gpu) for gpu in self.gpus
        ]
        if (pause_s := self._pause_s(samples)) is not None:
            self.close()
            self._open_at_s = self._clock() + pause_s
        return samples

    def _pause_s(self, samples: list[Sample]) -> float | None:
        """For how long to close NVML after these samples, or `None` to keep it open."""
        if any(sample.status == "lost" for sample in samples):
            return 0.0
        if self.expects_work or not all(map(_is_at_rest, samples)):
            self._worked_s = self._clock()
        if self.expects_work or any(sample.compute_processes for sample in samples):
            return None
        devices = self.devices.values()
        if all(device.suspension for device in devices):
            is_asleep = all(sample.status == "asleep" for sample in samples)
            has_rested = self._clock() - self._worked_s >= LAPTOP_REST_S
            return LAPTOP_SUSPEND_S if is_asleep or has_rested else None
        is_free = all(device.pids == [] and device.settings.persistence_mode for device in devices)
        # A container may be shown no process of another's, but sees the memory that it holds.
        is_free &= all((sample.memory_used_mib or 0) <= DESKTOP_MIB for sample in samples)
        return 0.0 if is_free and self._is_slow else None

    def _open(self) -> None:
        try:
            nvml = self._nvml = Nvml(None if self.gpus else self._select)
        except NoGpuError as error:
            self.error, self._open_at_s = error, self._clock() + RETRY_S
            return
        self.error, self.watches_xids, self._worked_s = None, nvml.watches_xids, self._clock()
        is_new = {gpu.uuid for gpu in nvml.gpus} - {None, *(gpu.uuid for gpu in self.gpus)}
        if not self.gpus or (is_new and not self._select):
            self.gpus = nvml.gpus
        # A card keeps its number when one before it drops out of the driver's list.
        self.devices = {
            gpu: device
            for gpu in self.gpus
            for device in nvml.devices
            if (gpu.uuid == device.gpu.uuid if gpu.uuid else gpu.number == device.gpu.number)
        }

    def _is_suspended(self, gpu: Gpu) -> bool:
        device = self.devices.get(gpu)
        return bool(device and device.suspension and device.suspension.is_suspended)


def _is_at_rest(sample: Sample) -> bool:
    is_down = not sample.utilization_pct or (sample.pstate or 0) >= IDLE_PSTATE
    return is_down and not sample.compute_processes
