"""A request trace in memory, its limits, and what a user may say about its file."""

from __future__ import annotations

from dataclasses import dataclass

from guard_telemetry.inputs.names import ColumnUse
from guard_telemetry.replay.records import EngineConfig, Request

MAX_REQUESTS = 5_000_000
MAX_TOKENS = 100_000_000
MAX_SPAN_S = 400 * 86400


@dataclass(frozen=True)
class ReadOptions:
    """What a file may leave unsaid. The lengths are for a trace that has none."""

    input_tokens: int = 1000
    output_tokens: int = 250
    time_unit: str | None = None
    decimal: str | None = None
    date_order: str | None = None
    columns: list[str] | None = None
    hash_tokens: int | None = None


@dataclass(frozen=True)
class Trace:
    """Requests in order of arrival and numbered so, with what had to be assumed about them."""

    requests: list[Request]
    notes: list[str]
    columns: ColumnUse | None = None
    hash_tokens: int = EngineConfig.hash_tokens
