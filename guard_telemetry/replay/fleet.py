"""Spreads a trace over engines, and runs each engine in virtual time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from guard_telemetry.replay.engine import Engine, fits
from guard_telemetry.replay.records import EngineConfig, Pass, Request, Role


@dataclass(frozen=True)
class Fleet:
    """With `prefill_engines`, those compute the prompts and hand over to `engines` that decode."""

    config: EngineConfig = field(default_factory=EngineConfig)
    engines: int = 1
    prefill_engines: int = 0

    def for_hashes_of(self, tokens: int) -> Fleet:
        """The same fleet, for a trace in which each hash id stands for this many tokens."""
        return replace(self, config=replace(self.config, hash_tokens=tokens))


@dataclass(frozen=True)
class Share:
    """The requests that one engine gets, in order of arrival."""

    config: EngineConfig
    requests: Sequence[Request]
    hands_over: bool = False


def spread(requests: Sequence[Request], fleet: Fleet) -> tuple[list[Share], list[Request]]:
    """Deal the requests out in turn. Those that can never fit are returned apart."""
    config = replace(fleet.config, role=Role.DECODE) if fleet.prefill_engines else fleet.config
    rejected = [request for request in requests if not fits(request, config)]
    if rejected:
        requests = [request for request in requests if fits(request, config)]
    shares = [
        Share(replace(config, role=Role.PREFILL), requests[n :: fleet.prefill_engines], True)
        for n in range(fleet.prefill_engines)
    ]
    if shares:
        handed_over = (
            request._replace(arrival_s=done.end_s)
            for share in shares
            for done in run(Engine(share.config), share.requests)
            for request in done.finished
        )
        requests = sorted(handed_over, key=lambda request: request.arrival_s)
    shares += [Share(config, requests[n :: fleet.engines]) for n in range(fleet.engines)]
    return shares, rejected


def run(
    engine: Engine, requests: Sequence[Request], longest_jump_s: float = math.inf
) -> Iterator[Pass]:
    """Serve the requests, jumping over idle gaps and over runs of like decode passes."""
    now_s = 0.0
    for request in requests:
        while now_s < request.arrival_s and engine.has_work:
            done = engine.step(now_s, min(request.arrival_s, now_s + longest_jump_s))
            now_s = done.end_s
            yield done
        now_s = max(now_s, request.arrival_s)
        engine.submit(request)
    while engine.has_work:
        done = engine.step(now_s, now_s + longest_jump_s)
        now_s = done.end_s
        yield done
