"""The start-up list of savings for vLLM, which needs fewer of them than SGLang."""

from __future__ import annotations

from guard_telemetry.config import Save, Settings
from guard_telemetry.engines import savings


def list_savings(settings: Settings) -> None:
    if settings.save is not Save.OFF:
        savings.list_for_rank(settings)
        savings.say_declined("sleeping_loop", "vLLM's loop already sleeps when it is idle")
        savings.say_declined("health", "vLLM's /health already runs no model")
