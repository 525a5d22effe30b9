"""How the twin counts a launch's hits and flags their requests, and its check of logits."""

from __future__ import annotations

import torch

from guard_telemetry import sites
from guard_telemetry.device import twin
from guard_telemetry.device.launch import REPAIRED_LOGIT, Logits
from guard_telemetry.device.workspace import Workspace
from guard_telemetry.violations import DRAFT_ROW


class Hits:
    def __init__(
        self, workspace: Workspace, count: int, step: int, drill: bool, draft: bool = False
    ) -> None:
        self._workspace, self._count, self._step = workspace, count, step
        self._drill, self._draft = drill, draft
        self._slots_by_row: torch.Tensor | None = None

    def record(
        self,
        site: int,
        bad: torch.Tensor,
        values: torch.Tensor,
        low: torch.Tensor | int,
        last: torch.Tensor | int,
        row: torch.Tensor,
        indices: torch.Tensor | None = None,
        drilled: torch.Tensor | None = None,
    ) -> None:
        parts = {site: bad}
        if self._drill:
            drilled = values == sites.DRILL_VALUE if drilled is None else drilled
            parts = {site: bad & ~drilled, site + sites.DRILL_OFFSET: bad & drilled}
        counters, owner = self._workspace.counters, DRAFT_ROW if self._draft else row
        for slot, part in parts.items():
            twin.record(counters, slot, part, values, low, last, self._step, owner, indices)
            found = self.rows_of(part, row).long() << slot
            self._slots_by_row = found if self._slots_by_row is None else found | self._slots_by_row

    def rows_of(self, bad: torch.Tensor, row: torch.Tensor) -> torch.Tensor:
        counts = row.new_zeros(self._count)
        return counts.index_add_(0, row.expand_as(bad).reshape(-1), bad.reshape(-1).long()) > 0

    def flag(self) -> None:
        if self._slots_by_row is not None and not self._draft:
            twin.flag(self._workspace.flags_of(self._step), 0, self._step, self._slots_by_row)


def check_logits(logits: Logits, hits: Hits) -> None:
    values = logits.tensor
    greatest = values.amax(dim=1)  # NaN if any is
    bad = ~greatest.isfinite()
    if twin.is_surely_none(bad):
        return
    row = torch.arange(len(values), device=values.device)
    if logits.ends is not None:
        row = torch.searchsorted(logits.ends[: logits.count].long(), row, right=True)
    bad &= row < logits.count
    finite = values.isfinite()
    offends = bad[:, None] & ~finite & ~(values.isneginf() & finite.any(dim=1, keepdim=True))
    offenders, first = offends.sum(dim=1), offends.to(torch.uint8).argmax(dim=1)
    drilled = (offenders == 1) & (first == 0)
    row = row.clamp(max=logits.count - 1)
    if logits.has_embeddings is not None:
        is_clients = bad & (logits.has_embeddings[row] != 0)
        hits.record(sites.EMBEDDINGS, is_clients, offenders, 0, 0, row, first, drilled)
        bad = bad & ~is_clients
    hits.record(sites.LOGITS, bad, offenders, 0, 0, row, first, drilled)
    values.masked_fill_(offends, REPAIRED_LOGIT)
    hits.flag()
