"""Makes the savings of VLLM_E2_GUARD_SAVE in an SGLang scheduler, in every guard mode."""

from __future__ import annotations

from typing import Any

from guard_telemetry.config import Save, Settings
from guard_telemetry.engines import savings
from guard_telemetry.engines.coverage import REMEDY
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.sglang import gloo, health, sleep


def before_scheduler(settings: Settings) -> None:
    savings.before_cuda(settings)
    if settings.save is not Save.OFF:
        Hooks().contained(gloo.NAME, gloo.share_timers)()


def attach(scheduler: Any, settings: Settings) -> None:
    """Call it once the scheduler is whole, and before its loop begins."""
    if settings.save is Save.OFF:
        return
    savings.list_for_rank(settings)
    for name, make in (
        (health.NAME, health.start_heartbeat),
        (sleep.NAME, sleep.let_sleep),
        (gloo.NAME, gloo.say_how_many),
    ):
        try:
            make(scheduler)
        except Exception as error:
            savings.say_failed(name, f"setting it up failed with {error!r}. {REMEDY}")
