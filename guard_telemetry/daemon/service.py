"""Puts the daemon together, and runs it until it is told to stop."""

from __future__ import annotations

import contextlib
import gc
import shlex
import signal
import socket
import sys
import threading
from dataclasses import dataclass, field
from importlib import resources

from guard_telemetry.daemon.alerts import Alerts
from guard_telemetry.daemon.energy import EnergyLedger
from guard_telemetry.daemon.engines import EngineTracker
from guard_telemetry.daemon.monitor import Monitor
from guard_telemetry.daemon.server import Server
from guard_telemetry.daemon.webhook import Webhook
from guard_telemetry.log import log
from guard_telemetry.power.record.watch import GpuWatch

RUNBOOK = "docs/on-call.md"
ASSETS = {"unit": "guard-telemetry.service", "alerts": "alerts.yml", "dashboard": "dashboard.json"}


@dataclass(frozen=True)
class Options:
    uri: str = field(repr=False)
    host: str
    port: int
    all_hosts: bool
    keep_dead_s: float
    recover_within_s: float
    webhook_url: str | None = field(repr=False)
    runbook_url: str


def asset(name: str, runbook_url: str) -> str:
    text = (resources.files("guard_telemetry.daemon") / "assets" / ASSETS[name]).read_text()
    python = shlex.quote(sys.executable).replace("%", "%%")
    return text.replace("/usr/bin/python3", python).replace(f"{RUNBOOK}#", f"{runbook_url}#")


def serve(options: Options) -> None:
    """Returns on SIGTERM or SIGINT."""
    host = None if options.all_hosts else socket.gethostname()
    tracker = EngineTracker(options.uri, host, options.keep_dead_s)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        # From a thread, since the interrupted code may hold the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    with contextlib.ExitStack() as stack:
        gpus = stack.enter_context(GpuWatch(needs_driver=False))
        if gpus.error:
            log.warning(f"serving without power readings: {gpus.error}")
        monitor = Monitor(tracker, EnergyLedger(options.recover_within_s), gpus.sample)
        if options.webhook_url:
            webhook = Webhook(options.webhook_url, options.runbook_url)
            stack.callback(webhook.close)
            monitor.on_reading.append(Alerts(monitor, webhook.post).judge)
        server = stack.enter_context(Server(monitor, options.host, options.port))
        threading.Thread(target=server.serve_forever, name="http", daemon=True).start()
        stack.callback(server.shutdown)
        log.info("serving", url=server.url, store=tracker.reader.name)
        gc.set_threshold(200_000)  # a scrape makes many objects, and none is in a cycle
        monitor.run(stop)
