"""The processes on a GPU: their names, their CPU use, and who holds it open."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

PROC = Path("/proc")  # for what psutil does not give: namespaces, and open devices
_SPINNING_PCT = 85
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel gives the first namespace this number


@dataclass
class Process:
    pid: int
    name: str | None = None  # None where it cannot be seen from here
    cpu_pct: float | None = None
    spins: bool = False

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})" if self.name else f"pid {self.pid}"


class _Look(NamedTuple):
    at_s: float
    name: str
    cpu_s: float


class CpuWatch:
    """Measures each process's CPU use between its first and its latest `look`."""

    def __init__(self) -> None:
        self._first: dict[int, _Look] = {}
        self._last: dict[int, _Look] = {}
        self._slept: set[int] = set()

    def look(self, pids: set[int]) -> None:
        for pid in pids:
            with contextlib.suppress(psutil.Error), (process := psutil.Process(pid)).oneshot():
                cpu = process.cpu_times()
                self._last[pid] = _Look(time.monotonic(), process.name(), cpu.user + cpu.system)
                self._first.setdefault(pid, self._last[pid])
                if process.status() != psutil.STATUS_RUNNING:
                    self._slept.add(pid)

    def process(self, pid: int) -> Process:
        """Only the name is shown: a command line may hold an API key."""
        if pid not in self._first:
            return Process(pid)
        first, last = self._first[pid], self._last[pid]
        if last.at_s - first.at_s < 0.5:
            return Process(pid, last.name)
        cpu_pct = round(100 * (last.cpu_s - first.cpu_s) / (last.at_s - first.at_s), 1)
        # On a crowded machine a spinning loop gets less than a core, but it still never sleeps.
        never_sleeps = cpu_pct > 0 and pid not in self._slept
        return Process(pid, last.name, cpu_pct, cpu_pct >= _SPINNING_PCT or never_sleeps)


def sees_host_processes() -> bool:
    try:
        return os.readlink(PROC / "self" / "ns" / "pid") == _HOST_PID_NAMESPACE
    except OSError:
        return False


def device_holders() -> dict[str, set[int]]:
    """For each /dev/nvidia* file, the other processes that we can see holding it open."""
    holders: dict[str, set[int]] = {}
    for pid in set(psutil.pids()) - {os.getpid()}:
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            for link in (PROC / str(pid) / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if (target := os.readlink(link)).startswith("/dev/nvidia"):
                        holders.setdefault(target, set()).add(pid)
    return holders
