"""Record the GPUs to a CSV file, until Ctrl-C, for --duration, or around a command.

With a command, record a baseline, the command and the recovery after it. Signals are passed on to
the command, and its exit status is kept.

examples:
  powerlog record -o idle.csv --duration 60
  powerlog record -o run.csv --label 'tail 2 s' -- python load.py
"""

from __future__ import annotations

import argparse
import shutil
import sys
import time

from guard_telemetry.cli.common import Exit, positive_float
from guard_telemetry.cli.powerlog import options
from guard_telemetry.errors import InputError
from guard_telemetry.power.record.nvml import Nvml
from guard_telemetry.power.record.recording import RecordingWriter
from guard_telemetry.power.record.sampler import Recorder, steady_s, ticks
from guard_telemetry.power.record.signals import Signals

_LONGEST_RECOVERY_S = 35.0  # past verify's default of 30 s, with time for idle to last
_SETTLED_S = 5.0
_LOOK_S = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the file to write")
    options.add_sampling(parser, interval_s=0.1)
    parser.add_argument("--duration", type=positive_float, metavar="S", help="stop after this long")
    options.add_recording(parser)
    parser.add_argument(
        "--before",
        type=options.between(0),
        default=3.0,
        metavar="S",
        help="seconds of baseline before the command (default: %(default)g)",
    )
    parser.add_argument(
        "--after",
        type=options.between(0),
        metavar="S",
        help=f"seconds of recovery after the command (default: {_LONGEST_RECOVERY_S:g}, or until "
        f"every GPU has been in P8 for {_SETTLED_S:g})",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND...")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if command and shutil.which(command[0]) is None:
        raise InputError(f"cannot run {command[0]!r}: no such program; check its name and PATH")
    with (
        Signals() as signals,
        Nvml(args.gpus) as nvml,
        RecordingWriter(args.output, label=args.label, overwrite=args.force) as writer,
    ):
        until = "" if command or args.duration else "; Ctrl-C ends it"
        _tell(f"recording {len(nvml.gpus)} GPU(s) to {args.output}{until}")
        if command:
            return _record_around(command, args, nvml, writer, signals)
        for _ in ticks(args.interval, args.duration, signals.wait):
            unix_s, now_s = time.time(), steady_s()
            writer.write(unix_s, nvml.sample(), steady_s=now_s)
    return Exit.OK


def _record_around(
    command: list[str],
    args: argparse.Namespace,
    nvml: Nvml,
    writer: RecordingWriter,
    signals: Signals,
) -> int:
    status = None
    try:
        with Recorder(nvml.sample, writer, args.interval, args.duration, "baseline") as recorder:
            for _ in ticks(_LOOK_S, args.before, signals.wait):
                recorder.check()
            if signals.ended_by is not None:
                return 128 + signals.ended_by
            recorder.phase = "command"
            signals.start(command)
            has_told = False
            while (status := signals.exit_status()) is None:
                signals.wait(1.0)
                if recorder.error and not has_told:
                    has_told = True
                    _tell(f"the recording has stopped, and the command goes on: {recorder.error}")
            recorder.phase = "recovery"
            if signals.ended_by is None and recorder.is_running and args.after != 0:
                _tell(f"the command ended with status {status}; recording the recovery")
                _await_recovery(recorder, signals, args.after)
    except InputError as error:
        if not status:
            raise
        _tell(str(error))
    return status


def _await_recovery(recorder: Recorder, signals: Signals, after_s: float | None) -> None:
    awake_s = 0.0
    for time_s in ticks(_LOOK_S, after_s or _LONGEST_RECOVERY_S, signals.wait):
        if not all((s.pstate or 0) >= 8 or s.status == "asleep" for s in recorder.latest):
            awake_s = time_s
        if not recorder.is_running or (after_s is None and time_s - awake_s >= _SETTLED_S):
            return


def _tell(message: str) -> None:
    print(f"powerlog: {message}", file=sys.stderr)
