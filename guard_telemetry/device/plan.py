"""A launch that an engine repeats in every step, with all that does not change worked out once."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import torch

from guard_telemetry.device.batch import BatchChecker
from guard_telemetry.device.batch_twin import BatchTwin
from guard_telemetry.device.launch import KvLayout, Launch

_INT32, _INT64 = torch.int32, torch.int64


class Plan:
    """`launch.rows` are the most that a step may have, and `fresh` names the tensors that the
    engine makes anew for each: ids, used, table_rows, held, logits_indices or logit_ends.
    """

    def __init__(self, checker: BatchChecker, launch: Launch, fresh: Sequence[str]) -> None:
        assert isinstance(launch.groups, KvLayout) and not launch.draft
        self._launch, self._fresh, self._on_cpu = (
            launch,
            fresh,
            checker.counters.device.type == "cpu",
        )
        self._most_rows, self._most_tokens = launch.rows.count, launch.rows.tokens
        held_entries = checker.validate(launch, launch.groups, besides=fresh).held_entries
        self._kernels = None if isinstance(checker.runner, BatchTwin) else checker.runner
        if self._kernels:
            self._arguments = self._kernels.arguments_of(launch, launch.groups)
            # How many entries each needs: so many a row, so many a token, and so many besides.
            needs = {"ids": (0, 1, 0), "held": (0, 0, held_entries), "logits_indices": (0, 0, 0)}
            self._places = [(*self._kernels.place_of(n), *needs.get(n, (1, 0, 0))) for n in fresh]

    def run(
        self, count: int, tokens: int, step: int, sites: int, fresh: Sequence[torch.Tensor]
    ) -> bool:
        """Launch it, unless this step is unusual in any way. Then check `as_launch` instead."""
        if not (self._kernels and 0 < count <= self._most_rows and tokens <= self._most_tokens):
            return False
        assert len(fresh) == len(self._fresh)  # zip's own check costs as much as a tensor's
        arguments = self._arguments
        for (at, size_at, a_row, a_token, besides), tensor in zip(self._places, fresh):  # noqa: B905
            dtype, entries = tensor.dtype, tensor.numel()
            if not (
                (dtype is _INT64 or dtype is _INT32)
                and entries >= a_row * count + a_token * tokens + besides
                and tensor.is_contiguous()
                and tensor.is_cpu == self._on_cpu
            ):
                return False
            arguments[at] = tensor.data_ptr() | (dtype is _INT64)
            if size_at:
                arguments[size_at] = entries
        self._kernels.launch(arguments, count, tokens, step, sites)
        return True

    def as_launch(self, count: int, tokens: int, fresh: Sequence[torch.Tensor]) -> Launch:
        launch = copy.copy(self._launch)
        launch.rows, launch.ids = copy.copy(launch.rows), copy.copy(launch.ids)
        launch.rows.count, launch.rows.tokens = count, tokens
        owners = {"ids": (launch.ids, "tensor"), "used": (launch.rows, "used")}
        for name, tensor in zip(self._fresh, fresh, strict=True):
            owner, field = owners.get(name, (launch, name))
            setattr(owner, field, tensor)
        return launch


def whole_buffer(front: torch.Tensor) -> torch.Tensor:
    """An engine gives each step the front of a buffer, and a later step may be given more of it."""
    entries = front.untyped_storage().nbytes() // front.element_size() - front.storage_offset()
    return front.as_strided((entries,), (1,)) if front.is_contiguous() else front
