"""What `check` accepts, and a tensor's layout in the form that the kernel walks."""

from __future__ import annotations

import operator

import torch

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1
SIGNED_RANGES = {
    dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)
}


def require_tensor(tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"check takes a torch tensor, not {type(tensor).__name__}")
    if tensor.dtype not in SIGNED_RANGES or tensor.layout is not torch.strided or tensor.is_meta:
        raise ValueError(
            "check takes a dense tensor of int8, int16, int32 or int64 that holds data, not a "
            f"{tensor.layout} one of {tensor.dtype} on {tensor.device}"
        )
    if not tensor.is_contiguous() and _overlaps(tensor):
        raise ValueError(
            f"check repairs in place, but entries of this tensor share memory (shape "
            f"{tuple(tensor.shape)}, strides {tensor.stride()}): check the tensor it is a view of"
        )
    return tensor


def legal_range(dtype: torch.dtype, low: int, high: int, fill: int) -> tuple[int, int, int]:
    """The least and the greatest legal value, both int64, and the fill."""
    try:
        low, last, fill = operator.index(low), operator.index(high) - 1, operator.index(fill)
    except TypeError:
        raise ValueError(
            f"low, high and fill must be integers, not {low!r}, {high!r} and {fill!r}"
        ) from None
    least, greatest = SIGNED_RANGES[dtype]
    if not least <= fill <= greatest:
        raise ValueError(f"fill={fill} does not fit {dtype}: use {least} to {greatest}")
    if low > INT64_MAX or last < INT64_MIN:
        return 1, 0, fill  # no int64 is legal
    return max(low, INT64_MIN), min(last, INT64_MAX), fill


def merged_dims(tensor: torch.Tensor) -> list[tuple[int, int]]:
    """(size, stride) of the fewest dimensions that visit the entries in row-major order."""
    dims: list[tuple[int, int]] = []
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if size == 1:
            continue
        if dims and dims[-1][1] == size * stride:
            size *= dims.pop()[0]
        dims.append((size, stride))
    return dims


def _overlaps(tensor: torch.Tensor) -> bool:
    dims = sorted(merged_dims(tensor), key=lambda dim: dim[1])
    reach = 0
    for size, stride in dims:
        if stride <= reach:
            return stride == 0 or _repeats_an_offset(dims)
        reach += (size - 1) * stride
    return False


def _repeats_an_offset(dims: list[tuple[int, int]]) -> bool:
    """Interleaved strides, which only as_strided makes, may or may not collide: try them all."""
    offsets = torch.zeros(1, dtype=torch.int64, device="cpu")
    for size, stride in dims:
        offsets = (offsets[:, None] + torch.arange(size, device="cpu") * stride).flatten()
    return len(offsets.unique()) < len(offsets)
