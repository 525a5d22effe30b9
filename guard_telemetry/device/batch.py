"""Runs an engine's launches, and flags the requests that they repair."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch

from guard_telemetry.device.arguments import INT64_MAX
from guard_telemetry.device.launch import Ids as Ids
from guard_telemetry.device.launch import KvGroup as KvGroup
from guard_telemetry.device.launch import KvLayout, Logits
from guard_telemetry.device.launch import Launch as Launch
from guard_telemetry.device.launch import Rows as Rows
from guard_telemetry.sites import ALL_SITES, OTHER

if TYPE_CHECKING:
    from guard_telemetry.device.batch_launcher import BatchKernels
    from guard_telemetry.device.counters import Counters

FLAG_STEP_SHIFT = OTHER  # below it, a flag has a bit for each slot that its request hit
MAX_GROUPS = 512
_INDEX_DTYPES = (torch.int32, torch.int64)
_LOGIT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class _LayoutFacts(NamedTuple):
    most_tokens: int
    has_tables: bool
    held_entries: int


class BatchChecker:
    """A flag holds its step's number, and is written straight into host memory, only on a hit.

    So a clean step copies and resets nothing, and the flags can be read once that step's output
    has arrived. Where the device cannot write host memory, they stay on it and are fetched.
    """

    STEPS_KEPT = 512

    def __init__(
        self, counters: Counters, max_rows: int, max_tokens: int, shares_memory: bool = True
    ) -> None:
        from guard_telemetry.device.batch_twin import BatchTwin

        self.counters = counters
        self.max_rows, self.max_tokens = max_rows, max_tokens
        self._on_cpu = counters.device.type == "cpu"
        with torch.inference_mode(False):
            # For each token of the batch: the step, if its slot must not be written in it.
            self.voided = torch.full((max_tokens,), -1, dtype=torch.int64, device=counters.device)
            # For each row of logits: what its programs have found so far. Zero between launches.
            self.tallies = torch.zeros_like(self.voided)
        self._make_flags(on_host=counters.uses_kernel and counters.can_pin and shares_memory)
        self.runner: BatchTwin | BatchKernels = BatchTwin(self)
        if counters.uses_kernel:
            self._use_kernel()

    @property
    def fetches_flags(self) -> bool:
        return self._host_flags is None

    def check(self, launch: Launch, step: int, sites: int = ALL_SITES, drill: bool = False) -> None:
        """Check the launch at `sites`. With `drill`, a hit on the drill's value counts apart."""
        if not launch.rows.count:
            return
        ids, layout = launch.ids, launch.groups
        if not isinstance(layout, KvLayout):
            layout = launch.groups = KvLayout(layout)
        if ids is None or ids.tensor.is_contiguous():
            self._validate(launch, layout)
            self.runner.run(launch, layout, step, sites, drill)
            return
        strided, ids.tensor = ids.tensor, ids.tensor.contiguous()
        self.check(launch, step, sites, drill)
        with torch.inference_mode():
            ids.tensor = strided.copy_(ids.tensor)

    def check_logits(self, logits: Logits, step: int, drill: bool = False) -> None:
        """With `drill`, a row whose first value is its only offender counts apart."""
        tensor = logits.tensor
        if not (
            tensor.dim() == 2
            and tensor.stride(1) == 1
            and tensor.dtype in _LOGIT_DTYPES
            and tensor.is_cpu == self._on_cpu
            and tensor.shape[0] <= self.max_tokens
        ):
            raise self._unfit("logits", tensor, f"at most {self.max_tokens} dense rows of floats")
        if logits.count > self.max_rows:
            raise ValueError(f"a batch of {logits.count} requests is past {self.max_rows}")
        if logits.ends is not None:
            self._require("ends", logits.ends, logits.count)
        if logits.count and tensor.numel():
            self.runner.run_logits(logits, step, drill)

    def replace_groups(self, layout: KvLayout, groups: Sequence[KvGroup]) -> None:
        """Give a layout new bounds, which also hold in the graphs that have captured it."""
        assert len(groups) == len(layout.groups)
        layout.groups, layout.facts = tuple(groups), None
        self.runner.describe_again(layout)

    def flagged(self, step: int) -> dict[int, int]:
        """For each row that was repaired in `step`, a bit for each slot that it hit."""
        place = step % self.STEPS_KEPT
        if self._host_flags is None:
            flags = self.counters.fetch(self.flags[place]).numpy()
        elif self._host_flags[place, 0] != step:
            return {}
        else:
            flags = self._host_flags[place]
        rows = (flags[1:] >> FLAG_STEP_SHIFT == step).nonzero()[0]
        return {int(row): int(flags[1 + row]) % 2**FLAG_STEP_SHIFT for row in rows}

    def _make_flags(self, on_host: bool) -> None:
        shape = (self.STEPS_KEPT, 1 + self.max_rows)  # the step if any row was hit, then each row
        device = "cpu" if on_host else self.counters.device
        with torch.inference_mode(False):
            pinned = on_host and not self._on_cpu
            self.flags = torch.full(shape, -1, dtype=torch.int64, device=device, pin_memory=pinned)
        self._host_flags = self.flags.numpy() if self.flags.is_cpu else None

    def _validate(self, launch: Launch, layout: KvLayout) -> None:
        """The kernel sees only addresses, so a wrong tensor would send it out of bounds."""
        rows, ids = launch.rows, launch.ids
        count, tokens = rows.count, rows.tokens
        facts = layout.facts or self._validate_layout(layout)
        if count > self.max_rows and not launch.draft:
            raise ValueError(f"a batch of {count} requests is past {self.max_rows}")
        if tokens > self.max_tokens and (launch.positions is not None or layout.groups):
            raise ValueError(f"a batch of {tokens} tokens is past {self.max_tokens}")
        if tokens > facts.most_tokens:
            raise ValueError(f"slots must be {tokens} or more, not {facts.most_tokens}")
        if facts.has_tables and launch.seq_lens is None:
            raise ValueError("a table needs seq_lens")
        if facts.held_entries and launch.held is None:
            raise ValueError("this table needs held")
        require = self._require
        if rows.starts is not None:
            require("starts", rows.starts, count)
        if rows.used is not None:
            require("used", rows.used, count)
        if ids is not None:
            require("ids", ids.tensor, tokens)
            if ids.is_id is not None:
                require("is_id", ids.is_id, tokens, (torch.bool,))
        if launch.positions is not None:
            require("positions", launch.positions, tokens)
        if launch.seq_lens is not None:
            require("seq_lens", launch.seq_lens, count)
        if launch.table_rows is not None:
            require("table_rows", launch.table_rows, count)
        if launch.held is not None:
            require("held", launch.held, facts.held_entries)
        if launch.slots is not None:
            require("slots", launch.slots, tokens)
        if launch.logits_indices is not None:
            require("logits_indices", launch.logits_indices, 0)
        if launch.logit_ends is not None:
            require("logit_ends", launch.logit_ends, count)
        if launch.penalty_ids is not None:
            require("penalty_ids", launch.penalty_ids, count * launch.penalty_ids.shape[1])

    def _validate_layout(self, layout: KvLayout) -> _LayoutFacts:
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
        facts = layout.facts = _LayoutFacts(most_tokens, has_tables, held_entries)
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

    def _use_kernel(self) -> None:
        from guard_telemetry.device.cuda import warn_of_twin

        try:
            from guard_telemetry.device.batch_launcher import BatchKernels

            self.runner = BatchKernels(self)
        except Exception as error:
            warn_of_twin(error)
            self._make_flags(on_host=False)
