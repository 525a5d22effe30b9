"""The publisher's settings, parsed once from the environment into a frozen record."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from guard_telemetry.errors import InputError
from guard_telemetry.state.uri import parse_uri

URI = "AGENTIC_ENGINE_STATE_URI"
ENGINE_ID = "AGENTIC_ENGINE_ID"
WORKER_ID = "AGENTIC_WORKER_ID"
PERIOD_MS = "AGENTIC_ENGINE_STATE_PERIOD_MS"
HUNG_AFTER_S = "AGENTIC_ENGINE_HUNG_AFTER_S"
URL = "AGENTIC_ENGINE_URL"
VARIABLES = (URI, ENGINE_ID, WORKER_ID, PERIOD_MS, HUNG_AFTER_S, URL)

DEFAULT_URI = "file:///dev/shm/agentic_engine_state"
MAX_ID_BYTES = 240  # with a suffix, it has to fit in a file name
_LARGEST = 1_000_000


@dataclass(frozen=True)
class StateSettings:
    uri: str | None = field(default=None, repr=False)  # it may hold a password
    engine_id: str = field(default_factory=lambda: f"engine_{os.getpid()}")
    period_s: float = 0.05
    hung_after_s: float = 60.0
    url: str | None = None

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> StateSettings:
        """Read the variables. A bad one raises a `ValueError` that names it and its value."""
        text = {variable: env.get(variable, "").strip() for variable in VARIABLES}
        default = cls()
        if text[URI]:
            parse_uri(text[URI], URI)
        id_variable = ENGINE_ID if text[ENGINE_ID] else WORKER_ID
        return cls(
            uri=text[URI] or None,
            engine_id=check_id(text[id_variable] or default.engine_id, id_variable),
            period_s=_number(PERIOD_MS, text[PERIOD_MS], default.period_s * 1000, 0) / 1000,
            hung_after_s=_number(HUNG_AFTER_S, text[HUNG_AFTER_S], default.hung_after_s, 0.001),
            url=text[URL] or None,
        )

    def id_of(self, dp_rank: int | None) -> str:
        """Data-parallel ranks share their environment, and each needs a key of its own."""
        return f"{self.engine_id}_dp{dp_rank}" if dp_rank else self.engine_id


def uri_to_read(uri: str | None = None, env: Mapping[str, str] = os.environ) -> str:
    """The store that a command reads: the one given, the engines', or the default."""
    if uri is None and (uri := env.get(URI, "").strip()):
        parse_uri(uri, URI)
    return uri or DEFAULT_URI


def check_id(engine_id: str, name: str = "engine_id") -> str:
    is_text = isinstance(engine_id, str) and engine_id.isprintable()
    if not is_text or "/" in engine_id or not 0 < len(engine_id.encode()) <= MAX_ID_BYTES:
        raise InputError(
            f"{name}={engine_id!r} is not valid: "
            f"use printable text without '/', of at most {MAX_ID_BYTES} bytes"
        )
    return engine_id


def _number(variable: str, text: str, default: float, least: float) -> float:
    try:
        if least <= (number := float(text or default)) <= _LARGEST:
            return number
    except ValueError:
        pass
    raise InputError(f"{variable}={text!r} is not valid: use a number from {least:g} to {_LARGEST}")
