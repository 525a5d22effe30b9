"""Draw power, P-state and clocks over time, with loads shaded and the recovery marked.

examples:
  powerlog plot run.csv -o run.png
  powerlog plot always-poll.csv idle-aware.csv -o both.svg
"""

from __future__ import annotations

import argparse
import io
from pathlib import Path

from guard_telemetry.cli.common import Exit
from guard_telemetry.cli.powerlog import options, output
from guard_telemetry.errors import InputError
from guard_telemetry.power.logs.reader import read_log
from guard_telemetry.power.plot import draw

_MOST_FILES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help=f"up to {_MOST_FILES} logs")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="a .png or .svg file"
    )
    parser.add_argument("--title", default="", metavar="TEXT", help="a line above the picture")
    options.add_force(parser)
    options.add_within(parser)
    options.add_reading(parser)


def run(args: argparse.Namespace) -> int:
    if (kind := args.output.suffix.lower()[1:]) not in ("png", "svg"):
        raise InputError(f"cannot tell the format of {args.output}; end its name in .png or .svg")
    if len(args.files) > _MOST_FILES:
        raise InputError(f"a picture holds {_MOST_FILES} logs at most; draw the others in another")
    if args.output.exists() and not args.force:
        raise InputError(f"{args.output} exists; choose another name, or pass --force")
    logs = [read_log(path, args.columns, args.interval) for path in args.files]
    picture = io.BytesIO()
    draw(logs, picture, kind, args.within, args.title)
    try:
        args.output.write_bytes(picture.getvalue())
    except OSError as error:
        raise InputError(
            f"cannot write {args.output}: {error.strerror}; choose another path"
        ) from error
    for log in logs:
        output.say_notes([output.SIMULATED] * log.simulated + log.remarks, f"{log.source}: ")
    output.say(f"wrote {args.output}")
    return Exit.OK
