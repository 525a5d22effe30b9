"""What the guards of vLLM's two model runners have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch

from guard_telemetry import sites
from guard_telemetry.device.batch import Ids, KvGroup, Launch, Rows
from guard_telemetry.engines.hooks import Hooks, Seam
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.vllm import model
from guard_telemetry.log import log

DRAFT_TOKENS_PER_PROGRAM = 512


class RunnerGuard:
    name: ClassVar[str]
    seam: ClassVar[Seam]
    sites_by_hook: ClassVar[Mapping[str, Sequence[str]]]  # what is lost if that hook fails

    def __init__(self, runner: Any, rank: Rank) -> None:
        self.runner, self.rank = runner, rank
        self.config = runner.vllm_config

    def missing(self) -> list[str]:
        """The seams that this runner lacks."""
        raise NotImplementedError

    def read_model(self) -> None:
        self.vocab_size: int = self.config.model_config.get_vocab_size()
        self._id_high = model.input_id_high(self.config.model_config, self.runner.get_model())
        self._has_sentinels = model.has_placeholders_past_vocabulary(self.runner.get_model())

    def hook_steps(self, hooks: Hooks) -> None:
        from vllm.distributed import get_pp_group

        if not get_pp_group().is_first_rank:
            self.rank.deactivate(["token_ids"], "only the first pipeline stage embeds tokens")
        if not self._id_high:
            self.rank.deactivate(["token_ids"], "the model has no vocabulary")
        if not get_pp_group().is_last_rank:
            self.rank.deactivate(["sampled_ids"], "only the last pipeline stage samples")
        if self.config.model_config.runner_type == "pooling":
            self.rank.deactivate(["sampled_ids"], "a pooling model samples nothing")
        if not self.runner.kv_cache_config.kv_cache_groups:
            self.rank.deactivate(["slot_mapping", "block_table"], "the model has no KV cache")

    def hook_drafter(self, hooks: Hooks) -> None:
        """Called before warm-up, so that the checks become part of the drafter's graphs."""
        raise NotImplementedError

    @property
    def position_high(self) -> int:
        return int(self.config.model_config.max_model_len)  # vLLM may lower it after the start

    def input_ids(self, tensor: torch.Tensor, has_drafts: bool, has_prefill: bool) -> Ids | None:
        if "token_ids" in self.rank.inactive_sites:
            return None
        exempt_from = self._id_high if self._has_sentinels and has_prefill else None
        return Ids(tensor, self._id_high, placeholders=has_drafts, exempt_from=exempt_from)

    def check_sampled(self, sampled: torch.Tensor, used: torch.Tensor | None = None) -> None:
        """Rows are padded with -1, or else hold garbage past `used`."""
        assert self.rank.batch is not None
        count, width = len(self.rank.batch.request_ids), sampled.shape[1]
        if len(sampled) < count or not sampled.is_contiguous():
            raise ValueError(f"sampled ids of shape {tuple(sampled.shape)} for {count} requests")
        ids = Ids(sampled, self.vocab_size, sites.SAMPLED_IDS, placeholders=used is None)
        self.rank.check(Launch(Rows(count, count * width, width=width, used=used), ids))

    def prepare_drafts(self, drafter: Any, embeds_first: bool = False) -> None:
        self._draft_position_high = model.draft_position_high(drafter)
        # A drafter may read the target's embedding or its own, and mask with an id past both.
        own_high = model.input_id_high(drafter.draft_model_config, drafter.model)
        mask_id = getattr(drafter, "parallel_drafting_token_id", None) or 0
        self._draft_vocab_size = max(self._id_high, own_high, mask_id + 1)
        masks_sentinels = self._has_sentinels and getattr(drafter, "supports_mm_inputs", False)
        self._draft_exempt_from = self._draft_vocab_size if masks_sentinels else None
        if embeds_first:
            self.skip_drafts("this multimodal drafter embeds its ids before they can be checked")

    def skip_drafts(self, reason: str) -> None:
        log.warning(
            "bounds-guard site not active", rank=self.rank.index, site="draft", reason=reason
        )

    def check_draft(
        self, ids: torch.Tensor, positions: torch.Tensor | None, slots_by_layer: Any
    ) -> None:
        """A -1 is padding to the rejection sampler, but here it would reach the embedding."""
        tokens, width = len(ids), DRAFT_TOKENS_PER_PROGRAM
        slots = {t.data_ptr(): t for t in (slots_by_layer or {}).values() if len(t) >= tokens}
        launch = Launch(
            Rows(-(-tokens // width), tokens, width=width),
            Ids(ids, self._draft_vocab_size, exempt_from=self._draft_exempt_from),
            positions if positions is not None and positions.dim() == 1 else None,
            self._draft_position_high,
            [KvGroup(slots=tensor) for tensor in slots.values()],
            draft=True,
        )
        self.rank.check(launch)
