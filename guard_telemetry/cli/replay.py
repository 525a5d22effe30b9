"""Model what the idle tail saves on your traffic. Needs no GPU, and every watt is modelled.

TRACE is CSV or JSON lines with arrival times (your own, or Mooncake's, Bailian's, Azure's or
Vidur's), the log of Ollama, SGLang or nginx, - for standard input, or a synthetic pattern:
steady, bursty or office-hours.

examples:
  guard-telemetry replay office-hours --gpus 4 --price 0.30 --plot saving.png
  guard-telemetry replay requests.csv --duration 24h --engines 2 --profile my-card.json
  guard-telemetry replay bursty --engines 3 --live
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from time import monotonic

from guard_telemetry.cli import replay_options
from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.cli.display import console, number, printable, table
from guard_telemetry.errors import InputError
from guard_telemetry.replay.energy import compare_policies
from guard_telemetry.replay.fleet import Fleet, spread
from guard_telemetry.replay.patterns import PATTERNS, synthesize
from guard_telemetry.replay.plot import check_plot_path, plot
from guard_telemetry.replay.report import Report, build_report
from guard_telemetry.replay.service import serve
from guard_telemetry.replay.trace import MAX_SPAN_S, Trace
from guard_telemetry.replay.traces.reader import read_trace

add_arguments = replay_options.add_arguments


def run(args: argparse.Namespace) -> int:
    fleet, site = replay_options.fleet(args), replay_options.site(args)
    if args.plot:
        check_plot_path(args.plot)
    trace, period_s = _load(args)
    fleet = replace(fleet, config=replace(fleet.config, hash_tokens=trace.hash_tokens))
    if args.live:
        _play(trace, fleet, period_s, args)
    service = serve(trace.requests, fleet, _progress("scheduling"))
    window_s = max(period_s, service.end_s, site.interval_s)
    outcomes = compare_policies(service, window_s, site, _progress("comparing tails"))
    report = build_report(service, fleet, site, window_s, outcomes, trace.notes)
    if args.json:
        print_json(report | {"columns": trace.columns and trace.columns.document()})
    else:
        if trace.columns:
            console().print(printable(trace.columns.sentence()) + "\n")
        _show(report)
    if args.plot:
        plot(report, outcomes, printable(os.path.basename(args.trace)), args.plot)
    return Exit.FINDING if service.rejected else Exit.OK


def _load(args: argparse.Namespace) -> tuple[Trace, float]:
    """The trace at its new rate, and the least time that it stands for."""
    options = replay_options.read_options(args)
    if args.trace in PATTERNS and not os.path.isfile(args.trace):
        period_s = args.duration or PATTERNS[args.trace].duration_s
        return synthesize(args.trace, period_s, args.rate_scale, options, args.seed), period_s
    if args.trace != "-" and not os.path.exists(args.trace):
        raise InputError(f"cannot find {args.trace}: give a file, or one of {', '.join(PATTERNS)}")
    trace = read_trace(args.trace, options)
    span_s = trace.requests[-1].arrival_s
    if args.duration and args.duration < span_s:
        raise InputError(f"the trace spans {span_s:g} s: raise --duration to that, or leave it out")
    period_s = (args.duration or span_s) / args.rate_scale
    if period_s > MAX_SPAN_S:
        raise InputError("at that rate the trace is over 400 days long: raise --rate-scale")
    if args.rate_scale != 1:
        scaled = [r._replace(arrival_s=r.arrival_s / args.rate_scale) for r in trace.requests]
        trace = replace(trace, requests=scaled)
    return trace, period_s


def _play(trace: Trace, fleet: Fleet, period_s: float, args: argparse.Namespace) -> None:
    from guard_telemetry.log import make_visible
    from guard_telemetry.replay.live import play
    from guard_telemetry.state.settings import uri_to_read

    make_visible()
    shares, _ = spread(trace.requests, fleet)
    print(
        f"Playing {len(trace.requests):,} requests in real time. Watch them with "
        "guard-telemetry state --watch, on the same store; Ctrl-C stops.",
        file=sys.stderr,
    )
    play(shares, uri_to_read(args.uri), args.name, period_s)


def _progress(task: str) -> Callable[[float], None]:
    """Says nothing of a short task. A terminal gets one line, and a log a line now and then."""
    is_terminal = sys.stderr.isatty()
    due_s = monotonic() + 2

    def show(share: float) -> None:
        nonlocal due_s
        if (now_s := monotonic()) >= due_s:
            due_s = now_s + (0.2 if is_terminal else 5)
            # The line is erased from its start by whatever is printed next.
            end = "\x1b[K\r" if is_terminal else "\n"
            print(f"{task}: {math.floor(share * 100)}%", end=end, file=sys.stderr, flush=True)

    return show


def _show(report: Report) -> None:
    out, card, window_s = console(), report["profile"], report["window_s"]
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    facts = {
        "Requests": "{completed:,} of {requests:,} completed in {duration_s:,.1f} s, "
        "{retractions:,} retractions".format_map(report),
        "Tokens": "{input_tokens:,} in ({cache_hit_frac:.1%} cache hits), "
        "{output_tokens:,} out".format_map(report),
        "Throughput": f"{number(report['requests_per_s'], ',.3g')} requests/s, "
        f"{number(report['output_tokens_per_s'], ',.1f')} output tokens/s",
        "First token": _latencies(report["ttft_s"]),
        "Inter-token": _latencies(report["inter_token_s"]),
        "Busy": f"{report['busy_s']:,.1f} s of {window_s:,.1f} s "
        f"({report['busy_s'] / window_s:.1%}) for each engine, "
        f"longest gap {report['longest_gap_s']:,.1f} s",
    }
    for name, fact in facts.items():
        out.print(f"{name:<13}{fact}")
    out.print(
        f"\nModelled, not measured: {report['gpus']} x {printable(card['name'])} at "
        f"{report['price_per_kwh']:g} per kWh",
        style="bold",
    )
    headers = ["policy", "copies", "idle state", "mean W", "kWh", "kWh/year", "cost/year", "saved"]
    rows = table(headers, [_row(policy, window_s) for policy in report["policies"]])
    for column in rows.columns[1:]:
        column.justify = "right"
    out.print(rows)
    out.print(f"\n{report['conclusion']}", style="bold")
    out.print("A stock engine has no reader, and is the row 'guard off'.\n")
    for note in report["notes"]:
        out.print(note)
    out.print(
        f"Each card draws {card['load']['power_w']:g} W under load, {card['awake']['power_w']:g} W "
        f"awake and {card['idle']['power_w']:g} W idle, and steps down after "
        f"{card['step_down_s']:g} s: {printable(card['source'])}."
    )
    out.print(f"The model assumes that {'; '.join(report['assumptions'])}.")


def _latencies(figures: dict[str, float | None]) -> str:
    return ", ".join(
        f"{name} {number(value and value * 1000, ',.1f', ' ms')}" for name, value in figures.items()
    )


def _row(policy: Report, window_s: float) -> list[str]:
    return [
        policy["policy"],
        f"{policy['copies']:,}",
        f"{policy['idle_state_s'] / window_s:.1%}",
        f"{policy['modelled_mean_power_w']:,.1f}",
        f"{policy['modelled_energy_j'] / 3.6e6:,.3f}",
        f"{policy['modelled_kwh_per_year']:,.0f}",
        f"{policy['modelled_cost_per_year']:,.0f}",
        f"{policy['saved_frac']:.1%}",
    ]
