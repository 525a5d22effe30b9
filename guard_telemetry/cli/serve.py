"""Export this host's engines and GPUs to Prometheus, at /metrics, /state and /healthz.

examples:
  guard-telemetry serve
  guard-telemetry serve --uri redis://state.internal:6379/0 --host 0.0.0.0
  guard-telemetry serve --print alerts > guard-telemetry.rules.yml
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Callable
from importlib import resources

from guard_telemetry.cli.common import Exit, positive_float
from guard_telemetry.daemon.energy import EnergyLedger
from guard_telemetry.daemon.engines import EngineTracker
from guard_telemetry.daemon.monitor import Monitor
from guard_telemetry.daemon.server import Server
from guard_telemetry.log import log, make_visible
from guard_telemetry.power.record.nvml import NoGpuError, Nvml
from guard_telemetry.power.sample import Sample
from guard_telemetry.state.settings import DEFAULT_URI, URI, uri_to_read

DEFAULT_PORT = 9840
ASSETS = {"unit": "guard-telemetry.service", "alerts": "alerts.yml", "dashboard": "dashboard.json"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--uri", help=f"the store (default: ${URI}, else {DEFAULT_URI})")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_port, default=DEFAULT_PORT, metavar="N", help="default: %(default)s")
    add("--all-hosts", action="store_true", help="export every host's engines, not only this one's")
    add(
        "--keep-dead",
        type=positive_float,
        default=600.0,
        metavar="S",
        help="seconds for which a dead engine's counts are kept (default: %(default)g)",
    )
    add(
        "--within",
        type=positive_float,
        default=30.0,
        metavar="S",
        help="seconds that an idle engine's GPU may take to recover (default: %(default)g)",
    )
    add(
        "--print",
        choices=ASSETS,
        help="print the systemd unit, the alert rules or the Grafana dashboard, and exit",
    )


def run(args: argparse.Namespace) -> int:
    if args.print:
        text = (
            resources.files("guard_telemetry.daemon") / "assets" / ASSETS[args.print]
        ).read_text()
        python = shlex.quote(sys.executable).replace("%", "%%")
        sys.stdout.write(text.replace("/usr/bin/python3", python))
        return Exit.OK

    make_visible()
    host = None if args.all_hosts else socket.gethostname()
    tracker = EngineTracker(uri_to_read(args.uri), host, args.keep_dead)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a thread, since the interrupted code may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    with contextlib.ExitStack() as stack:
        monitor = Monitor(tracker, EnergyLedger(args.within), _open_gpus(stack))
        server = stack.enter_context(Server(monitor, args.host or "127.0.0.1", args.port))
        threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
        stack.callback(server.shutdown)
        log.info("serving", url=server.url, store=tracker.reader.name)
        gc.set_threshold(200_000)  # a scrape makes many objects, and none is in a cycle
        monitor.run(stop)
    return Exit.OK


def _open_gpus(stack: contextlib.ExitStack) -> Callable[[], list[Sample]]:
    try:
        return stack.enter_context(Nvml()).sample
    except NoGpuError as error:
        log.warning(f"serving without power readings: {error}")
        return list


def _port(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 6 and int(text) <= 65535):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port: use 1 to 65535, or 0 for any")
    return int(text)
