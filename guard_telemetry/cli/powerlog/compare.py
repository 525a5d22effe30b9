"""Put runs side by side, with the idle power that each saves against the first.

examples:
  powerlog compare always-poll.csv idle-aware.csv
  powerlog compare before.csv after.csv --idle-hours 16 --price 0.32
"""

from __future__ import annotations

import argparse
import os
from dataclasses import asdict

from guard_telemetry.cli.arguments import between
from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.cli.display import console, number, table
from guard_telemetry.cli.powerlog import options, output
from guard_telemetry.power.judge.comparison import Run, add_savings, describe
from guard_telemetry.power.logs.reader import read_log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="FILE")
    parser.add_argument("others", nargs="+", metavar="FILE")
    parser.add_argument(
        "--idle-hours",
        type=between(0, 24),
        default=24.0,
        metavar="H",
        help="hours a day with no load, for the yearly figures (default: %(default)g)",
    )
    options.add_price(parser, default=0.15)
    options.add_within(parser)
    options.add_reading(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    runs = [
        describe(read_log(path, args.columns, args.interval), args.within)
        for path in (args.first, *args.others)
    ]
    add_savings(runs, args.idle_hours, args.price)
    simulated = any(run.simulated for run in runs)
    if args.json:
        assumed = {"idle_hours_per_day": args.idle_hours, "price_per_kwh": args.price}
        print_json({"simulated": simulated, **assumed, "runs": [asdict(run) for run in runs]})
        return Exit.OK
    names = [run.label or os.path.basename(run.file) for run in runs]
    if len(set(names)) < len(names):
        names = [run.file for run in runs]
    columns = [_cells(run) for run in runs]
    rows = [(title, *(column[title] for column in columns)) for title in columns[0]]
    console().print(table(("", *names), [row for row in rows if any(row[1:])]))
    output.say()
    output.say(
        f"Savings are against {names[0]}, for {args.idle_hours:g} idle hours a day at "
        f"{args.price:g} per kWh."
    )
    if simulated:
        output.say(output.SIMULATED, "bold yellow")
    for name, run in zip(names, runs, strict=True):
        output.say_notes(run.notes, f"{name}: ")
    return Exit.OK


def _cells(run: Run) -> dict[str, object]:
    return {
        "Watts are": "simulated" if run.simulated else "measured",
        "GPUs": str(run.gpu_count),
        "Verdict": output.coloured(run.verdict),
        "Recovery": number(run.recovery_s, unit=" s"),
        "Duration": number(run.duration_s, unit=" s"),
        "Mean power": number(run.mean_power_w, unit=" W"),
        "Energy": output.energy(run.energy_j),
        "Idle power": number(run.idle_power_w, unit=" W"),
        "Idle power saved": number(run.idle_saved_w, unit=" W"),
        "Saved per year": number(run.saved_kwh_per_year, ".0f", " kWh"),
        "Cost saved per year": number(run.saved_cost_per_year, ".2f"),
        **output.serving_rows(run.serving),
        "Xids": " ".join(map(str, run.xids)) or None,
    }
