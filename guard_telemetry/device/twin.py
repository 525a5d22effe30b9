"""The kernel's twin in plain torch, for every device on which Triton does not run.

Nothing here reads a value on the host, except from a CPU tensor, where that is free.
"""

from __future__ import annotations

import threading
from typing import Protocol

import torch

from guard_telemetry import violations as words


class Counters(Protocol):
    slots: torch.Tensor
    step_word: torch.Tensor
    twin_lock: threading.Lock


def is_surely_clean(tensor: torch.Tensor, low: int, last: int) -> bool:
    if not tensor.is_cpu:
        return False
    if not tensor.numel():
        return True
    least, greatest = torch.aminmax(tensor)
    return low <= least.item() and greatest.item() <= last


def is_surely_none(bad: torch.Tensor) -> bool:
    return bad.is_cpu and not bad.any()


def outside(tensor: torch.Tensor, low: int, last: int) -> torch.Tensor:
    wide = tensor.long()  # torch would wrap the bounds to a narrower dtype
    return (wide < low) | (wide > last)


def check(
    counters: Counters, slot: int, tensor: torch.Tensor, low: int, last: int, fill: int, step: int
) -> None:
    if is_surely_clean(tensor, low, last):
        return
    with torch.inference_mode():  # an engine's tensors may not be written outside it
        bad = outside(tensor, low, last)
        record(counters, slot, bad, tensor, low, last, step)
        tensor.masked_fill_(bad, fill)


def record(
    counters: Counters,
    slot: int,
    bad: torch.Tensor,
    values: torch.Tensor,
    low: torch.Tensor | int,
    last: torch.Tensor | int,
    step: int,
    rows: torch.Tensor | int = words.NO_ROW,
    indices: torch.Tensor | None = None,
) -> None:
    """Count the `bad` entries, and make the first of them the slot's witness."""
    hits = bad.sum()
    first = bad.reshape(-1).to(torch.uint8).argmax(dim=0, keepdim=True)

    def word(source: torch.Tensor | int) -> torch.Tensor:
        if isinstance(source, int):
            return torch.full_like(first, source)
        return source.expand_as(bad).reshape(-1).gather(0, first).long()

    stored = counters.slots[slot]
    with counters.twin_lock:
        count = (stored[words.COUNT] + hits).reshape(1)
        witness = [
            count,
            first if indices is None else word(indices),
            word(values),
            counters.step_word if step == words.NO_STEP else word(step),
            *map(word, (rows, low, last)),
        ]
        checksum = word(1)
        for part in witness:
            checksum = checksum * words.CHECKSUM_FACTOR + part
        stored.copy_(torch.where(hits > 0, torch.cat([count, word(0), *witness, checksum]), stored))
