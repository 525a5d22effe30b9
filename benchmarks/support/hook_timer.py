"""Runs as `sitecustomize` in an engine. With GUARD_BENCH_TIME_HOOKS=1, it times every hook.

Each process keeps hook-time-PID.json in its working folder: its steps, and the CPU time of each
hook without the engine's method that it wraps. The timer's own cost is in those figures.
"""

import collections
import json
import os
import threading
import time

PERIOD_S = 0.5
spent_ns = collections.Counter()
writers = set()


def timed(name, function, sign):
    def call(*args, **kwargs):
        spent_ns[name] -= sign * time.thread_time_ns()
        try:
            return function(*args, **kwargs)
        finally:
            spent_ns[name] += sign * time.thread_time_ns()

    return call


def write_for_ever(path):
    from guard_telemetry.runtime import guard

    while True:  # the figures are whole whenever the engine is idle
        with open(f"{path}.part", "w") as file:
            json.dump({"steps": guard.activity.steps, "spent_ns": dict(spent_ns)}, file)
        os.replace(f"{path}.part", path)
        time.sleep(PERIOD_S)


def install():
    from guard_telemetry.engines.hooks import Hooks

    install_wrapper = Hooks._wrap

    def install_timed(self, target, name, wrap):
        if (pid := os.getpid()) not in writers:
            writers.add(pid)
            path = os.path.abspath(f"hook-time-{pid}.json")
            threading.Thread(target=write_for_ever, args=(path,), daemon=True).start()
        install_wrapper(self, target, name, lambda f: timed(name, wrap(timed(name, f, -1)), 1))

    Hooks._wrap = install_timed


if os.environ.get("GUARD_BENCH_TIME_HOOKS"):
    install()
