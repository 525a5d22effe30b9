"""Which requests hold embeddings from their client, whose NaN is that client's own error."""

from __future__ import annotations

from collections import deque
from typing import Any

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
        if item.modality == "prompt_embeds" or not self._takes_items:
            return bool(item.modality == "prompt_embeds")
        # An item that lies in a cached prefix comes without its data.
        if item.identifier in self._items:
            return True
        if is_embedding := f"{item.modality}_embeds" in (item.data or ()):
            self._items.append(item.identifier)
        return is_embedding
