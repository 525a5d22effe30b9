"""Each engine's load and guard state, in a store that routers read. Needs no torch or engine."""

from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.guard_publisher import GuardPublisher
from guard_telemetry.state.publisher import EnginePublisher
from guard_telemetry.state.reader import Fleet, StateReader
from guard_telemetry.state.record import Status
from guard_telemetry.state.settings import StateSettings
from guard_telemetry.state.snapshot import compute_snapshot
from guard_telemetry.state.store import Key
from guard_telemetry.state.writer import StateWriter

__all__ = [
    "EnginePublisher",
    "Fleet",
    "GuardPublisher",
    "GuardState",
    "Key",
    "StateReader",
    "StateSettings",
    "StateWriter",
    "Status",
    "compute_snapshot",
]
