"""Synthetic traffic, for those who have no trace. The same seed gives the same requests."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

from guard_telemetry.errors import InputError
from guard_telemetry.replay.records import Request
from guard_telemetry.replay.trace import MAX_REQUESTS, ReadOptions, Trace

_HOUR_S, _DAY_S = 3600, 86400
_LENGTH_SPREAD = 0.5  # of the logarithm


class Pattern(NamedTuple):
    summary: str
    duration_s: float
    rate_per_s: float
    is_open: Callable[[float], bool]


PATTERNS = {
    "steady": Pattern("2 requests a second, for an hour", _HOUR_S, 2.0, lambda _: True),
    "bursty": Pattern(
        "5 requests a second in the first 30 s of every 5 minutes, for an hour",
        _HOUR_S,
        5.0,
        lambda at_s: at_s % 300 < 30,
    ),
    "office-hours": Pattern(
        "a request every 10 s from 9:00 to 17:00 on weekdays, for a week",
        7 * _DAY_S,
        0.1,
        lambda at_s: at_s // _DAY_S % 7 < 5 and 9 <= at_s % _DAY_S / _HOUR_S < 17,
    ),
}


def synthesize(
    name: str, duration_s: float, rate_scale: float, lengths: ReadOptions, seed: int = 0
) -> Trace:
    """Poisson arrivals while the pattern is open, with log-normal lengths of the given means."""
    pattern, rng = PATTERNS[name], random.Random(seed)
    rate_per_s = pattern.rate_per_s * rate_scale
    if rate_per_s * duration_s > MAX_REQUESTS:
        raise InputError(
            f"{name} would draw over {MAX_REQUESTS:,} arrivals: lower --duration or --rate-scale"
        )

    def arrivals() -> Iterator[float]:
        at_s = 0.0
        while (at_s := at_s + rng.expovariate(rate_per_s)) < duration_s:
            yield at_s

    def length(mean: int) -> int:
        factor = math.exp(rng.gauss(-(_LENGTH_SPREAD**2) / 2, _LENGTH_SPREAD))
        return max(1, round(mean * factor))

    requests = [
        Request(n, at_s, length(lengths.input_tokens), length(lengths.output_tokens))
        for n, at_s in enumerate(filter(pattern.is_open, arrivals()))
    ]
    if not requests:
        raise InputError(f"{name} has no request in its first {duration_s:g} s: raise --duration")
    return Trace(requests, [f"The traffic is synthetic ({name}, seed {seed})."])
