"""Joins NVML's readings with the engines on each GPU: energy, idle energy and a hot idle GPU."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from guard_telemetry.daemon.engines import Engine
from guard_telemetry.daemon.hot_idle import HotIdle
from guard_telemetry.power.energy import step_energy_j
from guard_telemetry.power.sample import Sample

TOKEN_WINDOW_S = 60.0


@dataclass
class GpuAccount:
    sample: Sample
    sampled_s: float
    hot_idle: HotIdle
    engine_ids: list[str] = field(default_factory=list)
    energy_j: float | None = None
    idle_energy_j: float | None = None


@dataclass
class EngineAccount:
    energy_j: float = 0.0
    idle_energy_j: float = 0.0
    joules_per_token: float | None = None
    history: deque[tuple[float, float, float]] = field(default_factory=deque)  # s, J, tokens


class EnergyLedger:
    """Counts from the daemon's start. Engines that share a GPU share its energy evenly."""

    def __init__(self, recover_within_s: float) -> None:
        self.gpus: dict[int, GpuAccount] = {}
        self.engines: dict[str, EngineAccount] = {}
        self._recover_within_s = recover_within_s

    def add(self, now_s: float, samples: Sequence[Sample], engines: Mapping[str, Engine]) -> None:
        tenants: dict[str | None, dict[str, Engine]] = {}
        for engine in engines.values():
            for rank in engine.live_ranks:
                if rank.gpu_uuid and engine.is_live:
                    tenants.setdefault(rank.gpu_uuid, {})[engine.engine_id] = engine
        self.engines = {id_: account for id_, account in self.engines.items() if id_ in engines}
        for sample in samples:
            self._charge(now_s, sample, list(tenants.get(sample.gpu.uuid, {}).values()))
        for engine_id, account in self.engines.items():
            self._rate(now_s, account, engines[engine_id])

    def _charge(self, now_s: float, sample: Sample, tenants: list[Engine]) -> None:
        if (gpu := self.gpus.get(sample.gpu.number)) is None:
            gpu = GpuAccount(sample, now_s, HotIdle(self._recover_within_s))
            self.gpus[sample.gpu.number] = gpu
        span_s = now_s - gpu.sampled_s
        used_j = _energy_j(gpu.sample, sample, span_s)
        idle_s = min((engine.number("idle_s") or 0.0 for engine in tenants), default=None)
        gpu.sample, gpu.sampled_s = sample, now_s
        gpu.engine_ids = [engine.engine_id for engine in tenants]
        gpu.hot_idle.observe(now_s, sample, idle_s, [_life(engine) for engine in tenants])
        if used_j is None:
            return
        idle_j = used_j * min(1.0, idle_s / span_s) if idle_s and idle_s > 0 and span_s else 0.0
        gpu.energy_j = (gpu.energy_j or 0.0) + used_j
        gpu.idle_energy_j = (gpu.idle_energy_j or 0.0) + idle_j
        for engine in tenants:
            account = self.engines.setdefault(engine.engine_id, EngineAccount())
            account.energy_j += used_j / len(tenants)
            account.idle_energy_j += idle_j / len(tenants)

    @staticmethod
    def _rate(now_s: float, account: EngineAccount, engine: Engine) -> None:
        history, tokens = account.history, engine.number("generated_tokens_total")
        account.joules_per_token = None
        if tokens is None or not engine.is_live:
            return
        if history and tokens < history[-1][2]:  # the engine was restarted
            history.clear()
        history.append((now_s, account.energy_j, tokens))
        while len(history) > 1 and history[1][0] <= now_s - TOKEN_WINDOW_S:
            history.popleft()
        _, energy_before_j, tokens_before = history[0]
        if tokens > tokens_before:
            account.joules_per_token = (account.energy_j - energy_before_j) / (
                tokens - tokens_before
            )


def _life(engine: Engine) -> object:
    """Changes when the engine is restarted, put to sleep or woken."""
    record = engine.record or {}
    return engine.engine_id, *(record.get(name) for name in ("launch_id", "pid", "status"))


def _energy_j(before: Sample, after: Sample, span_s: float) -> float | None:
    """By the card's counter, which misses no burst; by its power where that stalls or restarts."""
    if before.energy_j is not None and (after.energy_j or 0.0) > before.energy_j:
        return (after.energy_j or 0.0) - before.energy_j
    if before.power_w is None or after.power_w is None:
        return None
    if before.energy_j is not None and after.energy_j == before.energy_j and span_s < 0.5:
        return 0.0  # the counter moves in steps, and will catch up
    return step_energy_j(before.power_w, after.power_w, span_s)
