"""What /proc tells of the processes on a GPU: their names, their CPU use, and who holds it open."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass
from pathlib import Path

PROC = Path("/proc")
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel gives the first namespace this number


@dataclass
class Process:
    pid: int
    name: str | None = None  # None where it cannot be seen from here
    cpu_pct: float | None = None

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})" if self.name else f"pid {self.pid}"


class CpuWatch:
    """Measures each process's CPU use from when it is first added."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[float, float | None]] = {}

    def add(self, pids: list[int]) -> None:
        for pid in set(pids) - self._first.keys():
            self._first[pid] = time.monotonic(), _stat(pid)[1]

    def process(self, pid: int) -> Process:
        """Only the name is shown: a command line may hold an API key."""
        name, cpu_s = _stat(pid)
        since_s, first_cpu_s = self._first.get(pid, (0.0, None))
        watched_s = time.monotonic() - since_s
        if cpu_s is None or first_cpu_s is None or watched_s < 0.5:
            return Process(pid, name)
        return Process(pid, name, round(100 * (cpu_s - first_cpu_s) / watched_s, 1))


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


def _stat(pid: int) -> tuple[str | None, float | None]:
    """A process's name, and the CPU seconds that it has used."""
    try:
        text = (PROC / str(pid) / "stat").read_text(errors="replace")
    except OSError:
        return None, None
    name, _, rest = text.partition("(")[2].rpartition(")")
    user_ticks, system_ticks = rest.split()[11:13]
    return name, (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")
