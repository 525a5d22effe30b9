"""The part in vLLM's HTTP server: our series on its /metrics, its address, and its engine's end."""

from __future__ import annotations

import functools
import importlib
import signal
import sys
from typing import Any

from guard_telemetry.engines import telemetry, traffic
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.log import log
from guard_telemetry.state.death import reason_of_exit

_PROCESSES_MODULE = "vllm.v1.engine.utils"
_REGISTRY_MODULE = "vllm.v1.metrics.prometheus"
_ROUTE_MODULE = "vllm.entrypoints.serve.instrumentator.metrics"


def register() -> None:
    """Only an API server ever reaches these hooks."""
    hooks = Hooks()
    try:
        if arg_utils := sys.modules.get("vllm.engine.arg_utils"):
            _before_from_cli_args(arg_utils.AsyncEngineArgs, hooks.contained("the URL", _announce))
        registries = importlib.import_module(_REGISTRY_MODULE)
        hooks.after(registries, "get_prometheus_registry", _add_collector)
        if route := sys.modules.get(_ROUTE_MODULE):  # it has taken the function by name already
            hooks.after(route, "get_prometheus_registry", _add_collector)
    except (ImportError, AttributeError) as error:
        log.warning("bounds-guard metrics will be missing from this vLLM's /metrics", error=error)


def _before_from_cli_args(owner: Any, hook: Any) -> None:
    original = owner.from_cli_args.__func__

    @functools.wraps(original)
    def from_cli_args(cls: Any, args: Any, *more: Any, **options: Any) -> Any:
        hook(args)
        return original(cls, args, *more, **options)

    owner.from_cli_args = classmethod(from_cli_args)


def _announce(args: Any) -> None:
    given = vars(args)
    if "port" in given:
        port = None if any(map(given.get, ("uds", "headless", "grpc"))) else given["port"]
        telemetry.announce_server(given.get("host"), port, bool(given.get("ssl_certfile")))
        traffic.watch(telemetry.private_folder())
        _watch_engine_cores()


@functools.cache
def _watch_engine_cores() -> None:
    """The server exits alike whether it was stopped or lost its engine, so ask the processes."""
    Hooks().before(importlib.import_module(_PROCESSES_MODULE), "shutdown", _note_deaths)


def _note_deaths(processes: Any, *_: Any, **__: Any) -> None:
    for process in processes:
        if process.exitcode not in (None, 0, -signal.SIGTERM, -signal.SIGINT):
            telemetry.note_death(reason_of_exit(process.name, process.exitcode))


def _add_collector(registry: Any, *_: Any, **__: Any) -> None:
    from prometheus_client import REGISTRY

    if registry is REGISTRY:
        _extend_own_registry()
    else:
        _extend_shared_metrics()


@functools.cache
def _extend_own_registry() -> None:
    from prometheus_client import REGISTRY

    REGISTRY.register(telemetry.GuardCollector())


@functools.cache
def _extend_shared_metrics() -> None:
    """With several API servers, each scrape gets a new registry that has only this collector."""
    from prometheus_client.multiprocess import MultiProcessCollector

    owner: Any = MultiProcessCollector
    collect, ours = owner.collect, telemetry.GuardCollector()
    owner.collect = lambda self: [*collect(self), *ours.collect()]
