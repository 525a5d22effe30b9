"""Long runs, in which nothing may be lost, leak or raise a false alarm.

    python benchmarks/soak.py                            a million steps, then a storm
    python benchmarks/soak.py --engine [--minutes 10]    a real engine serves bursts on a CPU

Exits with 1 on a missed target.
"""

import argparse
import collections
import contextlib
import logging
import random
import re
import statistics
import sys
import time

import torch
from support.engine_soak import soak_engine
from support.engines import ENGINES
from support.targets import Figure, show
from support.usage import usage_of

import guard_telemetry as gt
from guard_telemetry.cli.options import positive_float
from guard_telemetry.config import Settings
from guard_telemetry.demo.engine import DecodeLoop, Decoder, Shape
from guard_telemetry.log import LOGGER_NAME
from guard_telemetry.reports.reporter import LINE_BURST, LINE_PERIOD_S
from guard_telemetry.runtime import guard
from guard_telemetry.sites import ENGINE_SITES

# Far shorter than the defaults, so that the reader parks and wakes a thousand times a minute.
HASTY = Settings(interval_s=0.002, idle_tail_s=0.004)
VIOLATION_ODDS, GAP_ODDS, LONGEST_GAP_S = 1 / 200, 1 / 500, 0.016
PATIENCE_S = 5.0
# Larger than the demo's, so that its step takes milliseconds, as a served model's does.
STORM_SHAPE = Shape(vocabulary=16000, width=384, heads=6, layers=6, requests=8, max_tokens=64)
STORM_S = 20.0


class LineCounter(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines, self.totals = 0, collections.Counter()

    def emit(self, record):
        if line := re.match(r"bounds-guard violation site=(\S+) count=(\d+)", record.getMessage()):
            self.lines += 1
            self.totals[line[1]] += int(line[2])
        elif record.levelno > logging.INFO:
            print(record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def reader_with_log(settings):
    logger = logging.getLogger(LOGGER_NAME)
    logger.addHandler(log := LineCounter())
    guard.start_reader(settings)
    try:
        yield log
    finally:
        gt.stop_reader()
        logger.removeHandler(log)


def difference(injected, totals):
    return sum(abs(injected[site] - totals.get(site, 0)) for site in {*injected, *totals})


def is_reported_unasked(injected):
    """With no later step and no drain."""
    deadline_s = time.monotonic() + PATIENCE_S
    while difference(injected, gt.stats().violations):
        if time.monotonic() > deadline_s:
            return False
        time.sleep(HASTY.interval_s)
    return True


def many_steps(steps, seed):
    rng, ids, injected = random.Random(seed), torch.arange(256), collections.Counter()
    parks, usage, step = 0, [], 0
    with reader_with_log(HASTY) as log:
        for step in range(1, steps + 1):
            site = ENGINE_SITES[step % len(ENGINE_SITES)]
            takes_gap = rng.random() < GAP_ODDS
            # Half of all gaps come right after a hit, which is the hit most easily lost.
            if rng.random() < (0.5 if takes_gap else VIOLATION_ODDS):
                places = rng.sample(range(len(ids)), rng.randint(1, 4))
                ids[places] = rng.choice([-1, len(ids), 2**63 - 1, -(2**63)])
                injected[site] += len(places)
            with gt.step():
                gt.check(site, ids, 0, len(ids))
            if takes_gap:
                time.sleep(rng.uniform(0, LONGEST_GAP_S))
                if gt.stats().state == "parked":
                    parks += 1
                    if not is_reported_unasked(injected):
                        break
            if step % max(1, steps // 20) == 0:
                usage.append(usage_of())
        is_reported_unasked(injected)
        stats = gt.stats()
    # By then the list of recent reports is full.
    memory_mib, threads = zip(*usage[len(usage) // 4 :] or [usage_of()], strict=True)
    of_all = f"of {injected.total()} injected"
    return [
        Figure("steps seen", stats.steps_seen, steps, steps),
        Figure("gaps in which the reader parked", parks, at_least=1),
        Figure("miscounted in the totals", difference(injected, stats.violations), None, 0, of_all),
        Figure("miscounted in the log", difference(injected, log.totals), None, 0, of_all),
        Figure("memory growth, MiB", max(memory_mib) - memory_mib[0], None, 2, "last 3 quarters"),
        Figure("thread growth", max(threads) - threads[0], at_most=0),
    ]


def storm():
    """Clean and corrupt steps in turn give the slowdown. Corrupt steps alone give the log."""
    engine = DecodeLoop(Decoder(STORM_SHAPE), guarded=True)

    def step_s(token_id):
        engine.token_ids[0] = token_id
        began_s = time.perf_counter()
        engine.step()
        return time.perf_counter() - began_s

    with reader_with_log(Settings()) as log:
        hits, until_s = 0, time.monotonic() + STORM_S
        while time.monotonic() < until_s:
            step_s(-1)
            hits += 1
        lines = log.lines
        pairs = [[statistics.mean(map(step_s, [i] * 10)) for i in (1, -1)] for _ in range(30)]
    clean_s, corrupt_s = map(statistics.median, zip(*pairs, strict=True))
    injected = collections.Counter(token_ids=hits + 10 * len(pairs))
    most_lines = LINE_BURST + STORM_S // LINE_PERIOD_S
    times = f"{corrupt_s * 1e3:.2f} ms against {clean_s * 1e3:.2f} ms a step"
    return [
        Figure(f"log lines in {STORM_S:g} s", lines, None, most_lines, f"for {hits} violations"),
        Figure("miscounted in the log", difference(injected, log.totals), at_most=0),
        Figure(
            "step time, corrupt / clean",
            statistics.median(b / a for a, b in pairs),
            None,
            1.1,
            times,
        ),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1_000_000, help="default: a million")
    parser.add_argument("--engine", nargs="?", const="vllm-v1", choices=ENGINES)
    parser.add_argument("--minutes", type=positive_float, help="of an engine's run (default: 10)")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.engine or args.minutes:
        name, minutes = args.engine or "vllm-v1", args.minutes or 10
        figures = soak_engine(name, minutes, args.seed)
        return show(f"{ENGINES[name]} on a CPU, {minutes:g} minutes of bursts", figures)
    torch.set_num_threads(1)
    status = show("Steps with idle gaps, on a CPU", many_steps(args.steps, args.seed))
    return show("A violation on every step, on a CPU", storm()) or status


if __name__ == "__main__":
    sys.exit(main())
