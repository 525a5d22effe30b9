"""Finds the rows of processed logits in which a request's masks have left no token to sample."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import pad


def has_masks(params: Any) -> bool:
    return params is not None and bool(
        params.allowed_token_ids
        or params._bad_words_token_ids
        or params.min_tokens
        or params.structured_outputs
    )


def open_empty_rows(logits: torch.Tensor) -> torch.Tensor:
    """Say which rows are empty, and allow token 0 in them: their softmax would be NaN."""
    is_empty = logits.amax(dim=1).isneginf()
    logits[:, 0].masked_fill_(is_empty, 0)
    return is_empty


def rows_before_empty(is_empty: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """How far it is from each request's first row to the next empty row, which may be another's.

    Only an empty first row is a hit. A later one follows drafts, which may be rejected or may end
    the request, so the sample is cut before it. If the request gets there, the next step hits.
    """
    seen = is_empty.cumsum(0)
    return torch.searchsorted(seen, pad(seen, (1, 0))[starts], right=True) - starts
