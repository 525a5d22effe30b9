"""A real engine serves bursts of requests, with pauses in which its reader parks."""

import contextlib
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.engines import ENGINES, launcher
from support.targets import Figure
from support.usage import usage_of

ENV = {"VLLM_E2_GUARD_MODE": "abort", "VLLM_E2_GUARD_REQUIRE": "1", "VLLM_E2_GUARD_STATS": "1"}
MOST_REQUESTS = 8  # more than the server runs at once, so some wait
LONGEST_PAUSE_S = 6.0
SENTENCE = "The quick brown fox jumps over the lazy dog. "  # shared, for the prefix cache
STATS = re.compile(r"bounds-guard reader: (\d+) polls.*steps seen: (\d+)")
TROUBLE = re.compile(r"bounds-guard (hook|reader cannot|reader died|is NOT|site not active)")


def soak_engine(name, minutes, seed):
    rng, statuses, usage = random.Random(seed), [], []
    with launcher() as launch, launch(ENGINES[name], ENV) as server:
        until_s = time.monotonic() + 60 * minutes
        while time.monotonic() < until_s and server.process.poll() is None:
            statuses += burst(server, rng)
            time.sleep(rng.uniform(0, LONGEST_PAUSE_S))
            usage.append(usage_of_session(server.process.pid))
        time.sleep(LONGEST_PAUSE_S)
        log = server.log

    stats = [(int(polls), int(steps)) for polls, steps in STATS.findall(log)] or [(None, 0)]
    failed = sum(status != 200 for status in statuses)
    (early_mib, early_threads), (late_mib, late_threads) = usage[len(usage) // 4], usage[-1]
    return [
        Figure("steps", stats[-1][1], at_least=1, detail=f"in {len(usage)} bursts"),
        Figure("failed requests", failed, at_most=0, detail=f"of {len(statuses)}"),
        Figure("false alarms", log.count("bounds-guard violation"), at_most=0),
        Figure("lines that say the guard is impaired", len(TROUBLE.findall(log)), at_most=0),
        Figure("seconds with no poll", sum(polls == 0 for polls, _ in stats), at_least=1),
        Figure("polls in the last idle second", stats[-1][0], at_most=0),
        Figure("whole server's memory growth, MiB", late_mib - early_mib, detail="last 3 quarters"),
        Figure("whole server's thread growth", late_threads - early_threads),
    ]


def burst(server, rng):
    requests = [
        {
            "prompt": SENTENCE * rng.randint(0, 16) + str(rng.getrandbits(32)),
            "max_tokens": rng.randint(1, 24),
            "temperature": rng.choice([0, 1]),
        }
        for _ in range(rng.randint(1, MOST_REQUESTS))
    ]
    with ThreadPoolExecutor(MOST_REQUESTS) as pool:
        return [status for status, _ in pool.map(lambda body: server.complete(**body), requests)]


def usage_of_session(leader_pid):
    """The resident MiB and the threads of the server's processes."""
    memory_mib = threads = 0
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # it has ended
            if os.getsid(int(path.name)) == leader_pid:
                process_mib, process_threads = usage_of(path.name)
                memory_mib, threads = memory_mib + process_mib, threads + process_threads
    return memory_mib, threads
