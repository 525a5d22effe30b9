"""`powerlog record` against a bare pynvml loop that makes the same queries: 8 GPUs at 10 Hz.

The GPUs are the tests' scripted ones, whose queries cost next to nothing. A real driver adds the
same time to both sides, so the ratio here is the worst case. Both run at once, for 30 s.
"""

import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

from tests.power.scripted_nvml import BUSY, ScriptedDriver  # noqa: E402

WARM_UP_S, MEASURED_S = 4, 30
BARE_LOOP = """
import time
from pynvml import *
nvmlInit()
gpus = [nvmlDeviceGetHandleByIndex(i) for i in range(nvmlDeviceGetCount())]
events = nvmlEventSetCreate()
while True:
    try:
        nvmlEventSetWait(events, 0)
    except NVMLError:
        pass
    for gpu in gpus:
        nvmlDeviceGetPowerUsage(gpu)
        [field.value.uiVal for field in nvmlDeviceGetFieldValues(gpu, (186, 185))]
        nvmlDeviceGetPerformanceState(gpu)
        nvmlDeviceGetTotalEnergyConsumption(gpu)
        nvmlDeviceGetUtilizationRates(gpu).gpu
        nvmlDeviceGetMemoryInfo(gpu, nvmlMemory_v2).used
        nvmlDeviceGetComputeRunningProcesses(gpu)
        nvmlDeviceGetClockInfo(gpu, NVML_CLOCK_SM)
        nvmlDeviceGetClockInfo(gpu, NVML_CLOCK_MEM)
        nvmlDeviceGetTemperature(gpu, NVML_TEMPERATURE_GPU)
        nvmlDeviceGetCurrPcieLinkGeneration(gpu)
        nvmlDeviceGetCurrentClocksEventReasons(gpu)
    time.sleep(0.1 - time.monotonic() % 0.1)
"""


def cpu_s(process):
    return time.clock_gettime((~process.pid << 3) | 2)  # Linux's CPU clock of another process


def peak_mib(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def main():
    with tempfile.TemporaryDirectory() as folder:
        driver, path = ScriptedDriver.create(folder), Path(folder) / "run.csv"
        for _ in range(8):
            driver.add(**BUSY, pids=[4242])
        commands = ([CHECKOUT / "tools" / "powerlog.py", "record", "-o", path], ["-c", BARE_LOOP])
        processes = [subprocess.Popen([sys.executable, *c], env=driver.env) for c in commands]
        try:
            time.sleep(WARM_UP_S)
            started_s = [cpu_s(process) for process in processes]
            time.sleep(MEASURED_S)
            totals_s = [cpu_s(process) for process in processes]
            peaks_mib = [peak_mib(process) for process in processes]
        finally:
            for process in processes:
                process.terminate()
                process.wait()
        with path.open() as file:
            times_s = [float(row["elapsed_s"]) for row in csv.DictReader(file) if row["gpu"] == "0"]
    steady_s = [total - start for total, start in zip(totals_s, started_s, strict=True)]
    for name, used_s, mib in zip(("record", "bare loop"), steady_s, peaks_mib, strict=True):
        print(f"{name}: {100 * used_s / MEASURED_S:.2f}% of a core, {mib:.0f} MiB")
    print(
        f"ratio {steady_s[0] / steady_s[1]:.2f}, or {totals_s[0] / totals_s[1]:.2f} with start-up "
        "(at most 2)"
    )
    drift_ms = 1000 * (times_s[-1] - 0.1 * (len(times_s) - 1))
    print(f"sample {len(times_s)} was {drift_ms:.0f} ms off its time")


if __name__ == "__main__":
    main()
