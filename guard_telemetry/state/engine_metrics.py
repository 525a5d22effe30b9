"""An engine's record as Prometheus series, the same on its own /metrics and the daemon's."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from guard_telemetry.state import metrics
from guard_telemetry.state.guard_metrics import PREFIX, family
from guard_telemetry.state.record import Record, Status, as_counts, as_number, as_text

if TYPE_CHECKING:
    from prometheus_client import Metric

Labels = dict[str, str]


class Reading(NamedTuple):
    engine_id: str
    record: Record
    is_live: bool

    @property
    def status(self) -> str | None:
        """A live record with no status, as other writers give, counts as ready."""
        return (as_text(self.record.get("status")) or Status.READY.value) if self.is_live else None


def engine_families(
    engines: Sequence[Reading], table: Sequence[metrics.Metric]
) -> Iterator[Metric]:
    every = [(engine, {"engine_id": engine.engine_id}) for engine in engines]
    yield known_values(
        "engine_status",
        "1 for the engine's status: starting, ready, sleeping or hung",
        [(labels | {"status": status}, 1) for e, labels in every if (status := e.status)],
    )
    # A router keeps the last value of a series that has gone, so it needs a 0.
    yield known_values(
        "engine_ready",
        "1 if the engine should be sent requests",
        [(labels, engine.status == Status.READY.value) for engine, labels in every],
    )
    for metric in table:
        # A dead engine keeps its counts, but has no load.
        found = [
            (labels, value)
            for (_, record, is_live), labels in every
            if (is_live or metric.is_counter) and (value := record.get(metric.field)) is not None
        ]
        if metric.label:
            found = [
                (labels | {metric.label: key}, number)
                for labels, value in found
                for key, number in as_counts(value).items()
            ]
        known = [(labels, n) for labels, v in found if (n := as_number(v)) is not None and n >= 0]
        yield known_values(f"engine_{metric.name}", metric.help, known)


def known_values(name: str, meaning: str, values: Iterable[tuple[Labels, float | None]]) -> Metric:
    """A family without the values that are None."""
    name = PREFIX + name
    result = family(name, meaning)
    for labels, value in values:
        if value is not None:
            result.add_sample(name, labels, value)
    return result
