"""Times several things in turn, so that a noisy machine slows them alike."""

import statistics
import time
import timeit

ROUNDS = 41
BURST_S = 0.004


def seconds_per_call(statements, names, clock=time.thread_time):
    """{label: the median time of its statement}. `names` are the statements' globals."""
    timers = {k: timeit.Timer(v, timer=clock, globals=names) for k, v in statements.items()}
    numbers = {label: _calls_per_burst(timer) for label, timer in timers.items()}
    times = {label: [] for label in timers}
    for _ in range(ROUNDS):
        for label, timer in timers.items():
            times[label].append(timer.timeit(numbers[label]) / numbers[label])
    return {label: statistics.median(seconds) for label, seconds in times.items()}


def _calls_per_burst(timer):
    timer.timeit(3)
    number = 1
    while timer.timeit(number) < BURST_S:
        number *= 2
    return number
