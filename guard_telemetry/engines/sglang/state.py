"""Publishes an SGLang scheduler's state from before its model loads, in every guard mode."""

from __future__ import annotations

import dataclasses
import os
import sys
from typing import TYPE_CHECKING, Any

from guard_telemetry.config import StateSettings
from guard_telemetry.engines import telemetry
from guard_telemetry.engines.sglang import model, seams
from guard_telemetry.engines.sglang.server import ENGINE_ID
from guard_telemetry.engines.sglang.state_scheduler import SglangWatch
from guard_telemetry.log import log
from guard_telemetry.state import EnginePublisher

if TYPE_CHECKING:
    from guard_telemetry.engines.rank import Rank


class SchedulerState:
    """One scheduler's part in the state: its rank's record, and on the first rank the engine's."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._settings = StateSettings.from_env()
        if engine_id := os.environ.get(ENGINE_ID):
            self._settings = dataclasses.replace(self._settings, engine_id=engine_id)
        self._publisher: EnginePublisher | None = None

    def start(self, *_: Any, **__: Any) -> None:
        """Called before the model is loaded, so that the record says `starting`."""
        parallel = model.setting_group("parallel")
        if parallel.attn_tp_rank or parallel.attn_cp_rank or parallel.pp_rank:
            return  # its queues are copies of the first rank's
        identity = {
            "engine_type": "sglang",
            "engine_version": getattr(sys.modules.get("sglang"), "__version__", None),
            "model": model.setting_group("serving").served_model_name,
            "dp_rank": parallel.dp_rank or 0,
            "num_ranks": parallel.attn_tp_size * parallel.attn_cp_size * parallel.pp_size,
        }
        self._publisher = telemetry.publish_engine(self._settings, self.engine_id(), identity)

    def attach_rank(self, rank: Rank) -> None:
        try:
            telemetry.publish_rank(rank, self._settings, self.engine_id())
        except Exception:
            log.exception("bounds-guard state is NOT published", rank=rank.index)

    def watch(self) -> None:
        if self._publisher is None:
            return
        try:
            missing = seams.SCHEDULER_STATE.missing_from(self._scheduler)
            if missing := missing or seams.REPORTER.missing_from(self._scheduler.metrics_reporter):
                raise AttributeError(f"this SGLang has no {', '.join(missing)}")
            SglangWatch(self._scheduler, self._publisher)
        except Exception as error:
            log.error(f"engine state is NOT published: {error}")
            self._publisher.close()

    def close(self) -> None:
        """Call it while handling the exception that ends the scheduler's start."""
        if self._publisher:
            self._publisher.close(sys.exc_info()[1])

    def engine_id(self) -> str:
        return self._settings.id_of(model.setting_group("parallel").dp_rank)
