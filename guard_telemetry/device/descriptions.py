"""KV groups in the form that the batch kernel reads, kept where it can reach them."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from guard_telemetry.device.batch import KvGroup
from guard_telemetry.device.counters import Counters

# table, its height, columns and row stride, tokens per column, block_high,
# whether there are slots, their distance from the launch's first slots, slot_high
GROUP_WORDS = 9
RING_WORDS = 2**15
CAPTURED_WORDS = 2**15

Words = tuple[int, ...]


def address(tensor: torch.Tensor | None) -> int:
    """With the lowest bit set for int64, and 0 for no tensor."""
    return 0 if tensor is None else tensor.data_ptr() | (tensor.dtype is torch.int64)


class Descriptions:
    """An engine has a handful, so a step finds its own here and copies or allocates nothing.

    They lie in a ring on the device, which starts over when full. A captured launch cannot use
    that, since it holds its address for good and a copy would not run until the replay. It reads
    from a part of the pinned buffer that is never written twice.
    """

    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        with torch.inference_mode(False):
            self._ring = torch.zeros(RING_WORDS, dtype=torch.int64, device=counters.device)
            size, pinned = RING_WORDS + CAPTURED_WORDS, self._ring.is_cuda
            self._host = torch.zeros(size, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self._host_words = self._host.numpy()
        self._in_ring: dict[Words, int] = {}
        self._captured: dict[Words, int] = {}
        self._ring_end, self._captured_end = 0, RING_WORDS

    def of(self, groups: Sequence[KvGroup]) -> tuple[torch.Tensor, int, int]:
        """The buffer, the description's place in it, and the address that its slots count from."""
        if not groups:
            return self._ring, 0, 0
        first_slots = 0
        words: Words = ()
        for group in groups:
            table, slots = group.table, address(group.slots)
            first_slots = first_slots or slots
            words += (
                (0, 0, 0, 0) if table is None else (address(table), *table.shape, table.stride(0))
            )
            # A distance, so that slots which are allocated at each step add no description.
            distance = slots and slots - first_slots
            words += (
                group.tokens_per_column,
                group.block_high,
                slots != 0,
                distance,
                group.slot_high,
            )
        if self._counters.is_capturing():
            return self._host, self._keep(words), first_slots
        at = self._in_ring.get(words)
        return self._ring, self._send(words) if at is None else at, first_slots

    def _send(self, words: Words) -> int:
        if self._ring_end + len(words) > RING_WORDS:
            self._ring_end = 0
            self._in_ring.clear()
        at = self._in_ring[words] = self._ring_end
        end = self._ring_end = at + len(words)
        self._host_words[at:end] = words
        self._ring[at:end].copy_(self._host[at:end], non_blocking=True)
        return at

    def _keep(self, words: Words) -> int:
        if words not in self._captured:
            at, end = self._captured_end, self._captured_end + len(words)
            if end > len(self._host_words):
                most = CAPTURED_WORDS // GROUP_WORDS
                raise ValueError(f"captured graphs may check {most} different KV groups at most")
            self._host_words[at:end] = words
            self._captured[words], self._captured_end = at, end
        return self._captured[words]
