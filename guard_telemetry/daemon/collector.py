"""The monitor's state as Prometheus metrics. What is not known is left out, never exported as 0."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from guard_telemetry.daemon.engines import Engine
from guard_telemetry.daemon.gpus import FATAL_XIDS, EngineAccount, GpuAccount, Xids
from guard_telemetry.daemon.monitor import Monitor
from guard_telemetry.state.engine_metrics import Reading, engine_families, known_values
from guard_telemetry.state.guard_metrics import guard_families
from guard_telemetry.state.metrics import METRICS

if TYPE_CHECKING:
    from prometheus_client import Metric

_INFO_LABELS = ("host", "model", "url", "engine_type", "engine_version", "role", "dp_rank")
_ENGINE_ENERGY = {
    "energy_joules_total": ("energy_j", "Energy of the engine's GPUs on this host"),
    "idle_energy_joules_total": ("idle_energy_j", "That part of it used while the engine idled"),
    "joules_per_token": ("joules_per_token", "That energy per generated token, over a minute"),
}
_GPU: dict[str, tuple[Callable[[GpuAccount], float | None], str]] = {
    "up": (lambda g: g.sample.status != "lost", "1 if the GPU answers"),
    "power_watts": (lambda g: g.sample.power_w, "Power draw"),
    "pstate": (lambda g: g.sample.pstate, "Performance state: 0 is the fastest, 8 is idle"),
    "sm_clock_hertz": (lambda g: _times(g.sample.sm_clock_mhz, 1e6), "SM clock"),
    "memory_clock_hertz": (lambda g: _times(g.sample.mem_clock_mhz, 1e6), "Memory clock"),
    "utilization_ratio": (lambda g: _times(g.sample.utilization_pct, 0.01), "Utilization"),
    "temperature_celsius": (lambda g: g.sample.temperature_c, "Temperature of the die"),
    "memory_used_bytes": (lambda g: _times(g.sample.memory_used_mib, 2**20), "Memory in use"),
    "energy_joules_total": (lambda g: g.energy_j, "Energy since the daemon started"),
    "idle_energy_joules_total": (lambda g: g.idle_energy_j, "Energy used while its engines idled"),
    "hot_idle": (lambda g: g.hot_idle.is_hot, "1 if its engines are idle and it has not recovered"),
}


class Collector:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> list[Metric]:
        tracker, ledger = self._monitor.tracker, self._monitor.ledger
        with self._monitor.fresh():
            engines = list(tracker.engines.values())
            local = [Reading(e.engine_id, e.record or {}, e.is_live) for e in engines if e.is_local]
            return [
                known_values(
                    "store_up", "1 if the store can be read", [({}, tracker.error is None)]
                ),
                known_values("store_bad_records", "Records left out", [({}, tracker.bad_records)]),
                *_identity_families(engines, store_is_up=tracker.error is None),
                _death_family(self._monitor.deaths),
                *engine_families(local, METRICS),
                *guard_families([rank for engine in engines for rank in engine.ranks]),
                *_energy_families(ledger.engines),
                *_gpu_families(list(ledger.gpus.values()), self._monitor.xids),
            ]


def _identity_families(every: Sequence[Engine], store_is_up: bool) -> Iterator[Metric]:
    rows = [(e, e.record or {}, {"engine_id": e.engine_id}) for e in every if e.is_local]
    yield known_values(
        "engine_up",
        "1 while the engine publishes, then 0 for some minutes",
        [(labels, engine.is_live) for engine, _, labels in rows if store_is_up],
    )
    yield known_values(
        "engine_info",
        "The engine's model, address and kind",
        [
            (labels | {n: _text(record.get(n)) for n in _INFO_LABELS}, 1)
            for _, record, labels in rows
        ],
    )
    yield known_values(
        "engine_id_shared",
        "1 if two processes write the engine's record, or that of one of its ranks",
        [({"engine_id": engine.engine_id}, 1) for engine in every if engine.is_id_shared],
    )
    yield known_values(
        "engine_guarded",
        "1 if all that should protect each of its ranks does",
        [(labels, engine.is_guarded) for engine, _, labels in rows],
    )


def _death_family(deaths: Mapping[str, str]) -> Metric:
    return known_values(
        "engine_died",
        "1 for some minutes after the engine has died, also if it has been started again",
        [({"engine_id": id_, "reason": reason}, 1) for id_, reason in deaths.items()],
    )


def _energy_families(accounts: Mapping[str, EngineAccount]) -> Iterator[Metric]:
    for name, (field, meaning) in _ENGINE_ENERGY.items():
        values = [({"engine_id": id_}, getattr(a, field)) for id_, a in accounts.items()]
        yield known_values(f"engine_{name}", meaning, values)


def _gpu_families(gpus: Sequence[GpuAccount], seen: Xids) -> Iterator[Metric]:
    rows = [
        (g, {"gpu": str(g.sample.gpu.number), "gpu_uuid": g.sample.gpu.uuid or ""}) for g in gpus
    ]
    names = [(labels | {"name": gpu.sample.gpu.name or ""}, 1) for gpu, labels in rows]
    yield known_values("gpu_info", "The GPU's product name", names)
    for name, (read, meaning) in _GPU.items():
        yield known_values(f"gpu_{name}", meaning, [(labels, read(gpu)) for gpu, labels in rows])
    counts = [
        (labels | {"xid": str(xid), "fatal": str(xid in FATAL_XIDS).lower()}, count)
        for gpu, labels in rows
        for xid, count in sorted(seen.counts.get(gpu.sample.gpu.number, {}).items())
    ]
    yield known_values("gpu_xids_total", "The driver's Xid events since the daemon started", counts)


def _times(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _text(value: object) -> str:
    return str(value) if isinstance(value, str | int) else ""
