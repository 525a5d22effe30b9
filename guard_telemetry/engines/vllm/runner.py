"""What the guards of vLLM's two model runners have in common. checks.py names their hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from guard_telemetry import sites
from guard_telemetry.device.arguments import INT64_MAX, INT64_MIN
from guard_telemetry.device.launch import Ids, KvGroup, Launch, Logits, Rows
from guard_telemetry.device.plan import Plan
from guard_telemetry.engines.batches import Batch
from guard_telemetry.engines.checks import Part
from guard_telemetry.engines.coverage import REMEDY
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.vllm import listed_ids, masks, model, seams
from guard_telemetry.engines.vllm.drafts import Drafts
from guard_telemetry.engines.vllm.embeddings import ClientEmbeddings


class RunnerGuard:
    name: ClassVar[str]
    part: ClassVar[Part]
    drafters: ClassVar[Part]

    def __init__(self, runner: Any, rank: Rank, drafter: Any) -> None:
        from vllm.distributed import get_pp_group

        self.runner, self.rank, self.coverage = runner, rank, rank.coverage
        # The proposals of a drafter with no model are checked as the next step's token ids.
        self.drafter: Any = drafter if hasattr(drafter, "model") else None
        self.config, self.stage = runner.vllm_config, get_pp_group()
        self.vocab_size: int = self.config.model_config.get_vocab_size()
        self.scheduler_step = 0
        self.drafts: Drafts | None = None
        self._id_high, self._has_sentinels = 0, False
        self._position_rows = INT64_MAX
        self._sampled_plans: dict[tuple[int, bool], Plan] = {}
        self._dropped: dict[str, int] = {}  # request: an id that it listed past the vocabulary
        self._rows: Rows | None = None  # of the real step on its way; a dummy run has none
        # How many rows of logits the step is still to compute, and where each request's end.
        self._logit_count = 0
        self._logit_ends: torch.Tensor | None = None
        self.counts_nans = self.takes_embeddings = False
        self._was_nan: torch.Tensor | None = None  # in the step's logits, if vLLM counts them
        self._with_masks: set[str] = set()
        self._with_embeddings: set[str] = set()
        self._masked_count = 0  # the step's requests, if its masks are still to be checked

    @property
    def model(self) -> Any:
        return self.runner.get_model()

    @property
    def prompts_hold_other_ids(self) -> bool:
        """Whether a healthy prompt may hold ids that the model cannot sample."""
        config = self.config.model_config
        return (
            config.is_multimodal_model
            or config.enable_prompt_embeds
            or self._id_high > self.vocab_size
        )

    def read_id_bounds(self) -> None:
        self._id_high = model.input_id_high(self.config.model_config, self.model)
        self._has_sentinels = model.has_placeholders_past_vocabulary(self.model)

    def read_position_bound(self) -> None:
        self._position_rows = model.long_context_rows(self.config.model_config, self.model)

    def read_nan_setting(self) -> None:
        """VLLM_RAISE_ON_LOGIT_NANS implies it."""
        self.counts_nans = seams.ENVS.load().VLLM_COMPUTE_NANS_IN_LOGITS

    def read_embedding_settings(self) -> None:
        config = self.config.model_config
        self._embeddings = ClientEmbeddings(config)
        self.takes_embeddings = bool(config.enable_prompt_embeds or config.multimodal_config)

    def note_masks(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        if self._with_masks:
            self._with_masks -= scheduler_output.finished_req_ids
        for request in scheduler_output.scheduled_new_reqs:
            if masks.has_masks(request.sampling_params):
                self._with_masks.add(request.req_id)

    def note_embeddings(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        if self._with_embeddings:
            self._with_embeddings -= scheduler_output.finished_req_ids
        for request in scheduler_output.scheduled_new_reqs:
            if self._embeddings.are_in(request):
                self._with_embeddings.add(request.req_id)

    def check_logits(self, logits: torch.Tensor | None, *_: Any, **__: Any) -> None:
        """A model also computes logits for a prompt's logprobs, but only after those it samples."""
        if (
            self._logit_count
            and self._rows
            and (logits is None or logits.shape[0] == self._logit_count)
        ):
            self._logit_count = 0
            if logits is not None:
                self._was_nan = logits.isnan() if self.counts_nans else None
                self.rank.check_logits(Logits(logits, self._rows.count, self._logit_ends))

    def _admit(self, request: Any, prompt: Sequence[int] = ()) -> None:
        if (bad := listed_ids.drop_bad_ids(request, self.vocab_size, prompt)) is not None:
            self._dropped[request.req_id] = max(INT64_MIN, min(bad, INT64_MAX))

    def _begin(self, batch: Batch, rows: Rows) -> None:
        if self._rows and "sampled_ids" not in self.coverage.live:  # whose hook ends a step
            self._end_step()
        self._rows, batch.scheduler_step = rows, self.scheduler_step
        names = batch.request_ids
        if self._with_embeddings and not self._with_embeddings.isdisjoint(names):
            batch.has_embeddings = [name in self._with_embeddings for name in names]
        self.rank.begin_batch(batch)
        is_masked = (self._with_masks and not self._with_masks.isdisjoint(names)) or (
            batch.drills and "masks" in batch.drills.values()
        )
        self._masked_count = rows.count if is_masked and "masks" in self.coverage.live else 0
        if self._dropped or (batch.drills and "penalty_ids" in batch.drills.values()):
            self._count_dropped_ids(batch)

    def _count_dropped_ids(self, batch: Batch) -> None:
        """They never reached the device, but only a hit there is counted and flags its request."""
        dropped, self._dropped, count = self._dropped, {}, len(batch.request_ids)
        ids = torch.zeros(count, dtype=torch.int64, device=self.rank.device)
        for row, name in enumerate(batch.request_ids):
            if name in dropped:
                ids[row].fill_(dropped[name])
        self.rank.check(Launch(Rows(count, count), Ids(ids, self.vocab_size, sites.PENALTY_IDS)))

    def _check_masks(self, has_no_token: torch.Tensor) -> None:
        count, self._masked_count = self._masked_count, 0
        self.rank.check(Launch(Rows(count, count), Ids(has_no_token.long(), 1, sites.MASKS)))

    def _position_high(self) -> int:
        configured: int = self.config.model_config.max_model_len  # vLLM may lower it later
        return min(configured, self._position_rows)

    def _has_room_for_context(self, group: KvGroup) -> bool:
        """Some caches of an attention kind are a ring of a few blocks."""
        assert group.table is not None
        return group.table.shape[1] * group.tokens_per_column >= self._position_high()

    def _input_ids(self, tensor: torch.Tensor, batch: Batch) -> Ids:
        exempt_from = self._id_high if self._has_sentinels and any(batch.is_prefill) else None
        return Ids(tensor, self._id_high, exempt_from=exempt_from)

    def _check_sampled(self, sampled: torch.Tensor, used: torch.Tensor | None = None) -> None:
        """Rows are padded with -1, or else hold garbage past `used`."""
        if self._rows is None:
            return
        count, width = self._rows.count, sampled.shape[1]
        if (plan := self._sampled_plans.get((width, used is None))) is None:
            checker, fresh = self.rank.checker, ["ids"] if used is None else ["ids", "used"]
            rows = Rows(checker.max_rows, checker.max_rows * width, None, width)
            ids = Ids(
                sampled.new_empty(0), self.vocab_size, sites.SAMPLED_IDS, placeholders=used is None
            )
            plan = self._sampled_plans[width, used is None] = Plan(
                checker, Launch(rows, ids), fresh
            )
        if used is None:
            self.rank.repeat(plan, count, count * width, sampled)
        else:
            self.rank.repeat(plan, count, count * width, sampled, used)

    def _end_step(self) -> None:
        if self._logit_count and self._rows:
            reason = f"this model's logits do not come from compute_logits(). {REMEDY}"
            self.coverage.lose(["logits", "embeddings"], reason)
        self._rows = None
