"""The last steps of one rank, in a mapped file that outlives it.

Writing makes no system call (the monotonic clock is read in user space) and takes no lock. A slot
is its header, a count or two for each request, and the requests' ids. A step is `running` while
the rank is inside any of the engine's calls for it: its launch, or the wait for its output.
"""

from __future__ import annotations

import functools
import mmap
import os
import struct
from collections.abc import Sequence
from time import monotonic
from typing import NamedTuple

SLOTS, SLOT_BYTES = 32, 32 * 1024
FILE_BYTES = SLOTS * SLOT_BYTES
MAX_REQUESTS = 512  # of a larger step, the first are kept
PHASES = ("decode", "prefill", "mixed", "dummy")
DECODE, PREFILL, MIXED, DUMMY = range(4)
GRAPHS = (None, "eager", "piecewise", "full")
EAGER, PIECEWISE, FULL = range(1, 4)
UNKNOWN = -1

# The words that change after a step has begun come first, so that one view reaches them all.
RUNNING_SINCE, ENDED, FAILED, _GRAPH, _PADDED = range(5)
_HEADER = struct.Struct("=6d2q7i")
_IDS_AT = _HEADER.size + 2 * 4 * MAX_REQUESTS
_ID_BYTES = SLOT_BYTES - _IDS_AT
_SLOT_WORDS = SLOT_BYTES // 8
_SEPARATOR = "\x1f"


class Slot(NamedTuple):
    """One step as it was stored. Times are the monotonic clock's, and 0 for not at all."""

    running_since_s: float
    ended_s: float
    failed: float
    graph: float
    padded_tokens: float
    began_s: float
    sequence: int  # counts dummy steps too, so it is the same on ranks that keep step
    step: int
    phase: int
    request_count: int
    tokens: int
    draft_tokens: int
    computed: tuple[int, ...]
    scheduled: tuple[int, ...]
    ids: bytes

    @property
    def state(self) -> str:
        return "failed" if self.failed else "running" if self.running_since_s else "ended"

    @property
    def request_ids(self) -> list[str]:
        return self.ids.decode(errors="replace").split(_SEPARATOR) if self.request_count else []


class Ring:
    def __init__(self, descriptor: int) -> None:
        os.posix_fallocate(descriptor, 0, FILE_BYTES)  # else a full disk would be a SIGBUS
        self._map = mmap.mmap(descriptor, FILE_BYTES)
        self._map.write(bytes(FILE_BYTES))  # so that no step meets a page fault
        self.words = memoryview(self._map).cast("d")
        self.sequence = 0
        self.slot = 0  # of the latest step, as an index into `words`

    def begin(
        self,
        step: int,
        phase: int,
        ids: Sequence[str],
        tokens: int,
        draft_tokens: int,
        computed: Sequence[int],
        scheduled: Sequence[int],
    ) -> int:
        """Give the step's slot. `computed` and `scheduled` are by request, or else empty."""
        count, text = len(ids), _SEPARATOR.join(ids).encode("utf-8", "replace")
        if count > MAX_REQUESTS or len(text) > _ID_BYTES:
            computed, scheduled = computed[:MAX_REQUESTS], scheduled[:MAX_REQUESTS]
            text = _cut_to_fit(ids[:MAX_REQUESTS])
        self.sequence = sequence = self.sequence + 1
        self.slot = slot = sequence % SLOTS * _SLOT_WORDS
        at, now_s, size = slot * 8, monotonic(), len(text)
        self._map[at + _IDS_AT : at + _IDS_AT + size] = text
        known, listed = len(computed), len(scheduled)
        _layout(known + listed).pack_into(
            self._map, at, now_s, 0.0, 0.0, 0.0, UNKNOWN, now_s, sequence, step,
            phase, count, tokens, draft_tokens, known, listed, size, *computed, *scheduled,
        )  # fmt: skip
        return slot

    def note_graph(self, graph: int, padded_tokens: int) -> None:
        """How the latest step runs, which an engine decides after it has begun."""
        self.words[self.slot + _GRAPH] = graph
        self.words[self.slot + _PADDED] = padded_tokens

    def detach(self) -> None:
        """From now on, write to memory that nobody reads."""
        self._map = mmap.mmap(-1, FILE_BYTES)
        self.words = memoryview(self._map).cast("d")


def phase_of(prefilling: int, requests: int) -> int:
    return DECODE if not prefilling else PREFILL if prefilling == requests else MIXED


def read_ring(path: str) -> list[Slot]:
    """Oldest first, and without the slot that the next step may have begun to write over."""
    with open(path, "rb", buffering=0) as file:
        found = (_read_slot(file.fileno(), at) for at in range(0, FILE_BYTES, SLOT_BYTES))
        return sorted(filter(None, found), key=lambda slot: slot.sequence)[1 - SLOTS :]


def _read_slot(descriptor: int, at: int) -> Slot | None:
    head = os.pread(descriptor, _IDS_AT, at).ljust(_IDS_AT, b"\0")
    *fields, known, listed, size = _HEADER.unpack_from(head)
    if not (0 <= known <= MAX_REQUESTS and 0 <= listed <= MAX_REQUESTS and 0 <= size <= _ID_BYTES):
        return None
    numbers = struct.unpack_from(f"={known + listed}i", head, _HEADER.size)
    ids = os.pread(descriptor, size, at + _IDS_AT)
    slot = Slot._make([*fields, numbers[:known], numbers[known:], ids])
    is_whole = slot.sequence > 0 and slot.sequence % SLOTS * SLOT_BYTES == at
    return slot if is_whole else None


@functools.cache
def _layout(numbers: int) -> struct.Struct:
    return struct.Struct(f"{_HEADER.format}{numbers}i")


def _cut_to_fit(ids: Sequence[str]) -> bytes:
    """So that one client's long id does not push out the others."""
    share = _ID_BYTES // len(ids) - 1
    return _SEPARATOR.encode().join(each.encode("utf-8", "replace")[:share] for each in ids)
