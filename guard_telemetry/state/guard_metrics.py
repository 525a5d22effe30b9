"""The guard's state as Prometheus series, the same on an engine's /metrics and the daemon's."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from guard_telemetry.state.death import MAX_REASON_CHARS
from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.record import Key
from guard_telemetry.version import __version__

if TYPE_CHECKING:
    from prometheus_client import Metric
    from prometheus_client.samples import Sample

PREFIX = "guard_telemetry_"
BUILD_INFO = PREFIX + "build_info"
_INFO = PREFIX + "guard_info"
_GUARDED = PREFIX + "rank_guarded"
_VIOLATIONS = PREFIX + "violations_total"
# name: (field of GuardState, help)
_SCALARS = {
    PREFIX + "guard_active": ("active", "1 if the rank checks its steps"),
    PREFIX + "reader_parked": ("parked", "1 if the reader leaves the device alone"),
    PREFIX + "reader_failing": ("failing", "1 if the reader cannot read the device's counters"),
    PREFIX + "reader_polls_total": ("polls", "Copies of the counters from the device"),
    PREFIX + "reader_idle_skips_total": ("idle_skips", "Intervals spent parked or suspended"),
    PREFIX + "reader_steps_total": ("steps_seen", "Steps that the reader was told of"),
    PREFIX + "requests_healed_total": ("healed", "Requests computed again after a hit"),
    PREFIX + "requests_ended_total": ("ended", "Requests ended with an error after a hit"),
    PREFIX + "drills_healed_total": ("drills_healed", "Drills whose request was computed again"),
    PREFIX + "drills_ended_total": ("drills_ended", "Drills whose request was ended"),
}
# name: (field of GuardState, the label that its keys fill, help)
_REASONS = {
    PREFIX + "protection_lost": ("lost", "protection", "1 for what should protect and does not"),
    PREFIX + "site_off": ("off", "site", "1 for a site that does not apply, or is skipped"),
}


def has_plugin(metrics_text: str) -> bool:
    """Whether the server behind this /metrics has loaded the package, guarding or not."""
    return any(sample.name == BUILD_INFO for sample in samples(metrics_text))


def parse_guard_states(metrics_text: str) -> list[GuardState]:
    """Each rank's state from the text of a /metrics, in order. Never raises."""
    states: dict[Key, GuardState] = {}
    for name, labels, value, *_ in samples(metrics_text):
        if not re.fullmatch(r"[0-9]{1,8}", labels.get("rank", "")):
            continue
        engine_id, rank = labels.get("engine_id", ""), int(labels["rank"])
        state = states.setdefault(Key(engine_id, rank), GuardState(engine_id, rank, active=None))
        if name in _SCALARS:
            setattr(state, _SCALARS[name][0], int(value) if name.endswith("_total") else value > 0)
        elif name in _REASONS:
            field, label, _ = _REASONS[name]
            getattr(state, field)[labels.get(label, "")] = labels.get("reason", "")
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
    derived = {_GUARDED: ("guarded", "1 if all that should protect the rank does")}
    for name, (field, meaning) in (derived | _SCALARS).items():
        scalar = family(name, meaning)
        for state, labels in labelled:
            if (value := getattr(state, field)) is not None:
                scalar.add_sample(name, labels, value)
        yield scalar

    for name, (field, label, meaning) in _REASONS.items():
        reasons = family(name, meaning)
        for state, labels in labelled:
            for key, why in getattr(state, field).items():
                reasons.add_sample(name, labels | {label: key, "reason": why[:MAX_REASON_CHARS]}, 1)
        yield reasons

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


def samples(metrics_text: str, prefix: str | tuple[str, ...] = PREFIX) -> Iterator[Sample]:
    """The finite samples whose names begin so. Line by line, so a broken one hides no other."""
    from prometheus_client.parser import text_string_to_metric_families

    for line in metrics_text.split("\n"):
        if line.startswith(prefix):
            with contextlib.suppress(ValueError, IndexError, OverflowError):
                for parsed in text_string_to_metric_families(line):
                    yield from (each for each in parsed.samples if math.isfinite(each.value))
