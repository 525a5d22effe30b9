"""The history in the processes above vLLM's workers, which outlive them and write their crash.

The HTTP server starts an engine core for each engine. With several GPUs the core starts a worker
for each, and with one it is the worker itself. Each settles the history just before it ends its
children, which it does alike after a crash and after SIGTERM.
"""

from __future__ import annotations

import inspect
import sys
from typing import Any

from guard_telemetry.engines import history
from guard_telemetry.engines.hooks import Function, around_class
from guard_telemetry.engines.vllm import model, seams
from guard_telemetry.reports.history import member

_NAMES = "_guard_telemetry_histories"


def folder_name(config: Any, engine_index: int | None = None) -> str:
    """Call it while the engine starts: a core renews its `instance_id` once it is ready."""
    index = model.replica(config) if engine_index is None else engine_index
    return f"vllm-{config.instance_id}-{index}"


def register() -> None:
    """On the classes: vLLM ends an engine once nothing refers to it, so we must make no cycle."""
    with history.or_else_no_history():
        manager = seams.CORE_MANAGER.load()
        around_class(manager, "__init__", _start_cores)
        around_class(manager, "shutdown", _end_children)
        around_class(seams.EXECUTOR.load(), "__init__", _start_workers)


def _start_cores(init: Function, manager: Any, *args: Any, **kwargs: Any) -> None:
    init(manager, *args, **kwargs)
    with history.or_else_no_history():
        given = inspect.signature(init).bind(manager, *args, **kwargs).arguments
        for index, core in enumerate(manager.processes, start=given["start_index"]):
            _supervise(manager, folder_name(given["vllm_config"], index), [core])


def _start_workers(init: Function, executor: Any, *args: Any, **kwargs: Any) -> None:
    with history.new_children() as workers:
        init(executor, *args, **kwargs)
    with history.or_else_no_history():
        _supervise(executor, folder_name(executor.vllm_config), workers)
        around_class(type(executor), "shutdown", _end_children)
        if seams.CORE_PROCESS.owner.partition(":")[0] in sys.modules:  # else it has no core
            around_class(seams.CORE_PROCESS.load(), "_send_engine_dead", _tell_of_death)


def _supervise(parent: Any, name: str, children: list[Any]) -> None:
    vars(parent).setdefault(_NAMES, []).append(name)
    history.supervise(name, children)


def _end_children(shutdown: Function, parent: Any, *args: Any, **kwargs: Any) -> Any:
    _settle(parent, None)
    return shutdown(parent, *args, **kwargs)


def _tell_of_death(send: Function, core: Any, *args: Any, **kwargs: Any) -> Any:
    """It is called while the exception is handled, and the server answers by killing the core."""
    _settle(getattr(core, "model_executor", None), sys.exc_info()[1])
    return send(core, *args, **kwargs)


def _settle(parent: Any, error: BaseException | None) -> None:
    for each in member.joined():
        if each.name in getattr(parent, _NAMES, ()):
            each.end_engine(error)
