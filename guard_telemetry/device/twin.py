"""The kernel's twin in plain torch, for every device on which Triton does not run.

Nothing here reads a value on the host, except from a CPU tensor, where that is free.
"""

from __future__ import annotations

import threading
from typing import Protocol

import torch

from guard_telemetry import violations as words
from guard_telemetry.sites import OTHER


class Counters(Protocol):
    slots: torch.Tensor
    step_word: torch.Tensor
    twin_flags: torch.Tensor | None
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
        if (table := counters.twin_flags) is not None:
            # Found on the device, since a captured check runs in later steps than this one.
            flags = table.index_select(0, place := counters.step_word % len(table))
            flag(flags[0], words.NO_ROW, counters.step_word, bad.any().long().view(1) << OTHER)
            table.index_copy_(0, place, flags)


def flag(
    flags: torch.Tensor, first_row: int, step: torch.Tensor | int, slots: torch.Tensor
) -> None:
    """`slots` has the bits to add to the flag of each row from `first_row` on."""
    own, shift = flags[words.FIRST_ROW_FLAG + first_row :][: len(slots)], words.FLAG_STEP_SHIFT
    known = torch.where(own >> shift == step, own, step << shift)
    own.copy_(torch.where(slots != 0, known | slots, own))
    flags[:1].copy_(torch.where(slots.any(), step, flags[:1]))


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
