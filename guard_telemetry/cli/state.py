"""Show the load and guard state of every engine in a store, and why any has just died.

examples:
  guard-telemetry state
  guard-telemetry state --uri redis://state.internal:6379/0 --watch
  guard-telemetry state --json

It exits with 2 if the store cannot be read. With --watch it shows that, and keeps trying.
"""

from __future__ import annotations

import argparse
import contextlib
import logging
import time

from rich.console import Group
from rich.live import Live
from rich.text import Text

from guard_telemetry.cli import display
from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.cli.options import positive_float
from guard_telemetry.config import DEFAULT_URI, URI, uri_to_read
from guard_telemetry.errors import InputError
from guard_telemetry.inputs.text import printable
from guard_telemetry.log import LOGGER_NAME, make_visible
from guard_telemetry.state.death import LIVE_AGE_S, is_dead
from guard_telemetry.state.guard import Guarding
from guard_telemetry.state.overview import SILENT, Overview, Row, View
from guard_telemetry.state.reader import Fleet
from guard_telemetry.state.record import as_number

# header: (field, format)
_NUMBERS = {
    "run": ("num_running", ".0f"),
    "wait": ("num_waiting", ".0f"),
    "KV": ("gpu_kv_used_frac", ".0%"),
    "prefill": ("pending_prefill_tokens", ",.0f"),
    "largest": ("max_prefill_remaining", ",.0f"),
    "tok/s": ("decode_tokens_per_s", ",.0f"),
    "busy": ("busy_frac", ".0%"),
}
_FULL_WIDTH = 130  # a narrower terminal gets no host and no model
_COLOURS = {
    "ready": "green",
    **dict.fromkeys(("dead", "hung", "failing"), "bold red"),
    **dict.fromkeys((SILENT, "off", "partial"), "yellow"),
}
_GUARD_WORDS = {
    Guarding.FAILING: "failing",
    Guarding.TURNED_OFF: "off",
    Guarding.NOT_ACTIVE: "off",
    Guarding.PARTLY: "partial",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--uri", help=f"the store (default: ${URI}, else {DEFAULT_URI})")
    add(
        "--max-age",
        type=positive_float,
        default=LIVE_AGE_S,
        metavar="S",
        help="a record older than this is not live (default: %(default)g)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--watch", action="store_true", help="keep the table live, until Ctrl-C")
    output.add_argument("--json", action="store_true", help="print {engine_id: record} of the live")
    add("--dead", action="store_true", help="with --json, add the engines that have just died")


def run(args: argparse.Namespace) -> int:
    overview = Overview(uri_to_read(args.uri), args.max_age)
    make_visible()
    logging.getLogger(LOGGER_NAME).setLevel(logging.ERROR)  # we show the warnings ourselves
    if args.watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(overview)
        return Exit.OK
    view = overview.read()
    if view.fleet.error:
        raise InputError(_outage(overview, view.fleet))
    if args.json:
        shown = [row for row in view.rows if row.is_live or (args.dead and is_dead(row.record))]
        print_json({row.engine_id: row.record for row in shown})
        for line in _remarks(view):
            display.console(stderr=True).print(line)
    else:
        display.console().print(_page(overview, view))
    return Exit.OK


def _watch(overview: Overview) -> None:
    console = display.console()
    while not console.is_terminal:
        console.print(time.strftime("%H:%M:%S"), _page(overview, overview.read()))
        time.sleep(1)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(_page(overview, overview.read()), refresh=True)
            time.sleep(0.5)


def _page(overview: Overview, view: View) -> Group:
    rows, _, fleet = view
    if fleet.error:
        return Group(Text(printable(_outage(overview, fleet)), "red"))
    if not rows:
        hint = f"no live engine in {overview.store_name}: start one with {URI} set to this store"
        return Group(Text(printable(hint)), *_remarks(view))
    headers = ("engine", "status", *_NUMBERS, "guard", "hits", "host", "model")
    cells = [_cells(row) for row in rows]
    table = display.table(headers, cells)
    if display.console().width < _FULL_WIDTH:
        table = display.table(headers[:-2], [row[:-2] for row in cells])
        table.padding = 0
    return Group(table, *_remarks(view))


def _cells(row: Row) -> list[object]:
    load = row.record if row.is_live else {}
    return [
        row.engine_id,
        _word(row.record.get("status")),
        *(_figure(load.get(field), spec) for field, spec in _NUMBERS.values()),
        _word(_guard(row)),
        Text(str(row.hits), "bold red") if row.hits else row.hits,
        row.record.get("host"),
        row.record.get("model"),
    ]


def _guard(row: Row) -> str | None:
    if row.guarding is Guarding.RANKS_MISSING:
        return f"{row.checking_ranks} of {row.num_ranks} ranks"
    if row.guarding is Guarding.FULLY:
        return "parked" if row.is_parked else "polling"
    return row.guarding and _GUARD_WORDS.get(row.guarding)


def _figure(value: object, spec: str) -> str:
    number = as_number(value)
    return display.number(None if number is None or number < 0 else number, spec)


def _word(value: object) -> Text | None:
    word = printable(str(value))
    return None if value is None else Text(word, _COLOURS.get(word, ""))


def _outage(overview: Overview, fleet: Fleet) -> str:
    cause = (fleet.error or "").rstrip(".")
    return f"cannot read {overview.store_name}: {cause}; check the store and --uri"


def _remarks(view: View) -> list[Text]:
    deaths = [
        (f"{engine_id} died {death.age_s:.0f} s ago: {death.reason}", "red")
        for engine_id, death in sorted(view.deaths.items())
    ]
    losses = {
        (f"{row.engine_id} has lost {protection}: {reason}", "yellow"): None
        for row in view.rows
        if row.is_live
        for rank in row.ranks
        for protection, reason in rank.lost.items()
    }
    left_out = [
        (f"left out a record of {key.engine_id}: {why}", "yellow")
        for key, why in view.fleet.bad_records.items()
    ]
    return [Text(printable(line), colour) for line, colour in (*deaths, *losses, *left_out)]
