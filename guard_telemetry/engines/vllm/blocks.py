"""The scheduler's KV blocks after a repair: which are bad, who reads them, and which to scrub."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

NULL_BLOCK = 0


class Blocks:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._cache = scheduler, scheduler.kv_cache_manager
        self.dirty: set[int] = set()  # they may hold NaN, and are scrubbed once they are free

    def evict(self, request: Any, first_bad_token: int, may_hold_nan: bool) -> set[int]:
        """Take the request's blocks from that token on out of the cache, and give them."""
        bad: set[int] = set()
        if request in self._scheduler.running:
            for blocks, block_tokens in self._blocks(request):
                bad.update(blocks[first_bad_token // block_tokens :])
        # Blocks that it has given back are still cached, and nothing says which they were.
        lost_track = not bad or NULL_BLOCK in bad
        bad.discard(NULL_BLOCK)
        pool = self._cache.block_pool.blocks
        self._cache.evict_blocks(set(range(len(pool))) if lost_track else bad)
        self.dirty |= bad
        if lost_track and may_hold_nan:
            self.dirty.update(block.block_id for block in pool if not block.ref_cnt)
            self.dirty.discard(NULL_BLOCK)
        return bad

    def mark_dirty(self, request: Any) -> None:
        if request in self._scheduler.running:
            self.dirty.update(b for ids, _ in self._blocks(request) for b in ids if b != NULL_BLOCK)

    def readers(self, bad: set[int], besides: Any) -> Iterator[tuple[Any, int]]:
        """Each running request that holds one of the blocks, and its first token in them."""
        for other in list(self._scheduler.running) if bad else ():
            if other is not besides and other in self._scheduler.running:
                places = (
                    column * block_tokens
                    for blocks, block_tokens in self._blocks(other)
                    for column, block in enumerate(blocks)
                    if block in bad
                )
                if (first := min(places, default=None)) is not None:
                    yield other, first

    def take_scrubbable(self) -> set[int]:
        """Only a block that nobody holds, and that nobody can find in the cache, may be zeroed."""
        pool = self._cache.block_pool.blocks
        free = {block for block in self.dirty if not pool[block].ref_cnt}
        self._cache.evict_blocks(free)
        self.dirty -= free
        return free

    def _blocks(self, request: Any) -> list[tuple[list[int], int]]:
        sizes = (manager.block_size for manager in self._cache.coordinator.single_type_managers)
        return list(zip(self._cache.get_block_ids(request.request_id), sizes, strict=False))


def match_no_other_prompt(request: Any) -> None:
    """Every later hash is chained to these, so no block of this request can match again."""
    request.block_hashes[:] = [os.urandom(len(each)) for each in request.block_hashes]
    request.cache_salt = os.urandom(16).hex()
