"""The drill: how a request is marked for it, and the one entry that it corrupts."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from guard_telemetry.engines.hooks import do_nothing
from guard_telemetry.sites import BLOCK_TABLE, DRILL_VALUE, ENGINE_SITES

if TYPE_CHECKING:
    import torch

    from guard_telemetry.device.launch import Launch, Logits

_MARK = re.compile(f"guard-drill-({'|'.join(ENGINE_SITES)})(?![a-z_])")


def drill_request_id(site: str, token: str) -> str:
    return f"guard-drill-{site}-{token}"


def drilled_site(request_id: str) -> str | None:
    mark = _MARK.search(request_id)
    return mark[1] if mark else None


def corrupt(launch: Launch, site: str, row: int) -> Callable[[], object] | None:
    """Corrupt `row`'s first entry at `site`, if this launch checks it.

    Gives the function to call after the check. A table outlives the step, so its true entry is
    put back then.
    """
    group = next((g for g in launch.groups if g.table is not None and g.site == BLOCK_TABLE), None)
    if site == "block_table" and group and group.table is not None:
        column = group.table[:, 0]
        at = _entry(None if group.gathered else launch.table_rows, row, row, column)
        true_entry = column.index_select(0, at)
        column.index_fill_(0, at, DRILL_VALUE)
        return lambda: column.index_copy_(0, at, true_entry)
    if (tensor := launch.tensor_at(site)) is None or not tensor.numel():
        return None
    if site == "logits_indices":
        at = _first_logit(launch.logit_ends, row, tensor)
    elif site == "seq_lens":
        at = _entry(None, row, row, tensor)
    else:
        at = _entry(launch.rows.starts, row, row * launch.rows.width, tensor)
    tensor.put_(at, tensor.new_full((1,), DRILL_VALUE))
    return do_nothing


def corrupt_logits(logits: Logits, rows: Iterable[int]) -> None:
    for row in rows:
        first_values = logits.tensor[:, 0]
        first_values.index_fill_(0, _first_logit(logits.ends, row, first_values), math.inf)


def _first_logit(ends: torch.Tensor | None, row: int, tensor: torch.Tensor) -> torch.Tensor:
    return _entry(ends if row else None, row - 1, row, tensor).clamp(max=len(tensor) - 1)


def _entry(source: torch.Tensor | None, at: int, default: int, like: torch.Tensor) -> torch.Tensor:
    """An index on the device, since reading it on the host would make the step wait."""
    import torch

    if source is None:
        return torch.full((1,), default, dtype=torch.int64, device=like.device)
    return source[at : at + 1].long()
