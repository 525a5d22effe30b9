"""Publishes vLLM's state from the start of its executor to the shutdown, in every guard mode."""

from __future__ import annotations

import functools
import os
import sys
from typing import TYPE_CHECKING, Any

from guard_telemetry.config import StateSettings
from guard_telemetry.engines import telemetry
from guard_telemetry.engines.hooks import Function, Hooks, around_class
from guard_telemetry.engines.vllm import metrics, model, seams
from guard_telemetry.engines.vllm.state_scheduler import VllmWatch
from guard_telemetry.log import log
from guard_telemetry.state import EnginePublisher

if TYPE_CHECKING:
    from guard_telemetry.engines.rank import Rank

_ID_FOR_WORKERS = "_GUARD_TELEMETRY_ENGINE_ID"  # the default id holds the EngineCore's pid
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
_starting: dict[int, EnginePublisher | None] = {}  # by the id() of the engine's config


def register() -> None:
    """Starts nothing. A bad setting raises here, in the first process, before a model is loaded."""
    telemetry.check_settings()
    _hook_classes()


def attach_scheduler(scheduler: Any) -> None:
    if not telemetry.is_published(settings := StateSettings.from_env()):
        return
    config = getattr(scheduler, "vllm_config", None)
    was_started, publisher = id(config) in _starting, _starting.pop(id(config), None)
    try:
        if missing := seams.WATCHED_SCHEDULER.missing_from(scheduler):
            raise AttributeError(f"this vLLM has no {', '.join(missing)}")
        if publisher := publisher if was_started else _start(settings, config):
            VllmWatch(scheduler, publisher)
    except Exception as error:
        log.error("engine state is NOT published", error=repr(error))
        if publisher:
            publisher.close()


def attach_rank(rank: Rank, config: Any) -> None:
    settings = StateSettings.from_env()
    try:
        telemetry.publish_rank(rank, settings, engine_id(config))
    except Exception:
        log.exception("bounds-guard state is NOT published", rank=rank.index)


def engine_id(config: Any) -> str:
    return os.environ.get(_ID_FOR_WORKERS) or StateSettings.from_env().id_of(model.replica(config))


@functools.cache
def _hook_classes() -> None:
    metrics.register()
    try:
        # A spawned EngineCore loads plugins inside its own __init__, so this is the first seam.
        around_class(seams.EXECUTOR.load(), "__init__", _start_executor)
    except (ImportError, AttributeError) as error:
        log.warning("engine state will lack the status 'starting', and its ranks", error=error)


def _start_executor(
    init: Function, /, executor: Any, vllm_config: Any, *args: Any, **kwargs: Any
) -> None:
    publisher = Hooks().contained("the executor", _before_executor)(executor, vllm_config)
    try:
        init(executor, vllm_config, *args, **kwargs)
    except BaseException as error:
        if publisher:
            publisher.close(error)
        raise


def _before_executor(executor: Any, config: Any) -> EnginePublisher | None:
    settings = StateSettings.from_env()
    os.environ[_ID_FOR_WORKERS] = settings.id_of(model.replica(config))
    if config.parallel_config.node_rank_within_dp or not telemetry.is_published(settings):
        return None  # a further node of an engine has workers, and no scheduler
    publisher = _starting[id(config)] = _start(settings, config)
    if publisher and not seams.EXECUTOR.missing_from(executor):
        hooks = Hooks()

        def shut_down(*_: Any, **__: Any) -> None:
            hooks.remove()
            has_failed = getattr(executor, "is_failed", False)  # by a thread, with no exception
            publisher.close(ChildProcessError("a worker died") if has_failed else sys.exc_info()[1])

        # A data-parallel rank with no request of its own keeps step with the others, or hangs.
        hooks.before(executor, "execute_dummy_batch", lambda *_: publisher.step_began())
        hooks.after(executor, "execute_dummy_batch", lambda *_: publisher.step_ended())
        hooks.before(executor, "shutdown", shut_down)
    if publisher and seams.CORE_PROCESS.owner.partition(":")[0] in sys.modules:
        hook = functools.partial(_tell_of_death, publisher)
        around_class(seams.CORE_PROCESS.load(), "_send_engine_dead", hook)
    return publisher


def _tell_of_death(publisher: EnginePublisher, send: Function, /, *args: Any, **kwargs: Any) -> Any:
    """The last record comes first: the server answers by killing us, as it does in a clean stop."""
    Hooks().contained("the engine's end", publisher.close)(sys.exc_info()[1])
    return send(*args, **kwargs)


def _start(settings: StateSettings, config: Any) -> EnginePublisher | None:
    identity = {
        "engine_type": "vllm",
        "engine_version": getattr(sys.modules.get("vllm"), "__version__", None),
        "model": config.model_config.served_model_name,
        "role": _ROLES.get(getattr(config.kv_transfer_config, "kv_role", "")),
        "dp_rank": model.replica(config),
        "num_ranks": config.parallel_config.world_size,
    }
    return telemetry.publish_engine(settings, settings.id_of(model.replica(config)), identity)
