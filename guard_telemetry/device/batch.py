"""Validates an engine's launches, and runs them with the kernels or their twin."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from guard_telemetry.device.arguments import INT64_MAX
from guard_telemetry.device.batch_twin import BatchTwin
from guard_telemetry.device.cuda import warn_of_twin
from guard_telemetry.device.launch import MAX_GROUPS, KvGroup, KvLayout, Launch, Logits
from guard_telemetry.device.workspace import Workspace
from guard_telemetry.sites import ALL_SITES

if TYPE_CHECKING:
    from guard_telemetry.device.batch_launcher import BatchKernels
    from guard_telemetry.device.counters import Counters

_INDEX_DTYPES = (torch.int32, torch.int64)
_LOGIT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class LayoutFacts(NamedTuple):
    most_tokens: int
    has_tables: bool
    held_entries: int


class BatchChecker:
    def __init__(
        self, counters: Counters, max_rows: int, max_tokens: int, shares_memory: bool = True
    ) -> None:
        """`shares_memory` says whether the host would see what a kernel writes to pinned memory."""
        self.counters = counters
        self.max_rows, self.max_tokens = max_rows, max_tokens
        self._on_cpu = counters.device.type == "cpu"
        self.runner = self._new_runner(counters.can_pin and shares_memory)
        self.workspace = self.runner.workspace
        self.flagged = self.workspace.flagged

    def check(self, launch: Launch, step: int, sites: int = ALL_SITES, drill: bool = False) -> None:
        """Check the launch at `sites`. With `drill`, a hit on the drill's value counts apart."""
        if not launch.rows.count:
            return
        ids, layout = launch.ids, launch.groups
        if not isinstance(layout, KvLayout):
            layout = launch.groups = KvLayout(layout)
        if ids is None or ids.tensor.is_contiguous():
            self.validate(launch, layout)
            self.runner.run(launch, layout, step, sites, drill)
            return
        strided, ids.tensor = ids.tensor, ids.tensor.contiguous()
        self.check(launch, step, sites, drill)
        with torch.inference_mode():
            ids.tensor = strided.copy_(ids.tensor)

    def check_logits(self, logits: Logits, step: int, drill: bool = False) -> None:
        """With `drill`, a row whose first value is its only offender counts apart."""
        tensor = logits.tensor
        shape = tensor.shape
        if not (
            len(shape) == 2
            and tensor.stride()[1] == 1
            and tensor.dtype in _LOGIT_DTYPES
            and tensor.is_cpu == self._on_cpu
            and shape[0] <= self.max_tokens
        ):
            raise self._unfit("logits", tensor, f"at most {self.max_tokens} dense rows of floats")
        if logits.count > self.max_rows:
            raise ValueError(f"a batch of {logits.count} requests is past {self.max_rows}")
        if logits.ends is not None:
            self._require("ends", logits.ends, logits.count)
        if logits.has_embeddings is not None:
            self._require("has_embeddings", logits.has_embeddings, logits.count)
        if logits.count and 0 not in shape:
            self.runner.run_logits(logits, step, drill)

    def to_device(self, numbers: Sequence[int]) -> torch.Tensor:
        """Through pinned memory where there is any, since a plain copy waits for the device."""
        counters = self.counters
        on_host = torch.tensor(
            numbers, dtype=torch.int64, device="cpu", pin_memory=counters.can_pin
        )
        return on_host.to(counters.device, non_blocking=True)

    def replace_groups(self, layout: KvLayout, groups: Sequence[KvGroup]) -> None:
        """Give a layout new bounds, which also hold in the graphs that have captured it."""
        assert len(groups) == len(layout.groups)
        layout.groups, layout.facts = tuple(groups), None
        self.runner.describe_again(layout)

    def validate(
        self, launch: Launch, layout: KvLayout, besides: Container[str] = ()
    ) -> LayoutFacts:
        """The kernel sees only addresses, so a wrong tensor would send it out of bounds."""
        rows, ids = launch.rows, launch.ids
        count, tokens = rows.count, rows.tokens
        facts: LayoutFacts = layout.facts or self._validate_layout(layout)
        if count > self.max_rows and not launch.draft:
            raise ValueError(f"a batch of {count} requests is past {self.max_rows}")
        if tokens > self.max_tokens and (launch.positions is not None or layout.groups):
            raise ValueError(f"a batch of {tokens} tokens is past {self.max_tokens}")
        if tokens > facts.most_tokens:
            raise ValueError(f"slots must be {tokens} or more, not {facts.most_tokens}")
        if facts.has_tables and launch.seq_lens is None:
            raise ValueError("a table needs seq_lens")
        if facts.held_entries and launch.held is None and "held" not in besides:
            raise ValueError("this table needs held")
        penalty_ids = launch.penalty_ids
        for name, tensor, entries in (
            ("starts", rows.starts, count),
            ("used", rows.used, count),
            ("ids", ids.tensor if ids else None, tokens),
            ("positions", launch.positions, tokens),
            ("seq_lens", launch.seq_lens, count),
            ("table_rows", launch.table_rows, count),
            ("held", launch.held, facts.held_entries),
            ("slots", launch.slots, tokens),
            ("logits_indices", launch.logits_indices, 0),
            ("logit_ends", launch.logit_ends, count),
            (
                "penalty_ids",
                penalty_ids,
                0 if penalty_ids is None else count * penalty_ids.shape[1],
            ),
        ):
            if tensor is not None and name not in besides:
                self._require(name, tensor, entries)
        if ids and ids.is_id is not None:
            self._require("is_id", ids.is_id, tokens, (torch.bool,))
        return facts

    def _validate_layout(self, layout: KvLayout) -> LayoutFacts:
        if len(layout.groups) > MAX_GROUPS:
            raise ValueError(f"{len(layout.groups)} KV groups are past {MAX_GROUPS}")
        most_tokens, has_tables, held_entries = INT64_MAX, False, 0
        for group in layout:
            if group.slots is not None:
                self._require("slots", group.slots, 0)
                most_tokens = min(most_tokens, group.slots.numel())
            if (table := group.table) is None:
                continue
            is_dense = table.dim() == 2 and table.stride(1) == 1 and table.numel()
            if not is_dense or table.dtype not in _INDEX_DTYPES or table.is_cpu != self._on_cpu:
                raise self._unfit("table", table, "an int32 or int64 matrix with dense rows")
            if group.tokens_per_column < 1:
                raise ValueError("a table needs 1 or more tokens per column")
            has_tables = True
            if group.held_at is not None:
                held_entries = max(held_entries, group.held_at + len(table))
        facts = layout.facts = LayoutFacts(most_tokens, has_tables, held_entries)
        return facts

    def _require(
        self,
        name: str,
        tensor: torch.Tensor,
        entries: int,
        dtypes: tuple[torch.dtype, ...] = _INDEX_DTYPES,
    ) -> None:
        if not (
            tensor.numel() >= entries
            and tensor.is_contiguous()
            and tensor.dtype in dtypes
            and tensor.is_cpu == self._on_cpu
        ):
            kinds = " or ".join(map(str, dtypes))
            raise self._unfit(name, tensor, f"{entries} or more dense entries of {kinds}")

    def _unfit(self, name: str, tensor: torch.Tensor, wanted: str) -> ValueError:
        return ValueError(
            f"{name} must be {wanted} on {self.counters.device}, not {tensor.dtype} of shape "
            f"{tuple(tensor.shape)} and strides {tensor.stride()} on {tensor.device}"
        )

    def _new_runner(self, shares_memory: bool) -> BatchKernels | BatchTwin:
        def workspace(on_host: bool) -> Workspace:
            return Workspace(self.counters, self.max_rows, self.max_tokens, on_host)

        if self.counters.uses_kernel:
            try:
                from guard_telemetry.device.batch_launcher import BatchKernels

                return BatchKernels(workspace(on_host=shares_memory))
            except Exception as error:
                warn_of_twin(error)
        return BatchTwin(workspace(on_host=False))
