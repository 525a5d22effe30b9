"""Bounds that only a loaded model's modules know. vLLM and SGLang name these parts alike."""

from __future__ import annotations

from typing import Any


def embedded_ids(model: Any) -> int:
    """Some models, such as Molmo, embed more ids than they can sample. 0 if it cannot be told."""
    rows = (
        int(getattr(module, "org_vocab_size", 0))
        for name, module in model.named_modules()
        if "embed_tokens" in name.split(".")
    )
    return max(rows, default=0)


def position_table_lengths(model: Any) -> list[int]:
    tables = (getattr(module, "cos_sin_cache", None) for module in model.modules())
    return [len(table) for table in tables if table is not None]
