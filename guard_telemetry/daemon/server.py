"""The HTTP side: three paths, read only."""

from __future__ import annotations

import socket
import socketserver
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import msgspec
from prometheus_client import generate_latest

from guard_telemetry.daemon.collector import Collector
from guard_telemetry.daemon.monitor import Monitor
from guard_telemetry.errors import InputError
from guard_telemetry.log import log

_JSON, _TEXT = "application/json", "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, monitor: Monitor, host: str, port: int) -> None:
        self._monitor, self._collector = monitor, Collector(monitor)
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, TypeError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(
                f"cannot listen on {host!r} port {port}: {reason}; choose another --host or --port"
            ) from None

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def answer(self, path: str) -> tuple[HTTPStatus, str, bytes]:
        monitor = self._monitor
        if path not in ("/metrics", "/state", "/healthz"):
            return HTTPStatus.NOT_FOUND, _TEXT, b"try /metrics, /state or /healthz\n"
        if monitor.is_stalled:
            return HTTPStatus.SERVICE_UNAVAILABLE, _JSON, b'{"status":"stalled"}'
        if path == "/metrics":
            return HTTPStatus.OK, _METRICS, generate_latest(self._collector)
        if path == "/state":
            with monitor.fresh():
                return HTTPStatus.OK, _JSON, msgspec.json.encode(monitor.document())
        # An outage of the store is not the daemon's: a restart would only lose what it remembers.
        health = {"status": "ok", "store_up": monitor.tracker.error is None}
        return HTTPStatus.OK, _JSON, msgspec.json.encode(health)

    def server_bind(self) -> None:
        socketserver.TCPServer.server_bind(self)  # HTTPServer's own waits for a name look-up

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):
            log.exception("a request failed")


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10  # a client that says nothing must not hold a thread
    server_version, sys_version = "guard-telemetry", ""

    def do_GET(self) -> None:
        status, content_type, body = self.server.answer(self.path.partition("?")[0])
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        log.debug("request", line=format % args)
