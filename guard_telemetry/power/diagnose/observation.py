"""Watches the GPUs for a while, and gathers what a diagnosis needs to know of each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from guard_telemetry.power.diagnose.processes import (
    CpuWatch,
    Process,
    device_holders,
    sees_host_processes,
)
from guard_telemetry.power.logs.columns import READINGS
from guard_telemetry.power.record.nvml import Nvml, Settings
from guard_telemetry.power.sample import Sample
from guard_telemetry.power.series import Series

_APPLICATION_CLOCKS_REASON = 0x2
_NO_PROCESS_IDS = (0,)  # what a driver gives for a process outside our pid namespace


@dataclass
class Observation:
    series: Series
    settings: Settings = field(default_factory=Settings)
    processes: list[Process] = field(default_factory=list)  # with a CUDA context
    holders: list[Process] = field(default_factory=list)  # with the device file open
    clocks_are_set: bool = False


def observe(nvml: Nvml, moments_s: Iterable[float]) -> tuple[list[Observation], list[str]]:
    """Sample at each of these moments. Also gives notes on what could not be seen."""
    watch, holders = CpuWatch(), device_holders()
    pids: list[set[int]] = [set() for _ in nvml.devices]
    times_s, rounds = [], []
    for moment_s in moments_s:
        times_s.append(moment_s)
        rounds.append(nvml.sample())
        for device, sample, seen in zip(nvml.devices, rounds[-1], pids, strict=True):
            if sample.compute_processes:
                seen.update(device.pids or ())
        watch.look(set().union(*pids, *holders.values()))
    observations = []
    is_host = sees_host_processes()
    for place, device in enumerate(nvml.devices):
        samples = [one_round[place] for one_round in rounds]
        settings = device.settings if samples[-1].status == "ok" else Settings()
        holding = holders.get(f"/dev/nvidia{settings.minor_number}", set())
        users = pids[place].difference(_NO_PROCESS_IDS)
        if pids[place] and holding and not is_host and not users & holding:
            users = holding  # NVML gave the host's pids; these are the same processes' pids here
        reasons = samples[-1].clock_reasons or 0
        observations.append(
            Observation(
                _series(times_s, samples),
                settings,
                [watch.process(pid) for pid in sorted(users)],
                [watch.process(pid) for pid in sorted(holding)],
                bool(reasons & _APPLICATION_CLOCKS_REASON),
            )
        )
    notes = []
    if not is_host:
        notes.append(
            "this is a container that cannot see the host's processes: a process may be missing, "
            "and a pid from NVML may be the host's; run on the host or with --pid=host to be sure"
        )
    return observations, notes


def _series(times_s: list[float], samples: list[Sample]) -> Series:
    readings = {
        name: np.array([getattr(sample, name) for sample in samples], float)
        for name in READINGS.keys() & set(Sample._fields)
    }
    readings["asleep"] = np.array([sample.status == "asleep" for sample in samples], float)
    gpu = samples[0].gpu
    return Series(
        gpu.number,
        np.array(times_s),
        {name: values for name, values in readings.items() if not np.isnan(values).all()},
        uuid=gpu.uuid,
        name=gpu.name,
        power_limit_w=gpu.power_limit_w,
        xids=[xid for sample in samples for xid in sample.xids],
    )
