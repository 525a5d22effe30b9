"""What VLLM_E2_GUARD_SAVE=on saves and costs on real SGLang on a CPU, beside two stock servers.

    python benchmarks/savings.py [--rounds N]

In each round every server idles, answers one request, and then a batch. The control shows how far
two equal servers differ. An idle stock server spins a core, so all but the one that is being
measured are stopped. Without --rounds, it makes 12 or as many as fit in four minutes.
Exits with 1 on a missed target.
"""

import argparse
import contextlib
import itertools
import math
import os
import signal
import statistics
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
from support.engines import ENGINES, generate, launcher
from support.targets import Figure, show

from guard_telemetry.inputs.client import Client
from guard_telemetry.power.diagnose.engine import EngineWatch

ENGINE = replace(ENGINES["sglang"], sleep_on_idle=False)
SERVERS = {"on": {"VLLM_E2_GUARD_SAVE": "on"}, "off": {}, "control": {}}
PROMPTS = ["The capital of France is", "Once upon a time", "def main():", "One, two, three,"]
TOKENS = 12
SETTLE_S = 1.0
IDLE_S = {"on": 10.0, "off": 2.0}
ROUNDS, FEWEST_ROUNDS, LAST_ROUND_BY_S = 12, 2, 215
OURS, LOOP, GLOO, REST = SHARES = (
    "the guard's threads in the scheduler",
    "SGLang's loop, with the guard's nap and beat",
    "gloo's timer threads",
    "SGLang's other threads and processes",
)


class Round(NamedTuple):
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


def known_threads(server):
    """The share of each thread that the scheduler can tell apart, by its id."""
    rank = EngineWatch(server.url).ranks[0].last
    return {thread.id: OURS for thread in rank.threads if thread.is_ours} | {rank.pid: LOOP}


def cpu_s(server, shares):
    """By share. From schedstat, since the usual counters move in steps of 10 ms."""
    first, spent_s = psutil.Process(server.process.pid), Counter()
    for process in (first, *first.children(recursive=True)):
        for thread in Path(f"/proc/{process.pid}/task").glob("*"):
            with contextlib.suppress(OSError):  # it has just ended
                is_gloo = (thread / "comm").read_text().startswith("gloo")
                share = shares.get(int(thread.name), GLOO if is_gloo else REST)
                spent_s[share] += int((thread / "schedstat").read_text().split()[0]) / 1e9
    return spent_s


def idle_pct(server, duration_s, shares):
    """Each share's percentage of a core."""
    time.sleep(SETTLE_S)
    began_s, before_s = time.perf_counter(), cpu_s(server, shares)
    time.sleep(duration_s)
    idle_s, after_s = time.perf_counter() - began_s, cpu_s(server, shares)
    return {share: 100 * (after_s[share] - before_s[share]) / idle_s for share in SHARES}


def measure_round(server):
    client, model = Client(server.url), server.model
    time.sleep(SETTLE_S)
    answer = client.complete(model, PROMPTS[0], 2, fields={"temperature": 0})
    began_s = time.perf_counter()
    generate(server, PROMPTS, TOKENS)
    rate = len(PROMPTS) * TOKENS / (time.perf_counter() - began_s)
    return Round(answer.first_token_s, rate, answer.text)


def measure(rounds, last_round_by_s):
    """The idle shares, and each server's rounds."""
    with launcher() as launch, contextlib.ExitStack() as stack:
        began_s, servers, idle = time.monotonic(), {}, {}
        for name, env in SERVERS.items():
            servers[name] = stack.enter_context(launch(ENGINE, env))
            with running(servers[name]):
                generate(servers[name], PROMPTS, TOKENS)
                time.sleep(SETTLE_S)  # stopped in its last step, it would look hung
        results = {name: [] for name in servers}
        for name, duration_s in IDLE_S.items():
            with running(servers[name]):
                shares = known_threads(servers[name]) if name == "on" else {}
                idle[name] = idle_pct(servers[name], duration_s, shares)
        orders = itertools.cycle(itertools.permutations(servers))
        for done, order in enumerate(itertools.islice(orders, rounds)):
            if done >= FEWEST_ROUNDS and time.monotonic() - began_s > last_round_by_s:
                break
            for name in order:
                with running(servers[name]):
                    results[name].append(measure_round(servers[name]))
    return idle, results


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
    parser.add_argument("--rounds", type=int, help="this many, however long they take")
    if (rounds := parser.parse_args().rounds) is not None and rounds < FEWEST_ROUNDS:
        parser.error(f"a spread needs {FEWEST_ROUNDS} or more rounds")

    idle, results = measure(rounds or ROUNDS, math.inf if rounds else LAST_ROUND_BY_S)
    rounds = len(results["on"])
    first_token, _, slowest, seconds = against_control(results, "first_token_s", "s")
    throughput, least, _, rates = against_control(results, "tokens_per_s", "tokens/s")
    answers = {each.text for each in itertools.chain(*results.values())}
    return show(
        f"{ENGINE} on a CPU, {rounds} rounds. A ratio's target is the control's quartile.",
        [
            Figure("idle, % of a core: off", sum(idle["off"].values())),
            Figure("idle, % of a core: on", sum(idle["on"].values()), at_most=5),
            *(Figure(f"  {share}", pct) for share, pct in idle["on"].items()),
            Figure("first token after idle: on / off", first_token, None, slowest, seconds),
            Figure("throughput: on / off", throughput, least, None, rates),
            Figure("different answers", len(answers), at_most=1),
        ],
    )


if __name__ == "__main__":
    sys.exit(main())
