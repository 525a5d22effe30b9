"""An engine's batch as the guards see it, and the checker that covers it in one launch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from guard_telemetry.device.arguments import INT64_MAX
from guard_telemetry.sites import TOKEN_IDS

if TYPE_CHECKING:
    from guard_telemetry.device.counters import Counters

PLACEHOLDER_ID = -1
NO_DRILL = -1
_INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(slots=True)
class Rows:
    """How `tokens` tokens divide among `count` requests.

    Row r begins at `starts[r]` and ends where the next begins. With no `starts`, each row is
    `width` long, and only its first `used[r]` entries mean anything if `used` is given.
    """

    count: int
    tokens: int
    starts: torch.Tensor | None = None
    width: int = 1
    used: torch.Tensor | None = None


@dataclass(slots=True)
class Ids:
    """Token ids. Legal: `0 <= id < high`, and what the engine puts there on purpose."""

    tensor: torch.Tensor
    high: int
    site: int = TOKEN_IDS
    placeholders: bool = False  # -1 stands for a missing draft, after a row's first token
    exempt_from: int | None = None  # multimodal sentinels begin here
    is_id: torch.Tensor | None = None  # false where the row holds an embedding, not an id


@dataclass(slots=True)
class KvGroup:
    """One KV cache group: its table of blocks by request, and its slot for each token.

    The table is the engine's whole buffer, not a slice: each distinct view costs a description.
    """

    table: torch.Tensor | None = None
    block_high: int = 0
    tokens_per_column: int = 1
    slots: torch.Tensor | None = None
    slot_high: int = INT64_MAX


@dataclass(slots=True)
class Launch:
    """All that one launch checks. Tensors are int32 or int64, and dense along their last axis.

    Ids and positions are repaired to 0, blocks to the null block 0, and slots to `pad_slot`.
    A token whose position was repaired in this step gets `pad_slot` too, and so does every token
    of a row whose table this launch repaired: their slots may belong to another request.
    """

    rows: Rows
    ids: Ids | None = None
    positions: torch.Tensor | None = None
    position_high: int = 0
    groups: Sequence[KvGroup] = ()
    seq_lens: torch.Tensor | None = None  # tokens per request: the table is checked this far
    table_rows: torch.Tensor | None = None  # each request's row in the tables, if not its own
    pad_row: int = -1  # what a bad entry of table_rows becomes; -1 leaves it, and skips the row
    pad_slot: int = -1  # also the least legal slot
    draft: bool = False  # a wrong draft is rejected later, so it flags no request


class BatchChecker:
    """Runs launches, and flags the requests that they repair.

    A flag is the step's number, written straight into host memory, and only on a hit. So a clean
    step copies and resets nothing, and the flags can be read once that step's output has arrived.
    """

    STEPS_KEPT = 512

    def __init__(self, counters: Counters, max_rows: int, max_tokens: int) -> None:
        from guard_telemetry.device import batch_twin

        self.counters = counters
        self.max_rows, self.max_tokens = max_rows, max_tokens
        device = counters.device
        self._on_cpu = device.type == "cpu"
        with torch.inference_mode(False):
            # [step, inputs or sampled ids, any row then each row]
            shape = (self.STEPS_KEPT, 2, max_rows + 1)
            pinned = device.type == "cuda"
            self.flags = torch.full(shape, -1, dtype=torch.int64, device="cpu", pin_memory=pinned)
            # For each token of the batch: the step, if its position was repaired in it.
            self.voided = torch.full((max_tokens,), -1, dtype=torch.int64, device=device)
        self._flags = self.flags.numpy()
        self._run = batch_twin.BatchTwin(self).run
        if counters.uses_kernel:
            self._use_kernel()

    def check(self, launch: Launch, step: int, drill_row: int = NO_DRILL) -> None:
        if launch.rows.count:
            self._validate(launch)
            self._run(launch, step, drill_row)

    def flagged_rows(self, step: int, sampled: bool) -> list[int]:
        """The rows whose inputs, or whose sampled ids, were repaired in `step`."""
        place = (step % self.STEPS_KEPT, int(sampled))
        if self._flags[(*place, 0)] != step:
            return []
        return [int(row) for row in (self._flags[place][1:] == step).nonzero()[0]]

    def _validate(self, launch: Launch) -> None:
        """The kernel sees only addresses, so a wrong tensor would send it out of bounds."""
        rows, ids = launch.rows, launch.ids
        count, tokens = rows.count, rows.tokens
        if count > self.max_rows and not launch.draft:
            raise ValueError(f"a batch of {count} requests is past {self.max_rows}")
        if tokens > self.max_tokens and (launch.positions is not None or launch.groups):
            raise ValueError(f"a batch of {tokens} tokens is past {self.max_tokens}")
        self._require("starts", rows.starts, count)
        self._require("used", rows.used, count)
        self._require("seq_lens", launch.seq_lens, count)
        self._require("table_rows", launch.table_rows, count)
        self._require("positions", launch.positions, tokens)
        if ids is not None:
            self._require("ids", ids.tensor, tokens)
            self._require("is_id", ids.is_id, tokens, (torch.bool,))
        for group in launch.groups:
            self._require("slots", group.slots, tokens)
            if (table := group.table) is None:
                continue
            if launch.seq_lens is None or group.tokens_per_column < 1:
                raise ValueError("a table needs seq_lens, and 1 or more tokens per column")
            is_dense = table.dim() == 2 and table.stride(1) == 1 and table.numel()
            if not is_dense or table.dtype not in _INDEX_DTYPES or table.is_cpu != self._on_cpu:
                raise self._unfit("table", table, "an int32 or int64 matrix with dense rows")

    def _require(
        self,
        name: str,
        tensor: torch.Tensor | None,
        entries: int,
        dtypes: tuple[torch.dtype, ...] = _INDEX_DTYPES,
    ) -> None:
        if tensor is not None and not (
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
            from guard_telemetry.device.batch_kernel import BatchKernel

            run = BatchKernel(self).run
            for _ in range(2):  # to compile its only variant, then to launch it as a step will
                run(Launch(Rows(count=1, tokens=0)), 0, NO_DRILL)
        except Exception as error:
            warn_of_twin(error)
        else:
            self._run = run
