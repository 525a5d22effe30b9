"""Run the whole experiment against an OpenAI-compatible server: idle, load, idle, verdict.

Run it on the server's machine, with no other traffic. An API key is taken from VLLM_API_KEY or
OPENAI_API_KEY. The exit status is that of verify, or 2 if the server fails.

examples:
  powerlog cycle --url http://127.0.0.1:8000
  powerlog cycle --url http://127.0.0.1:8000 -o tail-2s.csv --load 60 --concurrency 16
"""

from __future__ import annotations

import argparse
import os
import time
from dataclasses import asdict

from guard_telemetry.cli.arguments import between, positive_float, whole
from guard_telemetry.cli.common import print_json
from guard_telemetry.cli.display import console, table
from guard_telemetry.cli.powerlog import options, output
from guard_telemetry.cli.powerlog.progress import Steps
from guard_telemetry.errors import InputError
from guard_telemetry.inputs.client import Client
from guard_telemetry.power.judge.comparison import serving_of
from guard_telemetry.power.judge.verdict import judge
from guard_telemetry.power.logs.reader import read_log
from guard_telemetry.power.record.cycle import Plan, run_cycle
from guard_telemetry.power.record.recording import RecordingWriter
from guard_telemetry.power.record.watch import GpuWatch

_PROMPT = "Write a long story about a lighthouse keeper. It was the first night of the storm, and"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, seconds = parser.add_argument, between(0)
    add("--url", required=True, help="the server, such as http://127.0.0.1:8000")
    add("-o", "--output", metavar="FILE", help="the recording (default: cycle-DATE-TIME.csv)")
    add("--before", type=seconds, default=10, metavar="S", help="idle time first (default: 10)")
    add("--load", type=positive_float, default=20, metavar="S", help="load time (default: 20)")
    add("--after", type=seconds, metavar="S", help="idle time last (default: --within plus 10)")
    add("--model", help="the model to ask for (default: the first that the server lists)")
    add("--prompt", default=_PROMPT, metavar="TEXT", help="what to send in each request")
    add("--concurrency", type=whole(1, 1024), default=4, metavar="N", help="default: 4")
    add("--max-tokens", type=whole(1, 2**20), default=64, metavar="N", help="default: 64")
    add(
        "--timeout",
        type=between(0.1, 86_400),
        default=120,
        metavar="S",
        help="how long the server may be silent (default: 120)",
    )
    options.add_within(parser)
    options.add_sampling(parser, interval_s=0.1)
    options.add_recording(parser)
    options.add_json(parser)


def run(args: argparse.Namespace) -> int:
    client = Client(args.url, args.timeout)
    path = args.output or time.strftime("cycle-%Y%m%d-%H%M%S.csv")
    if os.path.exists(path) and not os.path.isfile(path):
        raise InputError(f"cycle reads its recording back, so {path} will not do; name a file")
    with GpuWatch(args.gpus, args.interval) as gpus:
        gpus.expects_work = True
        plan = Plan(
            model=args.model or client.first_model(),
            prompt=args.prompt,
            max_tokens=args.max_tokens,
            concurrency=args.concurrency,
            before_s=args.before,
            load_s=args.load,
            after_s=args.within + 10 if args.after is None else args.after,
            interval_s=args.interval,
        )
        with (
            RecordingWriter(path, label=args.label, overwrite=args.force) as writer,
            Steps() as steps,
        ):
            run_cycle(client, plan, gpus.sample, writer, steps.show)
    log = read_log(path)
    judgement, serving = judge(log, args.within), serving_of(log)
    if args.json:
        found = {"xids": log.xids if log.xids or gpus.watches_xids else None}
        figures = {"model": plan.model, "serving": serving and asdict(serving)}
        print_json(output.about(log) | asdict(judgement) | found | figures)
    else:
        output.say_heading(log)
        output.say_judgement(judgement)
        no_xids = "none" if gpus.watches_xids else "not reported by this driver"
        rows = output.serving_rows(serving) | {"Xids": " ".join(map(str, log.xids)) or no_xids}
        console().print(table(("Model", plan.model), rows.items()))
        output.say()
        output.say_notes(log.notes)
        output.say_verdict(judgement)
    return output.EXITS[judgement.verdict]
