"""The part in vLLM's HTTP server: our series on its /metrics, its address, and its engine's end."""

from __future__ import annotations

import functools
import signal
import sys
from typing import Any

from guard_telemetry.engines import telemetry, traffic
from guard_telemetry.engines.hooks import Function, Hooks, around_class
from guard_telemetry.engines.vllm import front_end, seams
from guard_telemetry.log import log
from guard_telemetry.state.death import reason_of_exit


def register() -> None:
    """Only an API server ever reaches these hooks."""
    hooks = Hooks()
    try:
        if seams.SERVER_ARGUMENTS.owner.partition(":")[0] in sys.modules:
            around_class(seams.SERVER_ARGUMENTS.load(), "from_cli_args", _from_cli_args)
        hooks.after(seams.REGISTRIES.load(), "get_prometheus_registry", _add_collector)
        if route := sys.modules.get(seams.METRICS_ROUTE.owner):  # it has taken the function by name
            hooks.after(route, "get_prometheus_registry", _add_collector)
    except (ImportError, AttributeError) as error:
        log.warning("bounds-guard metrics will be missing from this vLLM's /metrics", error=error)


def _from_cli_args(original: Function, /, cls: Any, args: Any, *more: Any, **options: Any) -> Any:
    Hooks().contained("the URL", _announce)(args)
    return original(cls, args, *more, **options)


def _announce(args: Any) -> None:
    given = vars(args)
    if "port" in given:
        port = None if any(map(given.get, ("uds", "headless", "grpc"))) else given["port"]
        telemetry.announce_server(given.get("host"), port, bool(given.get("ssl_certfile")))
        traffic.watch(telemetry.private_folder())
        _watch_engine_cores()
    if given.get("subparser") == "serve":  # vLLM's other commands have no Rust front end
        front_end.say_what_is_lost()


@functools.cache
def _watch_engine_cores() -> None:
    """The server exits alike whether it was stopped or lost its engine, so ask the processes."""
    Hooks().before(seams.PROCESSES.load(), "shutdown", _note_deaths)


def _note_deaths(processes: Any, *_: Any, **__: Any) -> None:
    telemetry.note_stop()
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
