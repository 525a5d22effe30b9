"""What publishing costs a real vLLM scheduler with 256 running and 1,000 waiting requests."""

import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(CHECKOUT := Path(__file__).resolve().parents[1]))

PERIOD_S = 0.05


def cpu_s(function):
    start_s = time.thread_time()
    function()
    return time.thread_time() - start_s


def measure():
    from guard_telemetry.state import compute_snapshot
    from guard_telemetry.state.snapshot import QueuedTokens, scheduler_fields
    from tests.integration.state_scenarios import add, begin, new_scheduler

    for policy in ("fcfs", "priority"):
        scheduler = new_scheduler(blocks=20_000, seqs=256, budget=65_536, policy=policy)
        for _ in range(1256):
            add(scheduler, 200, max_tokens=1000)
        begin(scheduler)()
        snapshots = {
            "the publisher's snapshot": partial(scheduler_fields, scheduler, QueuedTokens()),
            "compute_snapshot()": partial(compute_snapshot, scheduler, "e"),
        }
        for name, snapshot in snapshots.items():
            costs_s, ratios = [], []
            for _ in range(100):  # inside real steps, so that the caches are no warmer than in use
                start_s = time.thread_time()
                end = begin(scheduler)
                costs_s.append(cpu_s(snapshot))
                end()
                ratios.append(costs_s[-1] / (time.thread_time() - start_s - costs_s[-1]))
            assert (snapshot()["num_running"], snapshot()["num_waiting"]) == (256, 1000)
            cost_s = statistics.median(costs_s)
            print(
                f"  {policy}, {name}: {cost_s * 1e6:.0f} us, {cost_s / PERIOD_S:.2%} of a period, "
                f"{statistics.median(ratios):.0%} of vLLM's own scheduling of one step"
            )


def measure_in_each_engine():
    import sysconfig

    from tests.integration.servers import VLLM_V1, VLLM_V2, engine_env

    # The engine's own packages come first; ours only supply what it lacks.
    code = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); "
    code += "from benchmarks.state_snapshot import measure; measure()"
    for engine in (VLLM_V1, VLLM_V2):
        print(f"vLLM {engine.version}", flush=True)
        env = engine_env(engine, CHECKOUT, {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_PLUGINS": ""})
        subprocess.run([engine.home / "bin" / "python", "-c", code], env=env, check=True)


if __name__ == "__main__":
    measure_in_each_engine()
