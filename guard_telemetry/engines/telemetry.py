"""Wires any engine's state to the operator's store, and to the engine's own /metrics.

The ranks and the HTTP server are separate processes. So the server makes a private directory, its
children learn of it through the environment, and they publish there as to any file store.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import socket
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from guard_telemetry.config import Mode, Settings, StateSettings
from guard_telemetry.engines.inspection import Listener, look_at_rank
from guard_telemetry.errors import MissingExtraError
from guard_telemetry.log import log
from guard_telemetry.state import EnginePublisher, StateReader, StateWriter, lifeline
from guard_telemetry.state.death import LIVE_AGE_S, is_dead
from guard_telemetry.state.engine_metrics import Reading, engine_families
from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.guard_metrics import guard_families
from guard_telemetry.state.guard_publisher import GuardPublisher
from guard_telemetry.state.inspection import rank_socket_name
from guard_telemetry.state.leftovers import remove_leftovers
from guard_telemetry.state.metrics import FOR_ROUTERS
from guard_telemetry.state.reader import Fleet
from guard_telemetry.state.record import Key
from guard_telemetry.state.store import open_store

if TYPE_CHECKING:
    from prometheus_client import Metric

    from guard_telemetry.engines.rank import Rank

_RANKS_URI, _SERVER_URL = "_GUARD_TELEMETRY_RANKS_URI", "_GUARD_TELEMETRY_SERVER_URL"
_LAUNCH_ID, _SERVER_PID = "_GUARD_TELEMETRY_LAUNCH_ID", "_GUARD_TELEMETRY_SERVER_PID"
_LONGEST_SAFE_PERIOD_S = 1.5  # readers drop a record at 2 s
_FOLDER_PREFIX = "guard-telemetry-"
_directories: dict[str, tempfile.TemporaryDirectory[str]] = {}  # each is removed at exit
_deaths: list[str] = []  # in the server: why it has lost its engine
_is_stopping = False  # in the server


def check_settings() -> None:
    """Raise for a bad setting before a model is loaded. Starts nothing, and connects to nothing."""
    if uri := StateSettings.from_env().uri:
        with contextlib.suppress(MissingExtraError):  # logged by whoever would have published
            open_store(uri).close()


def announce_server(host: str | None, port: int | None, tls: bool = False) -> None:
    """Call it in the HTTP server, before it starts the engine. `port` is None if it has none."""
    if host in (None, "", "0.0.0.0", "::"):
        host = socket.gethostname()
    address = f"[{host}]" if ":" in str(host) else host
    url = f"http{'s' if tls else ''}://{address}:{port}" if port else ""
    if os.environ.get(_SERVER_URL) == url and _RANKS_URI in os.environ:
        return  # one of several HTTP processes of a server that has announced itself
    os.environ[_SERVER_URL] = url
    launch_id = os.environ[_LAUNCH_ID] = os.urandom(8).hex()
    atexit.register(_clean_up, os.getpid(), StateSettings.from_env().uri, launch_id)
    in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    try:
        directory = tempfile.TemporaryDirectory("", _FOLDER_PREFIX, in_memory, True)
        lifeline.hold(directory.name)
    except OSError as error:
        os.environ.pop(_RANKS_URI, None)
        log.warning("bounds-guard metrics will be missing from /metrics", error=error)
    else:
        _directories[directory.name] = directory
        os.environ[_SERVER_PID] = str(os.getpid())
        os.environ[_RANKS_URI] = Path(directory.name).as_uri()
        beside = Path(directory.name).parent.glob(f"{_FOLDER_PREFIX}*")
        lifeline.remove_abandoned(path for path in beside if str(path) not in _directories)


def private_folder() -> Path | None:
    """What the processes of one server share, and other users cannot open."""
    uri = os.environ.get(_RANKS_URI)
    return Path(unquote(urlsplit(uri).path)) if uri else None


def note_death(reason: str) -> None:
    """Call it in the server, if it outlives an engine that nobody stopped. The last reason wins."""
    _deaths.append(reason)


def note_stop() -> None:
    """Call it in the server as it begins to end its engine: what fails from then on is no death."""
    global _is_stopping
    _is_stopping = True
    if folder := private_folder():
        lifeline.mark_stopping(folder)


def before_own_kill() -> None:
    """Such a server runs no exit handler. If it was told to stop, its records must not stay."""
    if _is_stopping and (launch_id := os.environ.get(_LAUNCH_ID)):
        _clean_up(os.getpid(), StateSettings.from_env().uri, launch_id)


def is_published(settings: StateSettings) -> bool:
    """Whether the engine's record has anywhere to go."""
    return bool(settings.uri or _private_uri())


def publish_engine(
    settings: StateSettings, engine_id: str, identity: Mapping[str, Any]
) -> EnginePublisher | None:
    """Start publishing the engine's record, as `starting`. None if there is nowhere to."""
    uris = [uri for uri in (settings.uri, _private_uri()) if uri]
    try:
        if settings.uri:
            open_store(settings.uri).close()
    except MissingExtraError as error:
        log.error(f"engine state is NOT published: {error}")
        del uris[0]
    if not uris:
        return None
    if settings.period_s > _LONGEST_SAFE_PERIOD_S:
        log.warning("engine state is written so rarely that routers may take the engine for dead")
    url = settings.url or os.environ.get(_SERVER_URL) or None
    server = {"url": url, "launch_id": os.environ.get(_LAUNCH_ID)}
    return EnginePublisher(uris, engine_id, {**server, **identity}, settings, server=_lifeline())


def publish_rank(rank: Rank, settings: StateSettings, engine_id: str) -> None:
    """Publish the rank's guard state until it closes, whatever the mode."""
    key, read_state = Key(engine_id, rank.index), partial(rank.status, engine_id)

    def start(uri: str, keep_record: bool | None) -> None:
        publisher = GuardPublisher(
            uri, key, read_state, settings.period_s, os.environ.get(_LAUNCH_ID)
        )
        rank.on_change.append(publisher.wake)
        rank.on_close.append(partial(publisher.close, keep_record))

    if settings.uri:
        try:
            start(settings.uri, keep_record=None)
        except MissingExtraError as error:
            log.error(f"bounds-guard state is NOT published: {error}")
    if private_uri := os.environ.get(_RANKS_URI):
        if rank.settings.mode is Mode.OFF:  # it will never change, so it needs no thread
            StateWriter(private_uri, engine_id, rank=rank.index).publish(read_state().to_record())
        else:
            start(private_uri, keep_record=False)
            _let_diagnose_look(rank, engine_id)


def _let_diagnose_look(rank: Rank, engine_id: str) -> None:
    if folder := private_folder():
        path = folder / rank_socket_name(engine_id, rank.index, rank.gpu_uuid)
        rank.on_close.append(Listener(path, look_at_rank).close)


class GuardCollector:
    """For the HTTP server's Prometheus registry. It reads files, and so never wakes a rank."""

    def __init__(self) -> None:
        uri = os.environ.get(_RANKS_URI)
        # A server ends with its ranks, so no record is too old.
        self._reader = StateReader(uri, math.inf, with_dead=True) if uri else None

    def collect(self) -> Iterator[Metric]:
        fleet = self._reader.read() if self._reader else Fleet()
        ranks, engines = [], []
        for key in sorted(fleet.records, key=lambda key: (key.engine_id, key.rank or 0)):
            record, is_live = fleet.records[key], fleet.ages_s[key] <= LIVE_AGE_S
            if key.rank is None:
                engines.append(Reading(key.engine_id, record, is_live and not is_dead(record)))
            else:
                ranks.append(GuardState.from_record(key, record))
        yield from guard_families(ranks)
        yield from engine_families(engines, FOR_ROUTERS)


def _private_uri() -> str | None:
    """Where the server reads the engine's record. With the guard off, that takes a store too."""
    is_wanted = Settings.from_env().mode is not Mode.OFF or StateSettings.from_env().uri
    return os.environ.get(_RANKS_URI) if is_wanted else None


def _lifeline() -> lifeline.Lifeline | None:
    directory = private_folder()
    if directory is None or os.environ.get(_SERVER_PID) == str(os.getpid()):
        return None
    try:
        return lifeline.Lifeline(directory)
    except OSError:  # the server is on another host
        return None


def _clean_up(server_pid: int, uri: str | None, launch_id: str) -> None:
    # On SIGTERM, vLLM's server by default kills its engine at once.
    if uri and os.getpid() == server_pid:
        with contextlib.suppress(MissingExtraError):  # the engine has said so
            remove_leftovers(uri, launch_id, _deaths[-1] if _deaths else None)
