"""Scripted GPUs behind the real NVML binding: `from tests.power.scripted_nvml import driver`.

    gpu = driver.add(power_mw=112_000, pstate=2, pids=[4242])   # an idle RTX 3090, but for these
    gpu.set(utilization_pct=-NOT_SUPPORTED)                     # a negative value is an NVML error
    gpu.set(error=GPU_IS_LOST)                                  # every query fails
    gpu.send_xid(79)

Changes show at once, in the test's own process and in those that it starts.
"""

import atexit
import ctypes
import functools
import mmap
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pynvml
import pytest

NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, UNKNOWN = 3, 4, 9, 15, 999
RESET_REQUIRED = 16
LAPTOP = "NVIDIA GeForce RTX 4070 Laptop GPU"
SLOTS = 16
NUMBERS = (
    *("queries", "error", "handle", "watch_xids", "power_mw", "instant_mw", "average_mw"),
    *("limit_mw", "energy_mj", "pstate", "sm_clock_mhz", "mem_clock_mhz", "max_clock_mhz"),
    *("application_clock_mhz", "default_clock_mhz", "utilization_pct", "memory_used_mib"),
    *("temperature_c", "pcie_gen", "clock_reasons", "persistence_mode", "display_active"),
    *("process_count", "xids_sent", "xids_read"),
)


def state(watts, pstate, sm_clock_mhz, mem_clock_mhz, utilization_pct, pcie_gen):
    return dict.fromkeys(("power_mw", "instant_mw", "average_mw"), int(watts * 1000)) | {
        "pstate": pstate,
        "sm_clock_mhz": sm_clock_mhz,
        "mem_clock_mhz": mem_clock_mhz,
        "utilization_pct": utilization_pct,
        "pcie_gen": pcie_gen,
    }


IDLE = state(21.5, 8, 210, 405, 0, 1)
STUCK = state(112.5, 2, 1695, 9501, 0, 4)
BUSY = state(340, 2, 1905, 9501, 98, 4)
RTX_3090 = IDLE | {
    "name": "NVIDIA GeForce RTX 3090",
    "limit_mw": 350_000,
    "energy_mj": 1_000_000,
    "max_clock_mhz": 2100,
    "application_clock_mhz": -NOT_SUPPORTED,
    "default_clock_mhz": -NOT_SUPPORTED,
    "memory_used_mib": 20_000,
    "temperature_c": 40,
    "clock_reasons": 1,
    "persistence_mode": 1,
}


class ScriptedGpu(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in NUMBERS),
        *((name, ctypes.c_int64 * SLOTS) for name in ("pids", "xids")),
        *((name, ctypes.c_char * 96) for name in ("name", "uuid")),
    )

    def set(self, pids=None, **values):
        if pids is not None:
            self.pids[: len(pids)] = pids
            self.process_count = len(pids)
        for name, value in values.items():
            assert hasattr(type(self), name), f"a scripted GPU has no {name}"
            setattr(self, name, value.encode() if isinstance(value, str) else value)
        return self

    def send_xid(self, xid):
        self.xids[self.xids_sent % SLOTS] = xid
        self.xids_sent += 1


class ScriptedDriver(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("init_error", "sessions", "open_sessions", "count")),
        ("gpus", ScriptedGpu * SLOTS),
    )

    @classmethod
    def create(cls, folder, old=False):
        """A driver with no GPU yet. Its `env` makes a process use it."""
        path = Path(folder) / "scripted-nvml"
        path.write_bytes(bytes(ctypes.sizeof(cls)))
        with open(path, "r+b") as file:
            self = cls.from_buffer(mmap.mmap(file.fileno(), 0))
        self.library = build_library(old)
        search = filter(None, [str(self.library.parent), os.environ.get("LD_LIBRARY_PATH")])
        self.env = {"SCRIPTED_NVML": str(path), "LD_LIBRARY_PATH": ":".join(search)}
        return self

    def add(self, **values):
        uuid = f"GPU-{self.count + 1:08x}-aaaa-bbbb-cccc-dddddddddddd"
        gpu = self.gpus[self.count].set(**RTX_3090 | {"uuid": uuid} | values)
        self.count += 1
        return gpu


@functools.cache
def build_library(old):
    folder = Path(tempfile.mkdtemp(prefix="scripted-nvml-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    library, source = folder / "libnvidia-ml.so.1", Path(__file__).with_suffix(".c")
    flags = ["-DOLD_DRIVER"] if old else []
    subprocess.run(["cc", "-shared", "-fPIC", "-w", *flags, "-o", library, source], check=True)
    return library


@pytest.fixture
def driver(request, tmp_path_factory, monkeypatch):
    """Parametrize it indirectly with "old" for a driver that lacks the newer functions."""
    if shutil.which("cc") is None:
        pytest.skip("the scripted NVML library needs a C compiler")
    old = getattr(request, "param", None) == "old"
    scripted = ScriptedDriver.create(tmp_path_factory.mktemp("nvml"), old)
    for name, value in scripted.env.items():
        monkeypatch.setenv(name, value)
    # This process read LD_LIBRARY_PATH when it started.
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(scripted.library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return scripted
