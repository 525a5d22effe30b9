"""The guard's state as Prometheus series, the same on an engine's /metrics and the daemon's."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.store import Key
from guard_telemetry.version import __version__

if TYPE_CHECKING:
    from prometheus_client import Metric

PREFIX = "guard_telemetry_"
BUILD_INFO = PREFIX + "build_info"
_INFO = PREFIX + "guard_info"
_VIOLATIONS = PREFIX + "violations_total"
# name: (field of GuardState, help)
_SCALARS = {
    PREFIX + "guard_active": ("active", "1 if the rank checks its steps"),
    PREFIX + "reader_parked": ("parked", "1 if the reader leaves the device alone"),
    PREFIX + "reader_failing": ("failing", "1 if the reader cannot read the device's counters"),
    PREFIX + "reader_polls_total": ("polls", "Copies of the counters from the device"),
    PREFIX + "reader_idle_skips_total": ("idle_skips", "Intervals spent parked or suspended"),
    PREFIX + "reader_steps_total": ("steps_seen", "Steps that the reader was told of"),
}
_SAMPLE = re.compile(rf'^({PREFIX}\w+)\{{((?:\w+="(?:[^"\\\n]|\\.)*",?)*)\}} +(\S+)', re.MULTILINE)
_LABEL = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*")')


def has_plugin(metrics_text: str) -> bool:
    """Whether the server behind this /metrics has loaded the package, guarding or not."""
    return any(name == BUILD_INFO for name, _, _ in _samples(metrics_text))


def parse_guard_states(metrics_text: str) -> list[GuardState]:
    """Each rank's state from the text of a /metrics, in order. Needs no extra, and never raises."""
    states: dict[Key, GuardState] = {}
    for name, labels, value in _samples(metrics_text):
        if not re.fullmatch(r"[0-9]{1,8}", labels.get("rank", "")):
            continue
        engine_id, rank = labels.get("engine_id", ""), int(labels["rank"])
        state = states.setdefault(Key(engine_id, rank), GuardState(engine_id, rank, active=False))
        if name in _SCALARS:
            setattr(state, _SCALARS[name][0], int(value) if name.endswith("_total") else value > 0)
        elif name == _INFO:
            state.mode, state.gpu_uuid = labels.get("mode") or None, labels.get("gpu_uuid") or None
            state.sites = labels["sites"].split(",") if labels.get("sites") else ()
        elif name == _VIOLATIONS:
            state.violations = {**state.violations, labels.get("site", ""): int(value)}
    return [states[key] for key in sorted(states)]


def guard_families(states: Sequence[GuardState]) -> Iterator[Metric]:
    """For a collector of prometheus_client."""
    build = family(BUILD_INFO, "The version of guard-telemetry")
    build.add_sample(BUILD_INFO, {"version": __version__}, 1)
    yield build

    labelled = [(s, {"engine_id": s.engine_id, "rank": str(s.rank)}) for s in states]
    for name, (field, meaning) in _SCALARS.items():
        scalar = family(name, meaning)
        for state, labels in labelled:
            if (value := getattr(state, field)) is not None:
                scalar.add_sample(name, labels, value)
        yield scalar

    info = family(_INFO, "The rank's mode, its GPU and the sites that it checks")
    violations = family(_VIOLATIONS, "Values found out of range, and repaired")
    for state, labels in labelled:
        identity = {"mode": state.mode or "", "gpu_uuid": state.gpu_uuid or ""}
        info.add_sample(_INFO, labels | identity | {"sites": ",".join(state.sites)}, 1)
        for site, count in state.violations.items():
            violations.add_sample(_VIOLATIONS, labels | {"site": site}, count)
    yield from (info, violations)


def family(name: str, meaning: str) -> Metric:
    """An empty family: a counter if its name ends in `_total`, else a gauge."""
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    return (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning)


def _samples(text: str) -> Iterator[tuple[str, dict[str, str], float]]:
    for name, labels, number in _SAMPLE.findall(text):
        try:
            # A label's three escapes are JSON's too.
            pairs = {k: json.loads(v, strict=False) for k, v in _LABEL.findall(labels)}
            if math.isfinite(value := float(number)):
                yield name, pairs, value
        except ValueError:
            continue
