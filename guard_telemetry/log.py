"""The package's logger: structlog in front of the stdlib logger `guard_telemetry`."""

from __future__ import annotations

import json
import logging
import re
import sys

import structlog
from structlog.typing import EventDict, WrappedLogger

LOGGER_NAME = "guard_telemetry"
_STRUCTLOG_FRAMES = 3  # so that a line shows our file, not structlog's
_PLAIN_WORD = re.compile(r"[\w.,:/+@\[\])-]+", re.ASCII)


def format_pairs(**pairs: object) -> str:
    """Write `key=value` pairs without the unknown ones, quoting what could forge a pair or line."""
    words = ((key, str(value)) for key, value in pairs.items() if value is not None)
    return " ".join(f"{k}={v if _PLAIN_WORD.fullmatch(v) else json.dumps(v)}" for k, v in words)


def _render(_: WrappedLogger, __: str, event: EventDict) -> tuple[tuple[str], dict[str, object]]:
    message, exc_info = event.pop("event"), event.pop("exc_info", None)
    line = f"{message} {format_pairs(**event)}".rstrip()
    return (line,), {"exc_info": exc_info, "stacklevel": _STRUCTLOG_FRAMES + 1}


log: structlog.stdlib.BoundLogger = structlog.stdlib.BoundLogger(
    logging.getLogger(LOGGER_NAME),
    processors=[structlog.stdlib.filter_by_level, _render],
    context={},
)
_borrowed_level = logging.NOTSET


def make_visible(host_logger: str | None = None) -> None:
    """Show our lines in the host's log, or on standard error, unless the user has routed them."""
    global _borrowed_level
    ours = logging.getLogger(LOGGER_NAME)
    host = logging.getLogger(host_logger)
    # vLLM's `LLM` loads its plugins before it sets up its log, so a later call may know more.
    if ours.level == logging.NOTSET or (host_logger is not None and ours.level == _borrowed_level):
        _borrowed_level = logging.INFO if host_logger is None else host.getEffectiveLevel()
        ours.setLevel(_borrowed_level)
    if any(not isinstance(handler, _UntilConfigured) for handler in ours.handlers):
        return
    if host_logger is not None and host.handlers:
        ours.handlers = list(host.handlers)
        ours.propagate = False
    elif not ours.hasHandlers():
        ours.addHandler(_UntilConfigured())


class _UntilConfigured(logging.Handler):
    """Writes to standard error for as long as no other handler would, so nothing shows twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers and logging.getLogger(LOGGER_NAME).handlers == [self]:
            try:
                sys.stderr.write(self.format(record) + "\n")
                sys.stderr.flush()
            except Exception:
                self.handleError(record)
