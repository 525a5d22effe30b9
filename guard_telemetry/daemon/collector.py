"""The monitor's state as Prometheus metrics. What is not known is left out, never exported as 0."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from guard_telemetry.daemon.energy import EngineAccount, GpuAccount
from guard_telemetry.daemon.engines import Engine
from guard_telemetry.daemon.monitor import Monitor
from guard_telemetry.state import Status, metrics
from guard_telemetry.state.guard_metrics import PREFIX, family, guard_families
from guard_telemetry.state.record import as_counts, as_number

if TYPE_CHECKING:
    from prometheus_client import Metric

Labels = dict[str, str]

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
            engines = tracker.engines.values()
            local = [engine for engine in engines if engine.is_local]
            return [
                _family("store_up", "1 if the store can be read", [({}, tracker.error is None)]),
                _family("store_bad_records", "Records left out", [({}, tracker.bad_records)]),
                *_identity_families(local, store_is_up=tracker.error is None),
                *_record_families(local),
                *guard_families([rank for engine in engines for rank in engine.ranks]),
                *_energy_families(ledger.engines),
                *_gpu_families(list(ledger.gpus.values())),
            ]


def _identity_families(engines: Sequence[Engine], store_is_up: bool) -> Iterator[Metric]:
    rows = [(engine, engine.record or {}, {"engine_id": engine.engine_id}) for engine in engines]
    yield _family(
        "engine_up",
        "1 while the engine publishes, then 0 for some minutes",
        [(labels, engine.is_live) for engine, _, labels in rows if store_is_up],
    )
    yield _family(
        "engine_info",
        "The engine's model, address and kind",
        [
            (labels | {n: _text(record.get(n)) for n in _INFO_LABELS}, 1)
            for _, record, labels in rows
        ],
    )
    yield _family(
        "engine_status",
        "1 for the engine's status: starting, ready, sleeping or hung",
        [
            (labels | {"status": _text(record.get("status")) or Status.READY.value}, 1)
            for engine, record, labels in rows
            if engine.is_live
        ],
    )
    yield _family(
        "engine_guarded",
        "1 if every rank checks its steps and reads the counts",
        [(labels, engine.is_guarded) for engine, _, labels in rows],
    )


def _record_families(engines: Sequence[Engine]) -> Iterator[Metric]:
    every = [(e.record or {}, {"engine_id": e.engine_id}, e.is_live) for e in engines]
    for metric in metrics.METRICS:
        # A dead engine keeps its counts, but has no load.
        found = [
            (labels, value)
            for record, labels, is_live in every
            if (is_live or metric.is_counter) and (value := record.get(metric.field)) is not None
        ]
        if metric.label:
            found = [
                (labels | {metric.label: key}, number)
                for labels, value in found
                for key, number in as_counts(value).items()
            ]
        known = [(labels, n) for labels, v in found if (n := as_number(v)) is not None and n >= 0]
        yield _family(f"engine_{metric.name}", metric.help, known)


def _energy_families(accounts: Mapping[str, EngineAccount]) -> Iterator[Metric]:
    for name, (field, meaning) in _ENGINE_ENERGY.items():
        values = [({"engine_id": id_}, getattr(a, field)) for id_, a in accounts.items()]
        yield _family(f"engine_{name}", meaning, values)


def _gpu_families(gpus: Sequence[GpuAccount]) -> Iterator[Metric]:
    rows = [
        (g, {"gpu": str(g.sample.gpu.number), "gpu_uuid": g.sample.gpu.uuid or ""}) for g in gpus
    ]
    names = [(labels | {"name": gpu.sample.gpu.name or ""}, 1) for gpu, labels in rows]
    yield _family("gpu_info", "The GPU's product name", names)
    for name, (read, meaning) in _GPU.items():
        yield _family(f"gpu_{name}", meaning, [(labels, read(gpu)) for gpu, labels in rows])


def _family(name: str, meaning: str, values: Iterable[tuple[Labels, float | None]]) -> Metric:
    name = PREFIX + name
    result = family(name, meaning)
    for labels, value in values:
        if value is not None:
            result.add_sample(name, labels, value)
    return result


def _times(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _text(value: object) -> str:
    return str(value) if isinstance(value, str | int) else ""
