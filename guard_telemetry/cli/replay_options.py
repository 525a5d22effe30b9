"""The options of `guard-telemetry replay`, and the settings that they make."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from typing import Any

from guard_telemetry.cli.arguments import between, whole, word_list
from guard_telemetry.errors import InputError
from guard_telemetry.inputs.names import UNITS_S
from guard_telemetry.power.model import RTX_3090, read_profile
from guard_telemetry.replay.energy import DEFAULT_TAILS_S, Site
from guard_telemetry.replay.fleet import Fleet
from guard_telemetry.replay.records import EngineConfig, Order, Role
from guard_telemetry.replay.timing import Timing
from guard_telemetry.replay.trace import MAX_SPAN_S, MAX_TOKENS, ReadOptions

_MAX_ENGINES = 1024
_ENDLESS = re.compile(r"\+?inf(inity)?", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, kind: Callable[[str], Any], default: float, text: str) -> None:
        metavar = "N" if isinstance(default, int) else "X"
        add(flag, type=kind, default=default, metavar=metavar, help=f"{text} (default {default:g})")

    add = parser.add_argument
    add("trace", metavar="TRACE", help="a file, or steady, bursty or office-hours")
    add("--json", action="store_true", help="print one JSON document")
    add("--plot", metavar="FILE", help="also draw the result, as .png, .svg or .pdf")

    add = parser.add_argument_group("traffic").add_argument
    add(
        "--duration",
        type=_duration,
        metavar="TIME",
        help="the time that the trace stands for, such as 24h; the length of a pattern",
    )
    option("--rate-scale", between(1e-6, 1e6), 1.0, "multiply the arrival rate")
    tokens = whole(0, MAX_TOKENS)
    option("--input-tokens", tokens, ReadOptions.input_tokens, "where the trace has no lengths")
    option("--output-tokens", tokens, ReadOptions.output_tokens, "where the trace has no lengths")
    add(
        "--hash-tokens",
        type=whole(1, 1 << 20),
        metavar="N",
        help=f"tokens for each hash id (default: as prompts show, or {EngineConfig.hash_tokens})",
    )
    option("--seed", int, 0, "of a pattern")
    add("--columns", type=word_list, metavar="LIST", help="the columns in order, _ to ignore one")
    add("--time-unit", choices=UNITS_S, help="of arrival times that are bare numbers")
    add("--decimal", choices=("point", "comma"), help="the file's decimal mark, if it is in doubt")
    add("--date-order", choices=("dmy", "mdy"), help="of the file's dates, if it is in doubt")

    add = parser.add_argument_group("engines").add_argument
    option("--engines", whole(1, _MAX_ENGINES), 1, "engines that take the requests in turn")
    option("--prefill-engines", whole(0, _MAX_ENGINES), 0, "more engines, that only prefill")
    add("--role", choices=[role.value for role in Role], help="run one half of a split fleet")
    add(
        "--schedule",
        choices=[order.value for order in Order],
        default=Order.FIRST_COME.value,
        help="first come first served (the default), or longest prefix match",
    )
    option("--kv-blocks", whole(1, 10**9), EngineConfig.kv_blocks, "blocks of KV cache")
    option("--block-tokens", whole(1, 4096), EngineConfig.block_tokens, "tokens in a block")
    option("--chunk-tokens", whole(1, 10**9), EngineConfig.chunk_tokens, "prefill in one pass")
    option("--max-running", whole(1, 10**6), EngineConfig.max_running, "requests in a batch")
    option("--speedup", between(1e-3, 1e6), Timing.speedup, "divide the time of every pass")

    add = parser.add_argument_group("guard and power").add_argument
    add(
        "--tails",
        type=_tails,
        default=DEFAULT_TAILS_S,
        metavar="LIST",
        help=f"idle tails in seconds (default {','.join(f'{t:g}' for t in DEFAULT_TAILS_S)})",
    )
    option("--interval", between(1e-4, 3600), Site.interval_s, "seconds between counter copies")
    add("--profile", metavar="FILE", help="from guard-telemetry fit (default: an RTX 3090)")
    option("--gpus", whole(1, 10**6), Site.gpus_per_engine, "GPUs in each engine")
    option("--price", between(0, 1e6), Site.price_per_kwh, "of a kWh, in any currency")

    add = parser.add_argument_group("real time").add_argument
    add("--live", action="store_true", help="run in real time, and publish state records")
    add("--uri", help="the store (default: the one that guard-telemetry state reads)")
    add("--name", default="replay", help="engines are NAME_0, NAME_1, ... (default replay)")


def read_options(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(
        input_tokens=args.input_tokens,
        output_tokens=args.output_tokens,
        time_unit=args.time_unit,
        decimal={"point": ".", "comma": ","}.get(args.decimal),
        date_order=args.date_order,
        columns=args.columns,
        hash_tokens=args.hash_tokens,
    )


def fleet(args: argparse.Namespace) -> Fleet:
    if args.role and args.prefill_engines:
        raise InputError("--prefill-engines gives every engine its role: leave out --role")
    if args.uri and not args.live:
        raise InputError("--uri is where --live publishes: add --live, or leave it out")
    if args.chunk_tokens < args.block_tokens:
        raise InputError("a prefill pass computes at least a block: raise --chunk-tokens")
    config = EngineConfig(
        role=Role(args.role or Role.AGGREGATED),
        order=Order(args.schedule),
        kv_blocks=args.kv_blocks,
        block_tokens=args.block_tokens,
        chunk_tokens=args.chunk_tokens,
        max_running=args.max_running,
        timing=Timing(args.speedup),
    )
    return Fleet(config, args.engines, args.prefill_engines)


def site(args: argparse.Namespace) -> Site:
    profile = read_profile(args.profile) if args.profile else RTX_3090
    return Site(profile, args.gpus, args.price, args.interval, args.tails)


def _tails(text: str) -> list[float]:
    tails_s = [math.inf if _ENDLESS.fullmatch(w) else between(0)(w) for w in word_list(text)]
    if min(tails_s) == math.inf:
        raise argparse.ArgumentTypeError("give a finite tail too: inf is always compared")
    return tails_s


def _duration(text: str) -> float:
    if match := re.fullmatch(r"(\d+\.?\d*|\.\d+) ?(s|m|min|h|d)?", text.strip().lower()):
        seconds = float(match[1]) * UNITS_S[{"m": "min", None: "s"}.get(match[2], match[2])]
        if 0 < seconds <= MAX_SPAN_S:
            return seconds
    raise argparse.ArgumentTypeError(
        f"{text!r} is not a time of up to 400 days: try 90s, 30m or 24h"
    )
