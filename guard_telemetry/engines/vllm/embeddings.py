"""Which requests hold embeddings or a broken sound, whose NaN is their client's own error."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch

REMEMBERED_ITEMS = 1024


class ClientEmbeddings:
    def __init__(self, model_config: Any) -> None:
        multimodal = model_config.multimodal_config
        # Without it, a field of that name is the output of the model's own processor.
        self._takes_items = bool(multimodal and multimodal.enable_mm_embeds)
        self._items: deque[str] = deque(maxlen=REMEMBERED_ITEMS)

    def are_in(self, request: Any) -> bool:
        items = [self._is_embedding(item) for item in request.mm_features or ()]
        return request.prompt_embeds is not None or any(items)

    def _is_embedding(self, item: Any) -> bool:
        # An item that lies in a cached prefix comes without its data.
        if item.modality == "prompt_embeds" or item.identifier in self._items:
            return True
        data = item.data or {}
        is_sent = self._takes_items and f"{item.modality}_embeds" in data
        # Unlike a picture, a sound file can hold NaN.
        if is_sent or (item.modality == "audio" and not all(map(_is_finite, data.values()))):
            self._items.append(item.identifier)
            return True
        return False


def _is_finite(field: Any) -> bool:
    """One on the device is not waited for."""
    is_on_host = torch.is_tensor(field.data) and field.data.is_cpu
    return not is_on_host or bool(field.data.isfinite().all())
