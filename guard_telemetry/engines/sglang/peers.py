"""Lets the ranks of one batch agree on its repairs.

Each SGLang rank runs a copy of the scheduler. If only the rank that was hit ended a request or
kept it out of the cache, the copies would go on to schedule different batches, and hang.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.distributed as distributed

from guard_telemetry.engines.sglang import model

_KEY = "guard_telemetry/guarded/{}"
_SHARED_MEMORY = "sglang.srt.managers.scheduler_components.shm_tag_exchange"


class Peers:
    def __init__(self, scheduler: Any) -> None:
        groups = (scheduler.attn_tp_group, scheduler.attn_cp_group)
        self._groups = [group.cpu_group for group in groups if group.world_size > 1]
        self._ranks = scheduler.tp_group.ranks
        self._largest = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._exchanges: list[Any] = []
        self.obstacle: str | None = None  # why they cannot agree
        if model.setting_group("parallel").pp_size > 1:
            self.obstacle = "its pipeline stages cannot agree on a repair in time"
        self.agree = not self._groups and not self.obstacle

    def announce(self) -> None:
        """Promise to take part in every exchange from now on."""
        if self._groups:
            _store().set(_KEY.format(distributed.get_rank()), "1")

    def meet(self) -> None:
        """Call it once a forward pass has ended: by then every rank has announced, or never will.

        A collective that one rank does not join would hang the server, so none is tried before.
        """
        if self.agree or self.obstacle:
            return
        if _store().check([_KEY.format(rank) for rank in self._ranks]):
            self._exchanges, self.agree = [_exchange_of(group) for group in self._groups], True
        else:
            self.obstacle = "not every rank is guarded"

    def merge(self, repairs: dict[str, int]) -> dict[str, int]:
        """Every rank's repairs, as bits by request. All ranks must call it alike."""
        for group, exchange in zip(self._groups, self._exchanges, strict=True):
            if self._any(bool(repairs), group, exchange):
                each: list[Any] = [None] * distributed.get_world_size(group)
                distributed.all_gather_object(each, repairs, group)
                repairs = {}
                for name, bits in (pair for part in each for pair in part.items()):
                    repairs[name] = repairs.get(name, 0) | bits
        return repairs

    def _any(self, flag: bool, group: Any, exchange: Any) -> bool:
        if exchange is not None:
            return any(row[0] for row in exchange.allgather([int(flag)]))
        distributed.all_reduce(self._largest.fill_(flag), distributed.ReduceOp.MAX, group)
        return bool(self._largest)


def _store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def _exchange_of(group: Any) -> Any:
    """SGLang's faster way between ranks, where the operator has turned it on."""
    try:
        return importlib.import_module(_SHARED_MEMORY).get_shm_exchange(group, "guard")
    except (ImportError, AttributeError):
        return None
