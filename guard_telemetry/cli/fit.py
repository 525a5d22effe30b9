"""Fit a power profile for replay to your own cards.

RECORDING is any log that powerlog reads, and shows a load and then the idle server.

examples:
  powerlog cycle --url http://127.0.0.1:8000 -o cycle.csv
  guard-telemetry fit cycle.csv -o my-card.json
  guard-telemetry replay requests.csv --profile my-card.json
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from guard_telemetry.cli import options
from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.cli.display import console, number, table
from guard_telemetry.errors import InputError
from guard_telemetry.inputs.text import printable
from guard_telemetry.power.fit import fit_profile
from guard_telemetry.power.logs.parse import read_log
from guard_telemetry.power.model import Profile, profile_document, read_profile
from guard_telemetry.power.series import Log


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("recording", metavar="RECORDING")
    add("-o", "--output", metavar="PROFILE", help="write the profile here, for replay --profile")
    add("--polled", metavar="FILE", help="a recording made with VLLM_E2_GUARD_IDLE_TAIL=inf")
    add("--gpu", type=int, metavar="N", help="fit this card alone")
    options.add_reading(parser)
    add("--json", action="store_true", help="print the profile as JSON")


def run(args: argparse.Namespace) -> int:
    def read(path: str) -> Log:
        log = read_log(path, args.columns, args.interval)
        for remark in log.remarks:
            print(printable(f"{log.source}: {remark}"), file=sys.stderr)
        return log

    profile = fit_profile(read(args.recording), args.gpu, args.polled and read(args.polled))
    if args.output:
        _write(profile, Path(args.output))
    if args.json:
        print_json(profile_document(profile))
    else:
        _show(profile)
    return Exit.OK


def _write(profile: Profile, path: Path) -> None:
    if path.is_file() and path.stat().st_size:
        try:
            read_profile(str(path))
        except InputError:
            raise InputError(f"{path} exists and is no profile: give -o another name") from None
    path.write_text(json.dumps(profile_document(profile), indent=2) + "\n")


def _show(profile: Profile) -> None:
    levels = {"load": profile.load, "awake": profile.awake, "idle": profile.idle}
    rows = [
        [
            name,
            number(level.power_w),
            None if level.pstate is None else f"P{level.pstate}",
            number(level.sm_clock_mhz, ".0f"),
            number(level.mem_clock_mhz, ".0f"),
        ]
        for name, level in levels.items()
    ]
    out = console()
    out.print(printable(f"{profile.name}, {profile.source}."))
    out.print(table(["level", "W", "state", "SM MHz", "memory MHz"], rows))
    out.print(f"It steps down {profile.step_down_s:g} s after its last work.")
