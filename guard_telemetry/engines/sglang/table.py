"""Gives a request back the KV slots that a repair of SGLang's table has taken from it.

The table is SGLang's only record of a request's slots, and a repair puts the padding slot in place
of one. SGLang would free the padding slot, and hand it to a healthy request. The true slot is the
one that nobody else holds, so it can be found: each rank does that alone, and its pool's counts
stay equal to the other ranks'.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from guard_telemetry.engines.batches import Batch
from guard_telemetry.engines.repairs import Repair

PAD_ROW = PAD_SLOT = PAD_PAGE = 0  # where SGLang sends the rows that fill up a captured graph


def may_cost_a_slot(repair: Repair) -> bool:
    return not repair.drill and ("block_table" in repair.sites or "seq_lens" in repair.sites)


@dataclass(slots=True)
class Step:
    """One that SGLang has launched, and whose result it has not yet read."""

    batches: list[Batch]
    requests: list[Any]
    table_rows: torch.Tensor
    are_inputs_read: bool = False
    repairs: list[Repair] = field(default_factory=list)  # all that any rank has found so far
    # The slots of the requests that have left meanwhile.
    released: dict[Any, torch.Tensor] = field(default_factory=dict)
    held: Sequence[Any] = ()  # the requests whose grammar was not given the step's token


class Table:
    """It waits for the device and reads the whole pool, so it is used only after a hit."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._rows = scheduler.req_to_token_pool
        self._page_size = scheduler.token_to_kv_pool_allocator.page_size

    def recover(self, step: Step, repairs: Sequence[Repair], in_flight: Collection[Any]) -> bool:
        """Undo what `step`'s repairs did to SGLang's records. False if a slot stays lost."""
        damaged = {request for request in in_flight if self._has_padding(request.kv)}
        for row, request in enumerate(step.requests):
            own = [repair for repair in repairs if repair.request_id == request.rid]
            if request.beam_group and any(map(may_cost_a_slot, own)):
                return False  # its beams share and swap their slots
            if own and request.kv.holds_kv:
                has_lost_row = bool(step.table_rows[row] == PAD_ROW)
                if has_lost_row or any("seq_lens" in repair.sites for repair in own):
                    # The next step's slot may have been written to the wrong place.
                    damaged.add(request)
                    step.table_rows[row] = request.kv.req_pool_idx
                    self._point_back(request)
        ordered = sorted(damaged, key=lambda request: request.kv.req_pool_idx)
        return not ordered or self.mend(ordered, in_flight)

    def mend(self, damaged: Collection[Any], in_flight: Iterable[Any]) -> bool:
        """False, with nothing changed, unless the unowned pages are exactly what `damaged` lack."""
        records = [request.kv for request in damaged]
        unowned = self._pages_besides(self._slots_of_others(records, in_flight))
        listed = [self._pages_of(self._own_slots(kv)).tolist() for kv in records]
        if len(unowned) != sum(map(len, listed)):
            return False
        lost = sorted(unowned.difference(*listed))
        for kv, pages in zip(records, listed, strict=True):
            for index, page in enumerate(pages):
                if page in unowned:
                    unowned.remove(page)
                else:
                    pages[index] = lost.pop()
            self._write(kv, pages)
        return True

    def _has_padding(self, kv: Any) -> bool:
        return kv.holds_kv and bool((self._own_slots(kv) < self._page_size).any())

    def _point_back(self, request: Any) -> None:
        """Every later step would inherit the repaired row number or length."""
        self._rows.req_to_token[PAD_ROW] = PAD_SLOT
        running = self._scheduler.running_batch
        if request in running.reqs:
            row = running.reqs.index(request)
            running.req_pool_indices[row] = request.kv.req_pool_idx
            if running.seq_lens_cpu is not None:
                running.seq_lens[row] = running.seq_lens_cpu[row]

    def _slots_of_others(self, records: list[Any], in_flight: Iterable[Any]) -> list[torch.Tensor]:
        """A request that is being released is in no list, but it is in a step."""
        cache, lists = self._scheduler.tree_cache, self._scheduler.request_lists().values()
        requests = {request for each in (*lists, in_flight) for request in each}
        rows = {kv.req_pool_idx for kv in records}
        others = [*(request.kv for request in requests), *cache.session_records().values()]
        slots = [
            self._own_slots(kv) for kv in others if kv.holds_kv and kv.req_pool_idx not in rows
        ]
        for request in requests:
            if request.beam_group and (beams := request.beam_group.member_rows) is not None:
                slots.append(self._rows.req_to_token[beams, : request.kv.kv_allocated_len].ravel())
        return [*slots, cache.all_values_flatten()]

    def _pages_besides(self, slots: list[torch.Tensor]) -> set[int]:
        """The pages in use that hold none of `slots`."""
        allocator = self._scheduler.token_to_kv_pool_allocator
        pool = allocator.full_attn_allocator if allocator.has_window_pool else allocator
        # While SGLang reads a result, what it frees waits in groups.
        known = [part // self._page_size for part in (*slots, *(pool.free_group or ()))]
        known += [pool.get_all_free_pages()]
        known += pool.free_page_ids_group if self._page_size > 1 else []
        pages = torch.arange(PAD_PAGE + 1, pool.size // self._page_size + 1, device="cpu")
        is_known = torch.isin(pages, torch.cat([part.cpu().long() for part in known]))
        return set(pages[~is_known].tolist())

    def _own_slots(self, kv: Any) -> torch.Tensor:
        """Those before them belong to the prefix cache, which has a record of its own."""
        row: torch.Tensor = self._rows.req_to_token[kv.req_pool_idx]
        return row[kv.cache_protected_len : kv.kv_allocated_len]

    def _pages_of(self, slots: torch.Tensor) -> torch.Tensor:
        return slots[:: self._page_size].floor_divide(self._page_size)

    def _write(self, kv: Any, pages: list[int]) -> None:
        firsts = torch.tensor(pages, dtype=torch.int64, device="cpu") * self._page_size
        slots = firsts[:, None] + torch.arange(self._page_size, device="cpu")
        own = self._own_slots(kv)
        own.copy_(slots.view(-1)[: len(own)])
