"""Says at the start what the quarantine cannot do in this engine."""

from __future__ import annotations

from typing import Any

from guard_telemetry.engines.checks import HEAL_REQUESTS, ISOLATE_KV
from guard_telemetry.engines.coverage import Coverage
from guard_telemetry.engines.sglang import model
from guard_telemetry.log import log


def say(scheduler: Any, coverage: Coverage) -> None:
    if reason := coverage.off.get(ISOLATE_KV):
        say_nothing_is_ended(reason)
        return
    if HEAL_REQUESTS in coverage.live:
        log.info(
            "bounds-guard ends, and does not heal, a hit request with beam search, a streaming "
            "session or, under the overlap scheduler, a grammar."
        )
    if ISOLATE_KV in coverage.live and model.has_outer_cache(scheduler):
        log.warning(
            "bounds-guard keeps repaired KV out of the host and storage caches, but cannot take "
            "back NaN that SGLang has written there before a step's logits were known. If one "
            "prefix is hit at site logits again and again, flush the cache and clear its storage."
        )


def say_nothing_is_ended(reason: str) -> None:
    log.warning(
        "bounds-guard repairs and reports, but will NOT end a repaired request or keep it "
        f"out of this engine's prefix cache: {reason}."
    )
