"""Says at the start what the quarantine cannot do in this engine."""

from __future__ import annotations

from typing import Any

from guard_telemetry.engines.checks import HEAL_REQUESTS, ISOLATE_KV
from guard_telemetry.engines.coverage import Coverage
from guard_telemetry.engines.sglang import model
from guard_telemetry.log import log


def say(scheduler: Any, coverage: Coverage) -> None:
    if reason := coverage.lost.get(ISOLATE_KV):
        say_a_hit_stops(reason)
        return
    if HEAL_REQUESTS in coverage.live:
        log.info(
            "bounds-guard ends, and does not heal, a hit request with beam search or a streaming "
            "session."
        )
    if model.has_outer_store(scheduler):
        log.warning(
            "bounds-guard keeps repaired KV out of the storage cache, but leaves NaN that SGLang "
            "wrote there before a step's logits were known. If one prefix is hit at site logits "
            "again and again, clear that storage."
        )


def say_a_hit_stops(reason: str) -> None:
    log.warning(f"bounds-guard cannot end a hit request, so a hit will stop the server: {reason}.")
