"""A whole replay: from the name of a trace or a pattern to the report."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from guard_telemetry.errors import InputError
from guard_telemetry.replay.energy import Outcome, Site, compare_policies
from guard_telemetry.replay.fleet import Fleet
from guard_telemetry.replay.patterns import PATTERNS, synthesize
from guard_telemetry.replay.report import Report, build_report
from guard_telemetry.replay.service import serve
from guard_telemetry.replay.trace import MAX_SPAN_S, ReadOptions, Trace
from guard_telemetry.replay.traces.reader import read_trace


def load_traffic(
    source: str, options: ReadOptions, duration_s: float | None, rate_scale: float, seed: int
) -> tuple[Trace, float]:
    """The trace at its new rate, and the least time that it stands for."""
    if source in PATTERNS and not os.path.isfile(source):
        period_s = duration_s or PATTERNS[source].duration_s
        return synthesize(source, period_s, rate_scale, options, seed), period_s
    if source != "-" and not os.path.exists(source):
        raise InputError(f"cannot find {source}: give a file, or one of {', '.join(PATTERNS)}")
    trace = read_trace(source, options)
    span_s = trace.requests[-1].arrival_s
    if duration_s and duration_s < span_s:
        raise InputError(f"the trace spans {span_s:g} s: raise --duration to that, or leave it out")
    period_s = (duration_s or span_s) / rate_scale
    if period_s > MAX_SPAN_S:
        raise InputError("at that rate the trace is over 400 days long: raise --rate-scale")
    if rate_scale != 1:
        scaled = [r._replace(arrival_s=r.arrival_s / rate_scale) for r in trace.requests]
        trace = replace(trace, requests=scaled)
    return trace, period_s


def replay(
    trace: Trace,
    period_s: float,
    fleet: Fleet,
    site: Site,
    progress: Callable[[str], Callable[[float], None]],
) -> tuple[Report, list[Outcome]]:
    """`progress` is given the name of each task, and what it gives is told the share done."""
    service = serve(trace.requests, fleet, progress("scheduling"))
    window_s = max(period_s, service.end_s, site.interval_s)
    outcomes = compare_policies(service, window_s, site, progress("comparing tails"))
    return build_report(service, fleet, site, window_s, outcomes, trace.notes), outcomes
