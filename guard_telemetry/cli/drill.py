"""Send one marked request, which the guard corrupts, repairs and reports as a drill.

The server must run with VLLM_E2_GUARD_DRILL=1. No other request is touched, and a drill never
stops the server.

examples:
  guard-telemetry drill --url http://127.0.0.1:8000
  guard-telemetry drill --url http://127.0.0.1:8000 --site block_table
"""

from __future__ import annotations

import argparse
import secrets
import time

from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.engines.drill import drill_request_id
from guard_telemetry.inputs.client import Client, ServerError
from guard_telemetry.reports.reporter import DRILL_TOTAL
from guard_telemetry.sites import ENGINE_SITES
from guard_telemetry.state.guard_metrics import parse_guard_states

TIMEOUT_S = 120.0
COUNT_WAIT_S = 5.0
ADVICE = "Start the server with VLLM_E2_GUARD_DRILL=1, and run 'guard-telemetry doctor --url URL'."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", required=True, help="the server, such as http://127.0.0.1:8000")
    parser.add_argument("--site", choices=ENGINE_SITES, default=ENGINE_SITES[0])
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def run(args: argparse.Namespace) -> int:
    client = Client(args.url, TIMEOUT_S)
    model = client.first_model()
    request_id = drill_request_id(args.site, secrets.token_hex(4))
    _ask(client, model)  # so that an error below is the drill's, and not the server's
    drills_before = _drills_counted(client)
    ended = _ends_with_error(client, model, request_id)
    counted = None if drills_before is None else _count_passes(client, drills_before)
    try:
        _ask(client, model)
        survived = True
    except ServerError:
        survived = False

    status, verdict = _judge(ended, counted, survived)
    if args.json:
        facts = {"request_ended": ended, "counted": counted, "server_survived": survived}
        print_json({"site": args.site, "request_id": request_id, **facts, "verdict": verdict})
        return status
    answer = {True: "yes", False: "no", None: "unknown: /metrics has no guard counters"}
    print(f"drill at {args.site}, as request {request_id}")
    print(f"  counted by the guard:        {answer[counted]}")
    print(f"  request ended with an error: {answer[ended]}")
    print(f"  server still answers:        {answer[survived]}")
    if status is Exit.OK:
        print("passed: the server's log has the report, marked drill=true.")
    else:
        print(f"{verdict}: {ADVICE if survived else 'the server stopped answering. Read its log.'}")
    return status


def _judge(ended: bool, counted: bool | None, survived: bool) -> tuple[Exit, str]:
    if not survived or counted is False:
        return Exit.FINDING, "failed"
    return (Exit.OK, "passed") if counted or ended else (Exit.INCONCLUSIVE, "inconclusive")


def _ask(client: Client, model: str, request_id: str | None = None) -> None:
    # A new prompt each time, so that none of it comes from the prefix cache.
    body = {"model": model, "prompt": f"{secrets.token_hex(4)} drill", "max_tokens": 1}
    if request_id is None:
        client.post("/v1/completions", body)
    else:  # vLLM takes the id from the header, SGLang from the body
        client.post("/v1/completions", body | {"rid": request_id}, {"X-Request-Id": request_id})


def _ends_with_error(client: Client, model: str, request_id: str) -> bool:
    try:
        _ask(client, model, request_id)
    except ServerError:
        return True
    return False


def _drills_counted(client: Client) -> int | None:
    try:
        ranks = parse_guard_states(client.get("/metrics"))
    except ServerError:
        return None
    return sum(rank.violations.get(DRILL_TOTAL, 0) for rank in ranks) if ranks else None


def _count_passes(client: Client, before: int) -> bool:
    deadline_s = time.monotonic() + COUNT_WAIT_S
    while (_drills_counted(client) or 0) <= before:
        if time.monotonic() > deadline_s:
            return False
        time.sleep(0.1)
    return True
