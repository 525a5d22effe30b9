"""Watch the GPUs, and name what keeps one from idling, the process and the remedy.

Run it while no request is in flight. It only reads, and changes no setting. Given a FILE, it
judges how that log ends, without processes or settings. The exit status is 0 if all GPUs idle,
1 with a finding, and 3 if a GPU is under load or cannot be judged.

examples:
  powerlog diagnose
  powerlog diagnose --duration 60 --gpus 0,1 --json
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.cli.powerlog import options
from guard_telemetry.cli.powerlog.output import SIMULATED, say, say_notes
from guard_telemetry.cli.powerlog.progress import Steps
from guard_telemetry.errors import InputError
from guard_telemetry.power.diagnose.diagnosis import Diagnosis, diagnose
from guard_telemetry.power.diagnose.observation import Observation, observe
from guard_telemetry.power.logs.reader import read_log
from guard_telemetry.power.record.nvml import Nvml
from guard_telemetry.power.record.sampler import ticks

_INTERVAL_S = 0.1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="a log to judge instead")
    parser.add_argument(
        "--duration",
        type=options.between(0.1, 3600),
        default=30.0,
        metavar="S",
        help="how long to watch (default: %(default)g)",
    )
    options.add_gpus(parser)
    options.add_reading(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    simulated = False
    if args.file is None:
        with Nvml(args.gpus) as nvml, Steps() as steps:
            moments_s = _moments_s(args.interval or _INTERVAL_S, args.duration, steps)
            observations, notes = observe(nvml, moments_s)
    else:
        log = read_log(args.file, args.columns, args.interval)
        if not log.has_times:
            raise InputError(f"{log.source} has no times; pass --interval S")
        if args.gpus:
            raise InputError("--gpus chooses among this machine's GPUs; leave it out with a FILE")
        observations, notes = [Observation(gpu) for gpu in log.gpus], log.notes
        simulated = log.simulated
    diagnoses = [diagnose(observation) for observation in observations]
    if args.json:
        print_json({"simulated": simulated, "gpus": list(map(asdict, diagnoses)), "notes": notes})
    else:
        for diagnosis in diagnoses:
            _say(diagnosis)
        say_notes([SIMULATED] * simulated + notes)
    if any(diagnosis.findings for diagnosis in diagnoses):
        return Exit.FINDING
    return Exit.OK if all(d.state == "idle" for d in diagnoses) else Exit.INCONCLUSIVE


def _moments_s(interval_s: float, duration_s: float, steps: Steps) -> Iterator[float]:
    for time_s in ticks(interval_s, duration_s):
        yield time_s
        steps.show("watching", min(time_s, duration_s), duration_s, [])


def _say(diagnosis: Diagnosis) -> None:
    title = "GPU" if diagnosis.gpu is None else f"GPU {diagnosis.gpu}"
    name = f" ({diagnosis.name})" if diagnosis.name else ""
    say(f"{title}{name}: {diagnosis.state}: {diagnosis.summary}", "bold")
    for finding in diagnosis.findings:
        say(f"  likely cause: {finding.cause}", "yellow")
        say(f"  evidence:     {finding.evidence}")
        if finding.processes:
            say(f"  process:      {', '.join(map(str, finding.processes))}")
        say(f"  remedy:       {finding.remedy}")
    if diagnosis.xids:
        say(f"  Xid {', '.join(map(str, sorted(set(diagnosis.xids))))} was raised")
    for note in diagnosis.notes:
        say(f"  note: {note}")
    say()
