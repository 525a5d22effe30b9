"""Model what the guard's idle tail costs on your traffic. Needs no GPU: every watt is modelled.

TRACE is CSV or JSON lines with arrival times (your own, or Mooncake's, Bailian's, Azure's or
Vidur's), the log of vLLM, SGLang, Ollama or nginx, the requests that vllm bench serve or AIPerf
saved, - for standard input, or a synthetic pattern: steady, bursty or office-hours.

examples:
  guard-telemetry replay office-hours --gpus 4 --price 0.30 --plot saving.png
  guard-telemetry replay requests.csv --duration 24h --engines 2 --profile my-card.json
  guard-telemetry replay bursty --engines 3 --live
"""

from __future__ import annotations

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable
from time import monotonic

from guard_telemetry.cli import replay_options
from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.cli.display import console, number, printable, table
from guard_telemetry.power.energy import J_PER_KWH
from guard_telemetry.replay.fleet import Fleet, spread
from guard_telemetry.replay.plot import check_plot_path, plot
from guard_telemetry.replay.report import Report
from guard_telemetry.replay.run import load_traffic, replay
from guard_telemetry.replay.trace import Trace

add_arguments = replay_options.add_arguments


def run(args: argparse.Namespace) -> int:
    fleet, site = replay_options.fleet(args), replay_options.site(args)
    if args.plot:
        check_plot_path(args.plot)
    options = replay_options.read_options(args)
    trace, period_s = load_traffic(args.trace, options, args.duration, args.rate_scale, args.seed)
    fleet = fleet.for_hashes_of(trace.hash_tokens)
    if args.live:
        _play(trace, fleet, period_s, args)
    report, outcomes = replay(trace, period_s, fleet, site, _progress)
    if args.json:
        print_json(report | {"columns": trace.columns and trace.columns.document()})
    else:
        if trace.columns:
            console().print(printable(trace.columns.sentence()) + "\n")
        _show(report)
    if args.plot:
        plot(report, outcomes, printable(os.path.basename(args.trace)), args.plot)
    return Exit.FINDING if report["rejected"] else Exit.OK


def _play(trace: Trace, fleet: Fleet, period_s: float, args: argparse.Namespace) -> None:
    from guard_telemetry.config import uri_to_read
    from guard_telemetry.log import make_visible
    from guard_telemetry.replay.live import play

    make_visible()
    shares, _ = spread(trace.requests, fleet)
    print(
        f"Playing {len(trace.requests):,} requests in real time. Watch them with "
        "guard-telemetry state --watch, on the same store; Ctrl-C stops.",
        file=sys.stderr,
    )
    # Records that were left behind would be taken for engines that died.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        play(shares, uri_to_read(args.uri), args.name, period_s)
    finally:
        signal.signal(signal.SIGTERM, before)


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
    out.print(f"{report['conclusion']}\n", style="bold")
    headers = ["policy", "copies", "idle state", "mean W", "kWh", "kWh/year", "cost/year"]
    headers += ["kWh/year over no guard", "saved"]
    rows = table(headers, [_row(policy, window_s) for policy in report["policies"]])
    for column in rows.columns[1:]:
        column.justify = "right"
    out.print(rows)
    out.print("\nA stock engine is the row 'guard off'. 'saved' is against 'always poll'.\n")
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
        f"{policy['modelled_energy_j'] / J_PER_KWH:,.3f}",
        f"{policy['modelled_kwh_per_year']:,.0f}",
        f"{policy['modelled_cost_per_year']:,.0f}",
        f"{policy['modelled_extra_kwh_per_year']:+,.0f}",
        f"{policy['saved_frac']:.1%}",
    ]
