"""The check before each pass of a draft model, which becomes part of the drafter's graphs."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch

from guard_telemetry.device.launch import NO_GROUPS, Ids, KvGroup, KvLayout, Launch, Rows
from guard_telemetry.device.plan import whole_buffer
from guard_telemetry.engines import modules
from guard_telemetry.engines.vllm import model

MAX_LAYOUTS = 64


class Drafts:
    def __init__(self, guard: Any, layer_names: Collection[str]) -> None:
        self._rank, self._runner, drafter = guard.rank, guard.runner, guard.drafter
        config, target = drafter.draft_model_config, guard.config.model_config
        # A draft may run past the context, but not past its own table of positions.
        trained = model.trained_tokens(config)
        rows = modules.position_rows(drafter.model, trained)
        self._position_high = rows or max(trained, config.max_model_len)
        # A drafter may read the target's embedding or its own, and mask with an id past both.
        self._id_high = max(
            model.input_id_high(target, guard.model),
            model.input_id_high(config, drafter.model),
            (getattr(drafter, "parallel_drafting_token_id", None) or 0) + 1,
        )
        has_sentinels = model.has_placeholders_past_vocabulary(guard.model)
        masks_sentinels = has_sentinels and getattr(drafter, "supports_mm_inputs", False)
        self._exempt_from = self._id_high if masks_sentinels else None
        self._layer_names = layer_names
        self._layouts: dict[tuple[int, ...], KvLayout] = {}  # by the addresses of their slots
        self.read_slot_bounds()

    def read_slot_bounds(self) -> None:
        """Call it again when the cache has changed its size."""
        config = self._runner.kv_cache_config
        # One layer stands for its group: all of them are given the same slots.
        self._slot_highs = {
            min(ours): model.block_count(config, group) * model.block_tokens(group)
            for group in config.kv_cache_groups
            if (ours := set(group.layer_names).intersection(self._layer_names))
            and model.has_slots(group)
        }
        for layout in self._layouts.values():
            pairs = zip(layout, self._slot_highs.values(), strict=True)
            groups = [KvGroup(slots=group.slots, slot_high=high) for group, high in pairs]
            self._rank.checker.replace_groups(layout, groups)

    def check(
        self,
        ids: torch.Tensor,
        tokens: int,
        positions: torch.Tensor | None,
        slots_by_layer: Mapping[str, torch.Tensor] | None,
    ) -> None:
        """A -1 is padding to the rejection sampler, but here it would reach the embedding."""
        launch = Launch(
            Rows.of_draft(tokens),
            Ids(ids, self._id_high, exempt_from=self._exempt_from),
            positions if positions is not None and positions.dim() == 1 else None,
            self._position_high,
            self._layout_of(slots_by_layer, tokens) if slots_by_layer else NO_GROUPS,
            draft=True,
        )
        self._rank.check(launch)

    def _layout_of(self, slots_by_layer: Mapping[str, torch.Tensor], tokens: int) -> KvLayout:
        addresses = []
        for name in self._slot_highs:
            if (slots := slots_by_layer.get(name)) is None or slots.numel() < tokens:
                return NO_GROUPS
            addresses.append(slots.data_ptr())
        if (layout := self._layouts.get(key := tuple(addresses))) is None:
            layout = KvLayout(
                [
                    KvGroup(slots=whole_buffer(slots_by_layer[name]), slot_high=high)
                    for name, high in self._slot_highs.items()
                ]
            )
            if len(self._layouts) < MAX_LAYOUTS:  # else they are made anew for each pass
                self._layouts[key] = layout
        return layout
