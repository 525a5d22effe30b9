"""Makes the savings of VLLM_E2_GUARD_SAVE in an SGLang scheduler, in every guard mode."""

from __future__ import annotations

from typing import Any

from guard_telemetry.config import Save, Settings
from guard_telemetry.engines import savings
from guard_telemetry.engines.coverage import REMEDY
from guard_telemetry.engines.sglang import health, sleep


def attach(scheduler: Any, settings: Settings) -> None:
    """Call it once the scheduler is whole, and before its loop begins."""
    if settings.save is Save.OFF:
        return
    savings.list_for_rank(settings)
    for name, make in ((health.NAME, health.start_heartbeat), (sleep.NAME, sleep.let_sleep)):
        try:
            make(scheduler)
        except Exception as error:
            savings.say_failed(name, f"setting it up failed with {error!r}. {REMEDY}")
