"""What VLLM_E2_GUARD_SAVE=on saves and costs on real SGLang on a CPU, beside two stock servers.

    python benchmarks/savings.py [--rounds N]

In each round every server idles, answers one request, and then a batch. The control shows how far
two equal servers differ. An idle stock server spins a core, so all but the one that is being
measured are stopped. Exits with 1 on a missed target.
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
from support.engines import ENGINES, generate, launcher
from support.targets import Figure, show

from guard_telemetry.inputs.client import Client

ENGINE = replace(ENGINES["sglang"], sleep_on_idle=False)
SERVERS = {"on": {"VLLM_E2_GUARD_SAVE": "on"}, "off": {}, "control": {}}
PROMPTS = ["The capital of France is", "Once upon a time", "def main():", "One, two, three,"]
TOKENS = 12
SETTLE_S = IDLE_S = 1.0


class Round(NamedTuple):
    idle_cores: float
    gloo_cores: float
    first_token_s: float
    tokens_per_s: float
    text: str


@contextlib.contextmanager
def running(server):
    os.killpg(server.process.pid, signal.SIGCONT)
    try:
        yield
    finally:
        os.killpg(server.process.pid, signal.SIGSTOP)


def cpu_s(server):
    """Of all its threads, and of gloo's among them, which tick 100 times a second in any SGLang."""
    first = psutil.Process(server.process.pid)
    total_s = gloo_s = 0.0
    for process in (first, *first.children(recursive=True)):
        total_s += sum(process.cpu_times()[:2])
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with contextlib.suppress(OSError):  # it has just ended
                if (thread / "comm").read_text().startswith("gloo"):
                    gloo_s += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return total_s, gloo_s


def idle_cores(server):
    time.sleep(SETTLE_S)
    began_s, before_s = time.perf_counter(), cpu_s(server)
    time.sleep(IDLE_S)
    idle_s, after_s = time.perf_counter() - began_s, cpu_s(server)
    return [(after - before) / idle_s for before, after in zip(before_s, after_s, strict=True)]


def measure_round(server):
    client, model = Client(server.url), server.model
    cores = idle_cores(server)
    answer = client.complete(model, PROMPTS[0], 2, fields={"temperature": 0})
    began_s = time.perf_counter()
    generate(server, PROMPTS, TOKENS)
    rate = len(PROMPTS) * TOKENS / (time.perf_counter() - began_s)
    return Round(*cores, answer.first_token_s, rate, answer.text)


def measure(rounds):
    with launcher() as launch, contextlib.ExitStack() as stack:
        servers = {}
        for name, env in SERVERS.items():
            servers[name] = stack.enter_context(launch(ENGINE, env))
            with running(servers[name]):
                generate(servers[name], PROMPTS, TOKENS)
        results = {name: [] for name in servers}
        for order in itertools.islice(itertools.cycle(itertools.permutations(servers)), rounds):
            for name in order:
                with running(servers[name]):
                    results[name].append(measure_round(servers[name]))
    return results


def against_control(results, field, unit):
    """The median of on / off, the quartiles of control / off, and each server's median as text."""
    values = {name: [getattr(each, field) for each in rounds] for name, rounds in results.items()}
    on, control = (
        [value / off for value, off in zip(values[name], values["off"], strict=True)]
        for name in ("on", "control")
    )
    # Either of the two equal servers could have been the baseline.
    low, _, high = statistics.quantiles(control + [1 / ratio for ratio in control], n=4)
    medians = ", ".join(f"{name} {statistics.median(each):.3g}" for name, each in values.items())
    return statistics.median(on), low, high, f"{medians} {unit}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=12, help="2 or more (default: 12)")
    if (rounds := parser.parse_args().rounds) < 2:
        parser.error("a spread needs 2 or more rounds")

    results = measure(rounds)
    idle_pct = {n: 100 * statistics.mean(r.idle_cores for r in each) for n, each in results.items()}
    gloo_pct = 100 * statistics.mean(each.gloo_cores for each in results["on"])
    first_token, _, slowest, seconds = against_control(results, "first_token_s", "s")
    throughput, least, _, rates = against_control(results, "tokens_per_s", "tokens/s")
    answers = {each.text for each in itertools.chain(*results.values())}
    return show(
        f"{ENGINE} on a CPU, {rounds} rounds. A ratio's target is the control's quartile.",
        [
            Figure("idle, % of a core: off", idle_pct["off"]),
            Figure("idle, % of a core: on", idle_pct["on"], at_most=5),
            Figure("  of that, gloo's timer threads", gloo_pct),
            Figure("first token after idle: on / off", first_token, None, slowest, seconds),
            Figure("throughput: on / off", throughput, least, None, rates),
            Figure("different answers", len(answers), at_most=1),
        ],
    )


if __name__ == "__main__":
    sys.exit(main())
