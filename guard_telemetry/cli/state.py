"""Show the load and guard state of every live engine in a store.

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
from collections import Counter

from rich.console import Group
from rich.live import Live
from rich.text import Text

from guard_telemetry.cli import display
from guard_telemetry.cli.common import Exit, positive_float, print_json
from guard_telemetry.errors import InputError
from guard_telemetry.log import LOGGER_NAME, make_visible
from guard_telemetry.state import Fleet, GuardState, Key, StateReader
from guard_telemetry.state.guard import Guarding, engine_guarding
from guard_telemetry.state.record import Record, as_number
from guard_telemetry.state.settings import DEFAULT_URI, URI, uri_to_read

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
    **dict.fromkeys(("hung", "failing"), "bold red"),
    **dict.fromkeys(("off", "partial"), "yellow"),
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
        default=2.0,
        metavar="S",
        help="leave out records older than this (default: %(default)g)",
    )
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--watch", action="store_true", help="keep the table live, until Ctrl-C")
    output.add_argument("--json", action="store_true", help="print {engine_id: record}")


def run(args: argparse.Namespace) -> int:
    reader = StateReader(uri_to_read(args.uri), args.max_age)
    make_visible()
    logging.getLogger(LOGGER_NAME).setLevel(
        logging.ERROR
    )  # we show the reader's warnings ourselves
    if args.watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(reader)
        return Exit.OK
    fleet = reader.read()
    if fleet.error:
        raise InputError(_outage(reader, fleet))
    if args.json:
        print_json(dict(sorted(fleet.engines.items())))
        for line in _left_out(fleet):
            display.console(stderr=True).print(line)
    else:
        display.console().print(_view(reader, fleet))
    return Exit.OK


def _watch(reader: StateReader) -> None:
    console = display.console()
    while not console.is_terminal:
        console.print(time.strftime("%H:%M:%S"), _view(reader, reader.read()))
        time.sleep(1)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            live.update(_view(reader, reader.read()), refresh=True)
            time.sleep(0.5)


def _view(reader: StateReader, fleet: Fleet) -> Group:
    if fleet.error:
        return Group(Text(display.printable(_outage(reader, fleet)), "red"))
    rows = [_row(engine_id, record) for engine_id, record in sorted(fleet.engines.items())]
    if not rows:
        hint = f"no live engine in {reader.name}: start one with {URI} set to this store"
        return Group(Text(display.printable(hint)), *_left_out(fleet))
    headers = ("engine", "status", *_NUMBERS, "guard", "hits", "host", "model")
    table = display.table(headers, rows)
    if display.console().width < _FULL_WIDTH:
        table = display.table(headers[:-2], [row[:-2] for row in rows])
        table.padding = 0
    return Group(table, *_left_out(fleet))


def _row(engine_id: str, record: Record) -> list[object]:
    ranks = record.get("ranks")
    ranks = [r for r in ranks if isinstance(r, dict)] if isinstance(ranks, list) else []
    states = [GuardState.from_record(Key(engine_id, 0), rank) for rank in ranks]
    hits: Counter[str] = Counter()
    for state in states:
        hits.update(state.violations)
    return [
        engine_id,
        _word(record.get("status")),
        *(_figure(record.get(field), spec) for field, spec in _NUMBERS.values()),
        _word(_guard(states, as_number(record.get("num_ranks")) or 0)),
        Text(str(hits.total()), "bold red" if hits.total() else "") if states else None,
        record.get("host"),
        record.get("model"),
    ]


def _guard(states: list[GuardState], num_ranks: float) -> str | None:
    guarding = engine_guarding(states, num_ranks)
    if guarding is Guarding.RANKS_MISSING:
        return f"{sum(bool(s.active) for s in states)} of {max(num_ranks, len(states)):.0f} ranks"
    if guarding is Guarding.FULLY:
        return "parked" if all(state.parked for state in states) else "polling"
    return _GUARD_WORDS.get(guarding)


def _figure(value: object, spec: str) -> str:
    number = as_number(value)
    return display.number(None if number is None or number < 0 else number, spec)


def _word(value: object) -> Text | None:
    word = display.printable(str(value))
    return None if value is None else Text(word, _COLOURS.get(word, ""))


def _outage(reader: StateReader, fleet: Fleet) -> str:
    return (
        f"cannot read {reader.name}: {(fleet.error or '').rstrip('.')}; check the store and --uri"
    )


def _left_out(fleet: Fleet) -> list[Text]:
    return [
        Text(display.printable(f"left out a record of {key.engine_id}: {why}"), "yellow")
        for key, why in fleet.bad_records.items()
    ]
