"""Turns a launch into the arguments of the batch kernel, and logits into those of theirs."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from guard_telemetry.device import batch_kernel as kernel
from guard_telemetry.device.launch import (
    NO_GROUPS,
    REPAIRED_LOGIT,
    KvGroup,
    KvLayout,
    Launch,
    Logits,
    Rows,
)
from guard_telemetry.device.launcher import Launcher
from guard_telemetry.device.logits_kernel import BLOCK_LOGITS, logits_kernel
from guard_telemetry.violations import NO_STEP

if TYPE_CHECKING:
    from guard_telemetry.device.workspace import Workspace

_INT64 = torch.int64
_STEP_ARGUMENTS = 4


class BatchKernels:
    def __init__(self, workspace: Workspace) -> None:
        """Compiles each kernel's only variant: an engine may treat a later compile as fatal."""
        self.workspace = workspace
        self._counters = counters = workspace.counters
        self._buffer, self._flags = counters.buffer.data_ptr(), workspace.flags.data_ptr()
        self._voided, self._tallies = workspace.voided.data_ptr(), workspace.tallies.data_ptr()
        self._steps_kept, self._flag_bytes = len(workspace.flags), workspace.flags[0].nbytes
        self._launch_batch = Launcher(kernel.batch_kernel, counters).launch
        self._launch_logits = Launcher(logits_kernel, counters).launch
        self._float_formats = {
            dtype: _float_format(dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32)
        }
        self._captured: list[torch.Tensor] = []  # for good: a graph holds their addresses
        clean = Logits(torch.zeros(1, 1, dtype=torch.float32, device=counters.device), 1)
        for _ in range(2):  # to compile, then to launch as a step will
            self.run(Launch(Rows(count=1, tokens=0)), NO_GROUPS, NO_STEP, 0, False)
            self.run_logits(clean, NO_STEP, False)

    def run(self, launch: Launch, layout: KvLayout, step: int, sites: int, drill: bool) -> None:
        arguments, rows = self.arguments_of(launch, layout), launch.rows
        self.launch(arguments, rows.count, rows.tokens, step, sites | drill * kernel.DRILL)
        if step == NO_STEP and layout.description is not None and self._counters.is_capturing():
            self._captured.append(layout.description)  # the graph may outlive the layout

    def launch(self, arguments: list[int], count: int, tokens: int, step: int, sites: int) -> None:
        """The kernel's first four arguments are all that a step has to work out."""
        flags = self._flags + step % self._steps_kept * self._flag_bytes
        arguments[:_STEP_ARGUMENTS] = flags, step, sites, tokens
        self._launch_batch(count, 1, arguments)

    def arguments_of(self, launch: Launch, layout: KvLayout) -> list[int]:
        rows, ids, groups = launch.rows, launch.ids, layout.groups
        starts, indices, penalty_ids = rows.starts, launch.logits_indices, launch.penalty_ids
        description = slots = 0
        if groups:
            words = self._describe(layout) if layout.description is None else layout.description
            description = words.data_ptr()
            slots = address(groups[0].slots if launch.slots is None else launch.slots)
        return [
            *(0, 0, 0, 0, self._buffer, self._voided),
            launch.draft * kernel.DRAFT
            | launch.exact_lengths * kernel.EXACT_LENGTHS
            | (ids is not None and ids.placeholders) * kernel.PLACEHOLDERS,
            *((0, 0) if starts is None else (address(starts), starts.numel())),
            *(rows.width, address(rows.used)),
            *(
                (0, 0, 0, 0, 0)
                if ids is None
                else (
                    address(ids.tensor),
                    ids.site,
                    ids.high,
                    ids.exempt_from or 0,
                    address(ids.is_id),
                )
            ),
            *(address(launch.positions), launch.position_high),
            *(description, len(groups), slots),
            *(address(launch.seq_lens), address(launch.table_rows), address(launch.held)),
            *((0, 0) if indices is None else (address(indices), indices.numel())),
            address(launch.logit_ends),
            *((0, 0) if penalty_ids is None else (address(penalty_ids), penalty_ids.shape[1])),
            *(launch.penalty_pad, launch.pad_row, launch.pad_slot, kernel.BLOCK_TOKENS),
        ]

    @staticmethod
    def place_of(name: str) -> tuple[int, int]:
        """Where a tensor's address stands among those arguments, and its size if that does too."""
        names = kernel.batch_kernel.arg_names
        return names.index(name), names.index("logit_count") if name == "logits_indices" else 0

    def run_logits(self, logits: Logits, step: int, drill: bool) -> None:
        tensor = logits.tensor
        (height, width), (row_stride, _) = tensor.shape, tensor.stride()
        value_bytes, infinity, repaired = self._float_formats[tensor.dtype]
        arguments = (
            self._buffer,
            self._flags + step % self._steps_kept * self._flag_bytes,
            self._tallies,
            step,
            int(drill),
            tensor.data_ptr(),
            row_stride * value_bytes,
            width,
            int(value_bytes == 2),
            infinity,
            repaired,
            0 if logits.ends is None else address(logits.ends),
            logits.count,
            address(logits.has_embeddings),
            BLOCK_LOGITS,
        )
        self._launch_logits(height, -(-width // BLOCK_LOGITS), arguments)

    def describe_again(self, layout: KvLayout) -> None:
        if layout.description is not None:
            _write(layout.description, layout)

    def _describe(self, layout: KvLayout) -> torch.Tensor:
        size = len(layout.groups) * kernel.GROUP_WORDS
        with torch.inference_mode(False):
            words = torch.empty(size, dtype=_INT64, device=self._counters.device)
        _write(words, layout)
        if self._counters.is_capturing():  # it is written only when the graph runs
            self._captured.append(words)
        else:
            layout.description = words
        return words


def address(tensor: torch.Tensor | None) -> int:
    """With the lowest bit set for int64, and 0 for no tensor."""
    return 0 if tensor is None else tensor.data_ptr() | (tensor.dtype is _INT64)


def _write(description: torch.Tensor, layout: KvLayout) -> None:
    """Word by word, which needs no pinned memory, waits for nothing, and can be captured."""
    words = (word for group in layout for word in _words_of(group))
    for place, word in zip(description, words, strict=True):
        place.fill_(word)


def _words_of(group: KvGroup) -> tuple[int, ...]:
    table = group.table
    return (
        *((0, 0, 0, 0) if table is None else (address(table), *table.shape, table.stride(0))),
        *(group.tokens_per_column, group.block_high, group.lookahead),
        -1 if table is None or group.held_at is None else group.held_at,
        *(int(group.gathered), int(group.spans and table is not None), group.site),
        *(address(group.slots), group.slot_high),
    )


def _float_format(dtype: torch.dtype) -> tuple[int, int, int]:
    """The bytes of a value, and the bits of +inf and of a repaired logit."""
    values = torch.tensor([torch.inf, REPAIRED_LOGIT], dtype=dtype, device="cpu")
    infinity, repaired = values.view(torch.int16 if dtype.itemsize == 2 else torch.int32).tolist()
    return dtype.itemsize, infinity, repaired
