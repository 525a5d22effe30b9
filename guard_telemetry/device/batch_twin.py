"""The kernels' twin in plain torch. It reads no value on the host, except from a CPU."""

from __future__ import annotations

from functools import cached_property

import torch

from guard_telemetry import sites
from guard_telemetry.device import twin
from guard_telemetry.device.arguments import INT64_MAX
from guard_telemetry.device.counters import FLAGS_WORD
from guard_telemetry.device.hits_twin import Hits, check_logits
from guard_telemetry.device.launch import PLACEHOLDER_ID, Ids, KvGroup, KvLayout, Launch, Logits
from guard_telemetry.device.workspace import Workspace
from guard_telemetry.violations import NO_ROW, NO_STEP


class BatchTwin:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        workspace.counters.twin_flags = workspace.flags
        self.voided_step = -1  # on a CPU, no other step has a voided token

    def run(self, launch: Launch, layout: KvLayout, step: int, on: int, drill: bool) -> None:
        with torch.inference_mode():
            if step != NO_STEP:
                counters = self.workspace.counters
                counters.step_word.fill_(step)
                counters.buffer[FLAGS_WORD].fill_(self.workspace.flags_of(step).data_ptr())
            hits = Hits(self.workspace, launch.rows.count, step, drill, launch.draft)
            _Pass(self, launch, layout, step, hits).run(on)
            hits.flag()

    def run_logits(self, logits: Logits, step: int, drill: bool) -> None:
        with torch.inference_mode():
            check_logits(logits, Hits(self.workspace, logits.count, step, drill))

    def describe_again(self, layout: KvLayout) -> None:
        """The twin reads the groups themselves."""


class _Pass:
    def __init__(
        self, owner: BatchTwin, launch: Launch, layout: KvLayout, step: int, hits: Hits
    ) -> None:
        self._owner, self._launch, self._step, self._hits = owner, launch, step, hits
        self._groups, self._count, self._tokens = (
            layout.groups,
            launch.rows.count,
            launch.rows.tokens,
        )
        self._slots = [group.slots for group in layout]
        if launch.slots is not None:
            self._slots[:1] = [launch.slots] * bool(self._groups)
        self._voided = owner.workspace.voided[: self._tokens]
        self._lost: torch.Tensor | None = None  # the rows whose entry of table_rows was repaired
        self._is_shuffled: torch.Tensor | None = None  # whether the rows' starts were

    def run(self, on: int) -> None:
        launch, tokens = self._launch, self._tokens

        def is_on(site: int) -> bool:
            return bool(on >> site & 1)

        if launch.rows.starts is not None and not launch.draft and is_on(sites.SEQ_LENS):
            self._check_starts(launch.rows.starts[: self._count + 1])
        if launch.ids is not None and tokens and is_on(launch.ids.site):
            self._check_ids(launch.ids)
        if launch.positions is not None and tokens:
            positions, self._owner.voided_step = launch.positions[:tokens], -1
            if self._is_shuffled is not None:
                self._void(self._is_shuffled)
            moved = self._check_positions(positions) if is_on(sites.POSITIONS) else None
            if launch.exact_lengths and launch.seq_lens is not None and is_on(sites.SEQ_LENS):
                self._check_lengths(launch.seq_lens[: self._count], positions, moved)
        for group, slots in zip(self._groups, self._slots, strict=True):
            table = group.table if is_on(group.site) else None
            bad_rows = self._lost if table is None else self._check_table(group, table)
            if slots is not None and tokens:
                self._check_slots(group, slots[:tokens], bad_rows, is_on(sites.SLOT_MAPPING))
        if launch.logits_indices is not None and is_on(sites.LOGITS_INDICES):
            self._check_logits_indices(launch.logits_indices.view(-1))
        if launch.penalty_ids is not None and is_on(sites.PENALTY_IDS):
            self._check_penalty_ids(launch.penalty_ids[: self._count], launch.penalty_pad)

    @cached_property
    def _rows(self) -> torch.Tensor:
        return torch.arange(self._count, device=self._voided.device)

    @cached_property
    def _table_rows(self) -> torch.Tensor:
        given = self._launch.table_rows
        return self._rows if given is None else given[: self._count].long().clone()

    @cached_property
    def _spans(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Where each row's tokens begin and end."""
        rows = self._launch.rows
        if rows.starts is None:
            begin = self._rows * rows.width
            used = (
                rows.width if rows.used is None else rows.used[: rows.count].clamp(max=rows.width)
            )
            return begin, (begin + used).clamp(max=rows.tokens)
        starts = rows.starts[: rows.count + 1].long()
        end = torch.cat([starts[1:], starts.new_full((1,), rows.tokens)])[: rows.count]
        return starts[: rows.count].clamp(min=0), end.clamp(max=rows.tokens)

    @cached_property
    def _layout(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """For each token: its row, whether it is in use, and whether it is the row's first."""
        (begin, end), at = self._spans, torch.arange(self._tokens, device=self._voided.device)
        row = (torch.searchsorted(begin, at, right=True) - 1).clamp(min=0)
        return row, (begin[row] <= at) & (at < end[row]), at == begin[row]

    def _unless_padding(self, bad: torch.Tensor) -> torch.Tensor:
        slots = self._slots[0] if self._launch.draft and self._slots else None
        return bad if slots is None else bad & (slots[: self._tokens] != self._launch.pad_slot)

    def _held(self, group: KvGroup, height: int) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Each request's count of blocks, and whether it has one."""
        if group.held_at is None or self._launch.held is None:
            return None
        known = ~twin.outside(self._table_rows, 0, height - 1)
        return self._launch.held.view(-1)[group.held_at + self._table_rows * known] * known, known

    def _check_starts(self, starts: torch.Tensor) -> None:
        at, values = torch.arange(len(starts), device=starts.device), starts.long()
        low, last = values.roll(1) * (at > 0), self._tokens * (at > 0)
        bad = (values < low) | (values > last)
        if twin.is_surely_none(bad):
            return
        workspace, bad = self._owner.workspace, bad & (bad.cumsum(0) == 1)
        twin.record(workspace.counters, sites.SEQ_LENS, bad, values, low, last, self._step)
        self._is_shuffled = bad.any().view(1)
        slots = self._is_shuffled.long() << sites.SEQ_LENS
        twin.flag(workspace.flags_of(self._step), NO_ROW, self._step, slots)
        starts.copy_(torch.where(self._is_shuffled, at * self._tokens // self._count, values))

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
        self._hits.record(ids.site, self._unless_padding(bad), values, 0, ids.high - 1, row)
        values.masked_fill_(bad, 0)

    def _check_positions(self, values: torch.Tensor) -> torch.Tensor | None:
        """Repair the positions, and give the rows that needed it."""
        last = self._launch.position_high - 1
        if twin.is_surely_clean(values, 0, last):
            return None
        row, live, _ = self._layout
        bad = live & twin.outside(values, 0, last)
        counts = self._unless_padding(bad)
        self._hits.record(sites.POSITIONS, counts, values, 0, last, row)
        values.masked_fill_(bad, 0)
        self._void(bad)
        return self._hits.rows_of(counts, row)

    def _check_lengths(
        self, lengths: torch.Tensor, positions: torch.Tensor, moved: torch.Tensor | None
    ) -> None:
        begin, end = self._spans
        shortest = longest = positions[(end - 1).clamp(min=0)].long() + 1
        if moved is not None:  # a repaired position says nothing of the length
            shortest = torch.where(moved, end - begin, shortest)
            longest = longest.masked_fill(moved, INT64_MAX)
        for group in self._groups:
            if group.spans and group.table is not None:
                height, columns = group.table.shape
                room = torch.full_like(begin, columns)
                if held := self._held(group, height):
                    room = torch.where(held[1], held[0].clamp(max=columns), room)
                longest = longest.minimum(room * group.tokens_per_column)
        bad = (end > begin) & ((lengths < shortest) | (lengths > longest))
        if self._is_shuffled is not None:
            lengths.copy_(torch.where(self._is_shuffled, (end - begin).maximum(lengths), lengths))
            bad &= ~self._is_shuffled
        if twin.is_surely_none(bad):
            return
        self._hits.record(sites.SEQ_LENS, bad, lengths, shortest, longest, self._rows)
        lengths.copy_(torch.where(bad, shortest.minimum(longest), lengths))
        row, live, _ = self._layout
        self._void(live & bad[row])

    def _void(self, tokens: torch.Tensor) -> None:
        if self._owner.voided_step != self._step:
            self._owner.voided_step = self._step
            self._voided.fill_(-1)
        self._voided.masked_fill_(tokens, self._step)

    def _check_table(self, group: KvGroup, table: torch.Tensor) -> torch.Tensor | None:
        """Repair the table, and give the rows that needed it."""
        launch, last, per_column = self._launch, group.block_high - 1, group.tokens_per_column
        assert launch.seq_lens is not None
        height, columns = table.shape
        tokens = launch.seq_lens[: self._count].long().clamp(0, columns * per_column)
        reach = (tokens + (group.lookahead + per_column - 1)) // per_column
        if held := self._held(group, height):
            reach = reach.maximum(held[0])
        if table.is_cpu:
            table = table[:, : max(1, int(reach.max()))]
        own = self._rows if group.gathered else self._table_rows
        if twin.is_surely_clean(own, 0, height - 1) and twin.is_surely_clean(table[own], 0, last):
            return self._lost

        lost = twin.outside(own, 0, height - 1)
        skipped = lost if self._lost is None else lost | self._lost
        picked = own.masked_fill(lost, 0)
        column = torch.arange(table.shape[1], device=table.device)
        values = table[picked]
        bad = (column < reach[:, None]) & ~skipped[:, None] & twin.outside(values, 0, last)
        index = picked[:, None] * columns + column
        self._hits.record(group.site, bad, values, 0, last, self._rows[:, None], index)
        # Multiplied, not stored: several requests may have picked one row.
        table.scatter_reduce_(0, picked[:, None].expand_as(bad), (~bad).to(table.dtype), "prod")
        if launch.pad_row >= 0 and launch.table_rows is not None and not group.gathered:
            lost = lost if self._lost is None else lost & ~self._lost
            self._hits.record(group.site, lost, own, 0, height - 1, self._rows)
            launch.table_rows[: self._count].masked_fill_(lost, launch.pad_row)
            self._lost = skipped
        return bad.any(dim=1) if self._lost is None else bad.any(dim=1) | self._lost

    def _check_slots(
        self, group: KvGroup, values: torch.Tensor, bad_rows: torch.Tensor | None, is_on: bool
    ) -> None:
        pad, last = self._launch.pad_slot, group.slot_high - 1
        if self._is_shuffled is not None:
            values.masked_fill_(self._is_shuffled, pad)
        may_be_void = self._owner.voided_step == self._step
        if not may_be_void and bad_rows is None and twin.is_surely_clean(values, pad, last):
            return
        row, live, _ = self._layout
        void = torch.zeros_like(live) if bad_rows is None else bad_rows[row]
        if may_be_void:
            void |= self._voided == self._step
        bad = live & ~void & twin.outside(values, pad, last) & is_on
        self._hits.record(sites.SLOT_MAPPING, bad, values, pad, last, row)
        values.masked_fill_(bad | (live & void), pad)

    def _check_logits_indices(self, values: torch.Tensor) -> None:
        given, at = self._launch.logit_ends, torch.arange(len(values), device=values.device)
        ends = (self._rows + 1 if given is None else given[: self._count].long()).clamp(max=len(at))
        owner = torch.searchsorted(ends, at, right=True)
        row = owner.clamp(max=self._count - 1)
        begin, end = (edge[row] for edge in self._spans)
        bad = (owner < self._count) & (end > begin) & ((values < begin) | (values >= end))
        if len(at) and not twin.is_surely_none(bad):
            self._hits.record(sites.LOGITS_INDICES, bad, values, begin, end - 1, row)
            values.copy_(torch.where(bad, (end - ends[row] + at).maximum(begin), values))

    def _check_penalty_ids(self, values: torch.Tensor, pad: int) -> None:
        if values.numel() and not twin.is_surely_clean(values, 0, pad):
            bad = twin.outside(values, 0, pad)
            self._hits.record(sites.PENALTY_IDS, bad, values, 0, pad, self._rows[:, None])
            values.masked_fill_(bad, pad)
