"""What the scheduler and its workers tell each other, carried by vLLM's own messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from guard_telemetry.engines.repairs import Outcome, Repair

_STAMP = "_guard_telemetry"
# A worker's output has no room for a field of ours, and vLLM looks only for request ids in this.
_REPAIRS_KEY = "guard-telemetry repairs"


class Orders(NamedTuple):
    scrub: Sequence[int]  # blocks to fill with zeros before the step
    outcomes: Sequence[Outcome]
    lost: dict[str, str]  # duty: why the scheduler cannot do it


def stamp(scheduler_output: Any, step: int, orders: Orders | None) -> None:
    """Every step is stamped, so that a worker notices a scheduler that has stopped listening."""
    setattr(scheduler_output, _STAMP, (step, orders))


def read_stamp(scheduler_output: Any) -> tuple[int, Orders | None] | None:
    found: tuple[int, Orders | None] | None = getattr(scheduler_output, _STAMP, None)
    return found


def attach_repairs(output: Any, repairs: Sequence[Repair]) -> None:
    if getattr(output, "req_ids", None):  # an empty output is one shared object
        output.num_nans_in_logits = {**(output.num_nans_in_logits or {}), _REPAIRS_KEY: repairs}


def take_repairs(output: Any) -> Sequence[Repair]:
    counts = output.num_nans_in_logits
    repairs: Sequence[Repair] = counts.pop(_REPAIRS_KEY, ()) if counts else ()
    return repairs
