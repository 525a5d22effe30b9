"""What /proc tells of the processes on a GPU: their names, their CPU use, and who holds it open."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

PROC = Path("/proc")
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


class CpuWatch:
    """Measures each process's CPU use between its first and its latest `look`."""

    def __init__(self) -> None:
        self._looks: dict[int, list[_Stat]] = {}

    def look(self, pids: set[int]) -> None:
        for pid in pids:
            if stat := _stat(pid):
                self._looks.setdefault(pid, []).append(stat)

    def process(self, pid: int) -> Process:
        """Only the name is shown: a command line may hold an API key."""
        if not (looks := self._looks.get(pid)):
            return Process(pid)
        first, last = looks[0], looks[-1]
        if last.at_s - first.at_s < 0.5:
            return Process(pid, last.name)
        cpu_pct = round(100 * (last.cpu_s - first.cpu_s) / (last.at_s - first.at_s), 1)
        # On a crowded machine a spinning loop gets less than a core, but it still never sleeps.
        never_sleeps = cpu_pct > 0 and all(look.is_running for look in looks)
        return Process(pid, last.name, cpu_pct, cpu_pct >= _SPINNING_PCT or never_sleeps)


def sees_host_processes() -> bool:
    try:
        return os.readlink(PROC / "self" / "ns" / "pid") == _HOST_PID_NAMESPACE
    except OSError:
        return False


def device_holders() -> dict[str, set[int]]:
    """For each /dev/nvidia* file, the other processes that we can see holding it open."""
    holders: dict[str, set[int]] = {}
    for folder in PROC.glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            for link in (folder / "fd").iterdir() if int(folder.name) != os.getpid() else ():
                with contextlib.suppress(OSError):
                    if (target := os.readlink(link)).startswith("/dev/nvidia"):
                        holders.setdefault(target, set()).add(int(folder.name))
    return holders


class _Stat(NamedTuple):
    at_s: float
    name: str
    is_running: bool
    cpu_s: float


def _stat(pid: int) -> _Stat | None:
    try:
        text = (PROC / str(pid) / "stat").read_text(errors="replace")
    except OSError:
        return None
    name, _, rest = text.partition("(")[2].rpartition(")")
    state, *counts = rest.split()
    cpu_s = (int(counts[10]) + int(counts[11])) / os.sysconf("SC_CLK_TCK")
    return _Stat(time.monotonic(), name, state == "R", cpu_s)
