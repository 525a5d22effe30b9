"""The batch kernel's twin in plain torch. It reads no value on the host, except from a CPU."""

from __future__ import annotations

from functools import cached_property

import torch

from guard_telemetry import sites
from guard_telemetry.device import twin
from guard_telemetry.device.batch import (
    NO_DRILL,
    PLACEHOLDER_ID,
    BatchChecker,
    Ids,
    KvGroup,
    Launch,
)
from guard_telemetry.violations import DRAFT_ROW, NO_STEP


class BatchTwin:
    def __init__(self, checker: BatchChecker) -> None:
        self.checker = checker
        self.voided_step = -1  # on a CPU, no other step has a voided token
        # Flags gather here, since torch cannot write host memory from a device but by a copy.
        self.staged_flags = torch.full_like(checker.flags[0], -1, device=checker.counters.device)

    def run(self, launch: Launch, step: int, drill_row: int) -> None:
        with torch.inference_mode():
            if step != NO_STEP:
                self.checker.counters.step_word.fill_(step)
            _Pass(self, launch, step, drill_row).run()


class _Pass:
    def __init__(self, owner: BatchTwin, launch: Launch, step: int, drill_row: int) -> None:
        self._owner, self._launch, self._step, self._drill_row = owner, launch, step, drill_row
        self._counters = owner.checker.counters
        self._tokens = launch.rows.tokens
        self._row_hits: torch.Tensor | None = None
        self._lost: torch.Tensor | None = None  # the rows whose entry of table_rows was repaired

    def run(self) -> None:
        launch = self._launch
        if launch.ids is not None and self._tokens:
            self._check_ids(launch.ids)
        if launch.positions is not None and self._tokens:
            self._check_positions(launch.positions[: self._tokens])
        for group in launch.groups:
            table = group.table
            bad_rows = self._lost if table is None else self._check_table(group, table)
            if group.slots is not None and self._tokens:
                self._check_slots(group, group.slots[: self._tokens], bad_rows)
        if self._row_hits is not None and not launch.draft:
            self._flag(self._row_hits > 0)

    @cached_property
    def _rows(self) -> torch.Tensor:
        return torch.arange(self._launch.rows.count, device=self._counters.device)

    @cached_property
    def _layout(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each token: its row, whether it is in use, and whether it is the row's first."""
        rows = self._launch.rows
        at = torch.arange(self._tokens, device=self._counters.device)
        if rows.starts is None:
            row, offset = at // rows.width, at % rows.width
            live = row < rows.count
            row = row.clamp(max=rows.count - 1)
            return row, live if rows.used is None else live & (offset < rows.used[row]), offset == 0
        starts = rows.starts[: rows.count + 1].long()
        row = torch.searchsorted(starts, at, right=True) - 1
        live = (row >= 0) & (row < rows.count)
        row = row.clamp(0, rows.count - 1)
        return row, live, at == starts[row]

    def _check_ids(self, ids: Ids) -> None:
        values = ids.tensor.view(-1)[: self._tokens]
        if twin.is_surely_clean(values, 0, ids.high - 1):
            return
        row, live, is_first = self._layout
        bad = live & twin.outside(values, 0, ids.high - 1)
        if ids.placeholders:
            bad &= is_first | (values != PLACEHOLDER_ID)
        if ids.exempt_from is not None:
            bad &= values.long() < ids.exempt_from
        if ids.is_id is not None:
            bad &= ids.is_id[: self._tokens]
        self._record(ids.site, bad, values, 0, ids.high - 1, row)
        values.masked_fill_(bad, 0)

    def _check_positions(self, values: torch.Tensor) -> None:
        last = self._launch.position_high - 1
        if twin.is_surely_clean(values, 0, last):
            self._owner.voided_step = -1
            return
        row, live, _ = self._layout
        bad = live & twin.outside(values, 0, last)
        self._record(sites.POSITIONS, bad, values, 0, last, row)
        values.masked_fill_(bad, 0)
        self._owner.checker.voided[: self._tokens] = torch.where(bad, self._step, -1)
        self._owner.voided_step = self._step

    def _check_table(self, group: KvGroup, table: torch.Tensor) -> torch.Tensor | None:
        """Repair the table, and give the rows that needed it."""
        launch, count, last = self._launch, self._launch.rows.count, group.block_high - 1
        assert launch.seq_lens is not None
        height, columns = table.shape
        seq_lens = launch.seq_lens[:count]
        if table.is_cpu:
            table = table[:, : max(1, -(-int(seq_lens.max()) // group.tokens_per_column))]
        table_rows = self._rows if launch.table_rows is None else launch.table_rows[:count]
        if twin.is_surely_clean(table_rows, 0, height - 1) and twin.is_surely_clean(
            table[:count] if launch.table_rows is None else table.index_select(0, table_rows),
            0,
            last,
        ):
            return self._lost

        lost = twin.outside(table_rows, 0, height - 1)
        skipped = lost if self._lost is None else lost | self._lost
        picked = table_rows.long().masked_fill(lost, 0)
        column = torch.arange(table.shape[1], device=table.device)
        values = table[picked]
        in_use = (column * group.tokens_per_column < seq_lens[:, None]) & ~skipped[:, None]
        bad = in_use & twin.outside(values, 0, last)
        index = picked[:, None] * columns + column
        self._record(sites.BLOCK_TABLE, bad, values, 0, last, self._rows[:, None], index)
        # Multiplied, not stored: several requests may have picked one row.
        table.scatter_reduce_(0, picked[:, None].expand_as(bad), (~bad).to(table.dtype), "prod")
        if launch.pad_row < 0 or launch.table_rows is None:
            return bad.any(dim=1)
        lost = lost if self._lost is None else lost & ~self._lost
        self._record(sites.BLOCK_TABLE, lost, table_rows, 0, height - 1, self._rows)
        table_rows.masked_fill_(lost, launch.pad_row)
        self._lost = skipped
        return bad.any(dim=1) | skipped

    def _check_slots(
        self, group: KvGroup, values: torch.Tensor, bad_rows: torch.Tensor | None
    ) -> None:
        pad, last = self._launch.pad_slot, group.slot_high - 1
        may_be_void = self._owner.voided_step == self._step
        if not may_be_void and bad_rows is None and twin.is_surely_clean(values, pad, last):
            return
        row, live, _ = self._layout
        void = torch.zeros_like(live) if bad_rows is None else bad_rows[row]
        if may_be_void:
            void |= self._owner.checker.voided[: self._tokens] == self._step
        bad = live & ~void & twin.outside(values, pad, last)
        self._record(sites.SLOT_MAPPING, bad, values, pad, last, row)
        values.masked_fill_(bad | (live & void), pad)

    def _record(
        self,
        site: int,
        bad: torch.Tensor,
        values: torch.Tensor,
        low: int,
        last: int,
        row: torch.Tensor,
        indices: torch.Tensor | None = None,
    ) -> None:
        parts = {site: bad}
        if self._drill_row != NO_DRILL:
            drilled = row == self._drill_row
            parts = {site: bad & ~drilled, site + sites.DRILL_OFFSET: bad & drilled}
        owner = DRAFT_ROW if self._launch.draft else row
        for slot, part in parts.items():
            twin.record(self._counters, slot, part, values, low, last, self._step, owner, indices)
        if self._row_hits is None:
            self._row_hits = torch.zeros_like(self._rows)
        self._row_hits.index_add_(0, row.expand_as(bad).reshape(-1), bad.reshape(-1).long())

    def _flag(self, flagged: torch.Tensor) -> None:
        ids, flags = self._launch.ids, self._owner.checker.flags
        sampled = int(ids is not None and ids.site == sites.SAMPLED_IDS)
        staged = self._owner.staged_flags[sampled]
        staged[1 : len(flagged) + 1].masked_fill_(flagged, self._step)
        staged[:1].masked_fill_(flagged.any(), self._step)
        flags[self._step % len(flags), sampled].copy_(staged, non_blocking=True)
