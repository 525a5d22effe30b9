"""What the scheduler and its workers tell each other, carried by vLLM's own messages."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from guard_telemetry.engines.repairs import Outcome, Repair

_STAMP, _GATHERED = "_guard_telemetry", "_guard_telemetry_gathered"
# A worker's output has no room for a field of ours, and vLLM looks only for request ids in this.
_REPAIRS_KEY = "guard-telemetry repairs"


class Orders(NamedTuple):
    scrub: Sequence[int]  # blocks to fill with zeros before the step
    outcomes: Sequence[Outcome]
    lost: dict[str, str]  # duty: why the scheduler cannot do it
    media: Mapping[str, Any] = {}  # by request, the images and sounds that may be encoded again


def stamp(scheduler_output: Any, step: int, orders: Orders | None) -> None:
    """Every step is stamped, so that a worker notices a scheduler that has stopped listening."""
    setattr(scheduler_output, _STAMP, (step, orders))


def read_stamp(scheduler_output: Any) -> tuple[int, Orders | None] | None:
    found: tuple[int, Orders | None] | None = getattr(scheduler_output, _STAMP, None)
    return found


def mark_gathered(scheduler_output: Any) -> None:
    """The executor will hear from every rank in this step."""
    setattr(scheduler_output, _GATHERED, True)


def is_gathered(scheduler_output: Any) -> bool:
    return hasattr(scheduler_output, _GATHERED)


def attach_repairs(output: Any, repairs: Sequence[Repair]) -> Any:
    """Gives a copy, since an empty output is one shared object."""
    output = copy.copy(output)
    output.num_nans_in_logits = {**(output.num_nans_in_logits or {}), _REPAIRS_KEY: repairs}
    return output


def take_repairs(*outputs: Any) -> list[Repair]:
    """One for each request, however many ranks and checks have told of it."""
    merged: dict[str, Repair] = {}
    for output in outputs:
        if counts := output and output.num_nans_in_logits:
            for repair in counts.pop(_REPAIRS_KEY, ()):
                merged[repair.request_id] = merged.get(repair.request_id, repair).merged(repair)
    return [*merged.values()]
