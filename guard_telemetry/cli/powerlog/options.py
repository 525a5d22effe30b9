"""The options that several commands share."""

from __future__ import annotations

import argparse

from guard_telemetry.cli.arguments import between, word_list


def add_sampling(parser: argparse.ArgumentParser, interval_s: float) -> None:
    parser.add_argument(
        "--interval",
        type=between(0.005, 3600),
        default=interval_s,
        metavar="S",
        help="seconds between samples (default: %(default)s)",
    )
    add_gpus(parser)


def add_gpus(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gpus",
        type=word_list,
        metavar="LIST",
        help="indices or UUIDs, as nvidia-smi -L lists them (default: all)",
    )


def add_recording(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--label", default="", metavar="TEXT", help="a name for this run")
    add_force(parser)


def add_force(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="overwrite the output if it exists")


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--columns",
        type=word_list,
        metavar="LIST",
        help="the columns in order, in place of any header: nvidia-smi's names, _ to ignore one",
    )
    parser.add_argument(
        "--interval",
        type=between(1e-4, 86_400),
        metavar="S",
        help="for a log with no times: seconds between samples",
    )


def add_within(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--within",
        type=between(0),
        default=30.0,
        metavar="S",
        help="how long a card may take to idle (default: %(default)g)",
    )


def add_price(parser: argparse.ArgumentParser, default: float | None = None) -> None:
    parser.add_argument(
        "--price",
        type=between(0, 1e6),
        default=default,
        metavar="P",
        help="the price of a kWh, in any currency" + (" (default: %(default)g)" if default else ""),
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")
