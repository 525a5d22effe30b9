"""Lets the ranks of one batch agree on its repairs.

Each SGLang rank runs a copy of the scheduler. If only the rank that was hit ended a request or
kept it out of the cache, the copies would go on to schedule different batches, and hang.
"""

from __future__ import annotations

import importlib
from typing import Any

import torch
import torch.distributed as distributed

from guard_telemetry.engines.repairs import Repair
from guard_telemetry.engines.sglang import model

_KEY = "guard_telemetry/guarded/{}"
_SHARED_MEMORY = "sglang.srt.managers.scheduler_components.shm_tag_exchange"


class Peers:
    def __init__(self, scheduler: Any) -> None:
        groups = (scheduler.attn_tp_group, scheduler.attn_cp_group)
        self._groups = [group.cpu_group for group in groups if group.world_size > 1]
        is_pipelined = model.parallel().pp_size > 1
        self._ranks = scheduler.tp_group.ranks
        if is_pipelined:
            self._ranks = range(distributed.get_world_size())
        self._largest = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._exchanges: list[Any] = []
        self.are_unmet = bool(self._groups) or is_pipelined
        self.agree = not self.are_unmet

    def announce(self) -> None:
        """Promise to take part in every exchange from now on."""
        if self.are_unmet:
            store().set(_KEY.format(distributed.get_rank()), "1")

    def have_all_announced(self) -> bool:
        if not self.are_unmet:
            return self.agree
        return bool(store().check([_KEY.format(rank) for rank in self._ranks]))

    def meet(self) -> None:
        """Call it once a forward pass has ended: by then every rank has announced, or never will.

        A collective that one rank does not join would hang the server, so none is tried before.
        """
        self.agree, self.are_unmet = self.have_all_announced(), False
        if self.agree:
            self._exchanges = [_exchange_of(group) for group in self._groups]

    def merge(self, repairs: list[Repair]) -> list[Repair]:
        """Every rank's repairs, in one order. All ranks must call this and `any` alike."""
        if self.any(bool(repairs)):
            for group in self._groups:
                each: list[Any] = [None] * distributed.get_world_size(group)
                distributed.all_gather_object(each, repairs, group)
                repairs = [repair for part in each for repair in part]
        return repairs

    def any(self, flag: bool) -> bool:
        for group, exchange in zip(self._groups, self._exchanges, strict=True):
            if exchange is not None:
                flag = any(row[0] for row in exchange.allgather([int(flag)]))
            else:
                distributed.all_reduce(self._largest.fill_(flag), distributed.ReduceOp.MAX, group)
                flag = bool(self._largest)
        return flag


def store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def _exchange_of(group: Any) -> Any:
    """SGLang's faster way between ranks, where the operator has turned it on."""
    try:
        return importlib.import_module(_SHARED_MEMORY).get_shm_exchange(group, "guard")
    except (ImportError, AttributeError):
        return None
