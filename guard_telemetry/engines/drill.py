"""The drill: how a request is marked for it, and the one entry that it corrupts."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

from guard_telemetry.sites import ENGINE_SITES

if TYPE_CHECKING:
    import torch

    from guard_telemetry.device.batch import Launch

DRILL_VALUE = -7777  # illegal at every site, and no engine's sentinel
_MARK = re.compile(f"guard-drill-({'|'.join(ENGINE_SITES)})")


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
    tensor = _tensor_at(launch, site)
    if tensor is None:
        return None
    import torch

    def entry(source: torch.Tensor | None, default: int) -> torch.Tensor:
        if source is None:
            return torch.full((1,), default, device=tensor.device)
        return source[row : row + 1].long()

    if site != "block_table":
        first = entry(launch.rows.starts, row * launch.rows.width)
        tensor.view(-1).index_fill_(0, first, DRILL_VALUE)
        return lambda: None
    column, table_row = tensor[:, 0], entry(launch.table_rows, row)
    true_entry = column.index_select(0, table_row)
    column.index_fill_(0, table_row, DRILL_VALUE)
    return lambda: column.index_copy_(0, table_row, true_entry)


def _tensor_at(launch: Launch, site: str) -> torch.Tensor | None:
    if site == "positions":
        return launch.positions
    if site in ("token_ids", "sampled_ids"):
        return launch.ids.tensor if launch.ids and ENGINE_SITES[launch.ids.site] == site else None
    tensors = (group.table if site == "block_table" else group.slots for group in launch.groups)
    return next((tensor for tensor in tensors if tensor is not None), None)
