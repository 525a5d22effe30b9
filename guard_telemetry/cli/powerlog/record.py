"""Record the GPUs to a CSV file, until Ctrl-C, for --duration, or around a command.

With a command, record a baseline, the command and the recovery after it. Signals are passed on to
the command, and its exit status is kept.

examples:
  powerlog record -o idle.csv --duration 60
  powerlog record -o run.csv --label 'tail 2 s' -- python load.py
"""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import sys
import threading

from guard_telemetry.cli.arguments import between, positive_float
from guard_telemetry.cli.common import Exit
from guard_telemetry.cli.powerlog import options
from guard_telemetry.errors import InputError
from guard_telemetry.power.record.recording import RecordingWriter
from guard_telemetry.power.record.session import LONGEST_RECOVERY_S, SETTLED_S, Session
from guard_telemetry.power.record.signals import Signals
from guard_telemetry.power.record.watch import GpuWatch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    options.add_sampling(parser, interval_s=0.1)
    parser.add_argument("--duration", type=positive_float, metavar="S", help="stop after this long")
    options.add_recording(parser)
    parser.add_argument(
        "--before",
        type=between(0),
        default=3.0,
        metavar="S",
        help="seconds of baseline before the command (default: %(default)g)",
    )
    parser.add_argument(
        "--after",
        type=between(0),
        metavar="S",
        help=f"seconds of recovery after the command (default: {LONGEST_RECOVERY_S:g}, or until "
        f"every GPU has been in P8 for {SETTLED_S:g})",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if command and shutil.which(command[0]) is None:
        raise InputError(f"cannot run {command[0]!r}: no such program; check its name and PATH")
    with (
        Signals() as signals,
        GpuWatch(args.gpus, args.interval) as gpus,
        RecordingWriter(args.output, label=args.label, overwrite=args.force) as writer,
    ):
        until = "" if command or args.duration else "; Ctrl-C ends it"
        _tell(f"recording {len(gpus.gpus)} GPU(s) to {args.output}{until}")
        session = Session(gpus, writer, signals, args.interval, args.duration, _tell)
        if command:
            return session.record_around(command, args.before, args.after)
        session.record()
    return Exit.OK


def _tell(message: str) -> None:
    """Neither fails nor waits for long: standard error may be a pipe that is closed, or full."""

    def write() -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"powerlog: {message}\n".encode(errors="backslashreplace"))

    if sys.stderr is not None:  # or else descriptor 2 may be the recording's
        (writer := threading.Thread(target=write, daemon=True)).start()
        writer.join(timeout=1.0)
