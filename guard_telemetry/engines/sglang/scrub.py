"""Finds NaN in SGLang's KV pool, and zeroes it before another request is given its pages.

Paged attention multiplies the unused part of a page by zero, so NaN there spoils its next owner.
"""

from __future__ import annotations

from typing import Any

import torch

from guard_telemetry.engines.sglang import model, seams
from guard_telemetry.engines.sglang.table import PAD_SLOT
from guard_telemetry.log import log

ROWS_READ_AT_ONCE = 1024  # the pool leaves little memory free
_SUB_POOLS = ("full_kv_pool", "swa_kv_pool")


class Scrubber:
    """It waits for the device, so it is used only after a hit."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._allocator = scheduler, scheduler.token_to_kv_pool_allocator
        self._cached: list[torch.Tensor] = []  # pages that only the prefix cache can free

    def is_prefix_clean(self, request: Any) -> bool:
        if self._scheduler.tree_cache.supports_mamba():
            return False  # its cached state may hold NaN that no page shows
        pool, buffers, rows = self._rows_of(self._pages(request, 0, request.kv.cache_protected_len))
        found = [
            buffer[part].view(pool.dtype).float().isfinite().all()
            for buffer in buffers
            for part in rows.split(ROWS_READ_AT_ONCE)
        ]
        return all(torch.stack(found).tolist()) if found else True

    def before_release(self, request: Any, trusts_prefix: bool) -> None:
        kv, session = request.kv, request.session
        if session is not None and session.streaming and request.discard_output_reason is None:
            return  # the session keeps the row, and its next turn would read zeros unnoticed
        own = self._pages(request, kv.cache_protected_len, kv.kv_allocated_len)
        self._zero(torch.cat([own, own.new_full((1,), PAD_SLOT)]))
        if not trusts_prefix:
            self._cached.append(self._pages(request, 0, kv.cache_protected_len))

    def first_slots(self, request: Any) -> torch.Tensor:
        """Of each of its pages, for `scrub_once_free`. This alone waits for nothing."""
        return self._slots(request, 0, request.kv.kv_allocated_len).clone()

    def scrub_once_free(self, first_slots: torch.Tensor) -> None:
        self._cached.append(first_slots.long() // self._allocator.page_size)

    def after_eviction(self) -> None:
        """A page that is not free has another reader, who is hit by it and comes here too."""
        if self._cached:
            pages, self._cached = torch.cat(self._cached), []
            self._zero(pages[torch.isin(pages, self._allocator.get_all_free_pages())])

    def _slots(self, request: Any, first: int, end: int) -> torch.Tensor:
        row: torch.Tensor = self._scheduler.req_to_token_pool.req_to_token[request.kv.req_pool_idx]
        return row[first : end : self._allocator.page_size]

    def _pages(self, request: Any, first: int, end: int) -> torch.Tensor:
        allocator, slots = self._allocator, self._slots(request, first, end).long()
        is_legal = (slots >= 0) & (slots < allocator.size_full + allocator.page_size)
        pages: torch.Tensor = slots[is_legal] // allocator.page_size
        return pages

    def _rows_of(self, pages: torch.Tensor) -> tuple[Any, list[torch.Tensor], torch.Tensor]:
        pool, per_page = model.plain_pool(self._scheduler), self._allocator.page_size
        if type(pool) is seams.LATENT_POOL.load():
            buffers = [buffer for buffer in pool.kv_buffer if len(buffer)]
        else:
            buffers, per_page = (
                [*pool.k_buffer, *pool.v_buffer],
                per_page // pool._kv_tokens_per_row(),
            )
        rows = pages[:, None] * per_page + torch.arange(per_page, device=pages.device)
        return pool, buffers, rows.view(-1)

    def _zero(self, pages: torch.Tensor) -> None:
        self._scheduler.wait_for_launched_forward()  # a running step may write more NaN
        _, buffers, rows = self._rows_of(pages)
        for buffer in buffers:
            buffer.index_fill_(0, rows, 0)


def zero_pool(scheduler: Any) -> None:
    """Of any layout, by the addresses that SGLang gives for KV transfer. It must hold nobody's."""
    whole = scheduler.token_to_kv_pool_allocator.get_kvcache()
    parts = [getattr(whole, name) for name in _SUB_POOLS if hasattr(whole, name)]
    device = scheduler.req_to_token_pool.req_to_token.device
    for pool in parts or [whole]:
        try:
            spans = [pool.get_contiguous_buf_infos()]
        except (AssertionError, AttributeError, NotImplementedError) as error:
            log.warning("bounds-guard cannot zero this KV pool, so NaN may hit again", error=error)
            continue
        if getattr(pool, "k_scale_buffer", None) and hasattr(pool, "get_kv_scale_buf_infos"):
            spans.append(pool.get_kv_scale_buf_infos())
        for addresses, sizes_bytes, _ in spans:
            for address, size_bytes in zip(addresses, sizes_bytes, strict=True):
                span: Any = torch._C._construct_storage_from_data_pointer(
                    address, device, size_bytes
                )
                span.fill_(0)
