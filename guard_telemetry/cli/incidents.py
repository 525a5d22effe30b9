"""Merge the incident logs that VLLM_E2_GUARD_LOG writes, and summarize them by site.

examples:
  guard-telemetry incidents /var/log/guard/incidents.jsonl*
  guard-telemetry incidents host1.jsonl host2.jsonl.gz --request cmpl-4711
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Sequence

import msgspec

from guard_telemetry.cli import display
from guard_telemetry.cli.common import Exit, print_json
from guard_telemetry.reports.summary import Incident, SiteSummary, read_incidents, summarize

LATEST_SHOWN = 10
TIME = "%Y-%m-%d %H:%M:%S"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="an incident log, or - for stdin")
    parser.add_argument("--request", metavar="ID", help="only requests whose id holds this text")
    parser.add_argument("--json", action="store_true", help="print every incident, as JSON")


def run(args: argparse.Namespace) -> int:
    merged = read_incidents(args.files)
    incidents = [i for i in merged.incidents if (args.request or "") in (i.request_id or "")]
    sites = summarize(incidents)
    if merged.skipped:
        first = display.printable(merged.skipped[0])
        print(f"skipped {len(merged.skipped)} unreadable lines, first {first}", file=sys.stderr)
    if args.json:
        document = {"sites": sites, "incidents": incidents, "skipped_lines": len(merged.skipped)}
        print_json(msgspec.to_builtins(document))
    elif incidents:
        _show(sites, incidents)
    else:
        print("no incidents")
    return Exit.OK


def _show(sites: Sequence[SiteSummary], incidents: Sequence[Incident]) -> None:
    console = display.console()
    headers = ("site", "entries", "reports", "requests", "first (UTC)", "last", "hosts", "ranks")
    rows = (
        (
            *(_name(each), each.count, each.reports, each.requests),
            *(f"{each.first:{TIME}}", f"{each.last:{TIME}}"),
            *(_listed(each.hosts), _listed(each.ranks)),
        )
        for each in sites
    )
    console.print(display.table(headers, rows))
    for each in sites:
        if each.common_features and not each.drill:
            features = _listed(each.common_features)
            console.print(display.printable(f"{each.site}: on in every engine hit: {features}"))

    latest = incidents[-LATEST_SHOWN:]
    console.print(f"\nlatest {len(latest)} of {len(incidents)} reports")
    headers = ("time (UTC)", "site", "index", "value", "legal", "step", "phase", "request")
    details = (
        (
            *(f"{each.time:{TIME}}", _name(each), each.index, each.value),
            None if each.low is None else f"[{each.low}, {each.high})",
            *(each.step, each.phase, each.request_id),
        )
        for each in latest
    )
    console.print(display.table(headers, details))


def _name(each: Incident | SiteSummary) -> str:
    return f"{each.site} (drill)" if each.drill else each.site


def _listed(values: Iterable[object]) -> str | None:
    return ", ".join(map(str, values)) or None
