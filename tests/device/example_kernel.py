"""The example of docs/kernels.md."""

import torch
import triton
import triton.language as tl

import guard_telemetry as gt
from guard_telemetry.kernels import guarded, site


@triton.jit
def lookup_kernel(out, table, ids, count, table_size, lookup_site, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = at < count
    rows = tl.load(ids + at, mask=live)
    rows = guarded(lookup_site, rows, at, live, low=0, high=table_size, fill=0)
    tl.store(out + at, tl.load(table + rows, mask=live), mask=live)


def lookup(table, ids):
    out = torch.empty(len(ids), dtype=table.dtype, device=table.device)
    grid = (triton.cdiv(len(ids), 128),)
    with gt.step():
        lookup_kernel[grid](out, table, ids, len(ids), len(table), site("lookup", ids.device), 128)
    return out
