"""The guards in vLLM's V1 model runner."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from guard_telemetry.device.launch import (
    NO_GROUPS,
    PLACEHOLDER_ID,
    WHOLE_ROW,
    KvGroup,
    KvLayout,
    Launch,
    Rows,
)
from guard_telemetry.engines.batches import Batch
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.vllm import checks, masks, model, seams
from guard_telemetry.engines.vllm.drafts import Drafts
from guard_telemetry.engines.vllm.runner import RunnerGuard
from guard_telemetry.engines.vllm.seeds import Seeds
from guard_telemetry.log import log

_ALL_LOGPROBS = -1


class RunnerV1Guard(RunnerGuard):
    name, part, drafters = "runner=v1", checks.RUNNER_V1, checks.DRAFTERS_V1

    def __init__(self, runner: Any, rank: Rank) -> None:
        super().__init__(runner, rank, getattr(runner, "drafter", None))
        self._hooked_tables = runner.input_batch.block_table
        self._tables = self._slots = NO_GROUPS
        self._logits_indices: torch.Tensor | None = None
        self._batch: Batch | None = None  # until its inputs have been checked
        self._seeds = Seeds(runner)
        self._scheduled_tokens: Sequence[int] = ()  # of the step that is still to be sampled
        # The rows of logits that masks have emptied: each request's last, and those of drafts.
        self._is_last_empty: torch.Tensor
        self._is_draft_empty: torch.Tensor

    def read_groups(self) -> None:
        """The runner keeps its counts of blocks on the host, so the reach is worked out here."""
        blocks, speculation = self.runner.kv_cache_config.num_blocks, self.config.speculative_config
        shards = self.config.parallel_config.decode_context_parallel_size
        drafts = speculation.num_speculative_tokens + 1 if speculation else 0
        kinds = map(seams.kind_of, self.runner.kv_cache_config.kv_cache_groups)
        tables, slots = [], []
        for table, kind in zip(
            self.runner.input_batch.block_table.block_tables,
            (kind for kind in kinds if kind != "ENCODER_ONLY_ATTENTION"),
            strict=False,
        ):
            buffer, block_high = table.block_table.gpu, blocks * seams.columns_per_block_v1(table)
            per_column, by_token = table.block_size * shards, kind in model.BLOCKS_BY_TOKEN
            lookahead = drafts if by_token and shards == 1 else WHOLE_ROW
            group = KvGroup(buffer, block_high, per_column, lookahead=lookahead)
            tables.append(replace(group, spans=by_token and self._has_room_for_context(group)))
            if kind != "MAMBA":
                slot_high = block_high * table.block_size
                slots.append(KvGroup(slots=table.slot_mapping.gpu, slot_high=slot_high))
        self._tables, self._slots = KvLayout(tables), KvLayout(slots)

    def read_draft_bounds(self) -> None:
        self.drafts = Drafts(self, self.drafter._draft_attn_layer_names)
        if self.drafter.supports_mm_inputs:
            log.warning(
                "bounds-guard site not active",
                rank=self.rank.index,
                site="draft",
                reason="this multimodal drafter embeds its ids before they can be checked",
            )

    def admit(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        for request in scheduler_output.scheduled_new_reqs:
            self._admit(request)

    def begin(self, scheduler_output: Any, num_scheduled_tokens: Any, *_: Any, **__: Any) -> None:
        batch = self.runner.input_batch
        if batch.block_table is not self._hooked_tables:  # the runner can build its batch anew
            self._hooked_tables = batch.block_table
            self.coverage.attach(checks.BEFORE_SLOTS_V1, self)
            if self._tables is not NO_GROUPS:
                self.read_groups()
        count = len(batch.req_ids)
        computed = batch.num_computed_tokens_cpu[:count].copy()
        is_prefill = computed < batch.num_prompt_tokens[:count]
        self._batch = Batch(list(batch.req_ids), computed, is_prefill, num_scheduled_tokens)
        self._scheduled_tokens = num_scheduled_tokens
        tokens = scheduler_output.total_num_scheduled_tokens
        self._begin(self._batch, Rows(count, tokens, self.runner.query_start_loc.gpu))

    def check_before_slots(
        self, num_reqs: int, query_start_loc: torch.Tensor, positions: torch.Tensor
    ) -> None:
        if self._batch and self._rows:
            launch = Launch(self._rows, None, positions, self._position_high(), self._tables)
            launch.seq_lens, launch.exact_lengths = self.runner.seq_lens, True
            self.rank.check(launch)

    def note_logits_indices(self, prepared: Any, *_: Any, **__: Any) -> None:
        indices, drafts, *_rest = prepared
        self._logits_indices, self._logit_count = indices, len(indices)
        self._logit_ends = None if drafts is None else drafts.cu_num_sampled_tokens

    def check_after_slots(self, *_: Any, **__: Any) -> None:
        batch, rows, self._batch = self._batch, self._rows, None
        if batch is None or rows is None:
            return  # a dummy run
        runner, live = self.runner, self.coverage.live
        ids = self._input_ids(runner.input_ids.gpu, batch) if "token_ids" in live else None
        if ids is not None:
            ids.placeholders = self.config.speculative_config is not None  # the runner clamps them
            if self.config.model_config.enable_prompt_embeds and any(batch.is_prefill):
                # The device's copy of this mask is refreshed only in steps that have such a row.
                all_are_ids = runner.is_token_ids.np[: rows.tokens].all()
                ids.is_id = None if all_are_ids else runner.is_token_ids.gpu
        launch = Launch(rows, ids, groups=self._slots)
        if "logits_indices" in live:
            launch.logits_indices, launch.logit_ends = self._logits_indices, self._logit_ends
        if "penalty_ids" in live and not runner.input_batch.sampling_metadata.no_penalties:
            prompts = runner.input_batch.sampling_metadata.prompt_token_ids
            if self.prompts_hold_other_ids:  # no fault, but the penalties would die of them
                prompts.clamp_(0, self.vocab_size)
            launch.penalty_ids, launch.penalty_pad = prompts, self.vocab_size
        self.rank.check(launch)

    def rewind_seeds(self, logits: Any, spec_decode_metadata: Any) -> None:
        if self.runner.input_batch.generators:
            drafts = spec_decode_metadata.num_draft_tokens if spec_decode_metadata else ()
            self._seeds.before_sampling(self._scheduled_tokens, drafts)

    def restore_seeds(self, *_: Any, **__: Any) -> None:
        self._seeds.after_step()

    def open_last_rows(self, logits: torch.Tensor, *_: Any, **__: Any) -> None:
        if self._masked_count:
            self._is_last_empty = masks.open_empty_rows(logits)

    def open_draft_rows(self, logits: torch.Tensor, *_: Any, **__: Any) -> None:
        if self._masked_count:
            self._is_draft_empty = masks.open_empty_rows(logits)

    def check_masks(self, output: Any, logits: torch.Tensor, spec_decode_metadata: Any) -> None:
        if not (count := self._masked_count):
            return
        has_no_token = self._is_last_empty
        if drafts := spec_decode_metadata:
            is_empty = has_no_token.new_zeros(len(logits))
            is_empty[drafts.bonus_logits_indices] = self._is_last_empty
            is_empty[drafts.target_logits_indices] = self._is_draft_empty
            starts = torch.nn.functional.pad(drafts.cu_num_sampled_tokens[:-1], (1, 0))
            usable, later = (
                masks.rows_before_empty(is_empty, starts),
                output.sampled_token_ids[:, 1:],
            )
            columns = torch.arange(1, later.shape[1] + 1, device=later.device)
            later.masked_fill_(columns >= usable[:, None], PLACEHOLDER_ID)
            has_no_token = usable == 0
        self._check_masks(has_no_token & ~self.runner.discard_request_mask.gpu[:count])

    def show_nans(self, output: Any, logits: torch.Tensor, *_: Any, **__: Any) -> None:
        """This runner counts them in the logits themselves, once it has sampled."""
        if (was_nan := self._was_nan) is not None:
            self._was_nan = None
            logits.masked_fill_(was_nan, math.nan)

    def check_before_logprobs(
        self, result: Any, logits: Any, sampling: Any, *_: Any, **__: Any
    ) -> None:
        if sampling.max_num_logprobs not in (None, _ALL_LOGPROBS) or sampling.logprob_token_ids:
            self._check_sampled(result[0][:, None])

    def check_verified(self, *args: Any) -> None:
        self._check_sampled(args[-1])

    def check_sampled(self, output: Any, *_: Any, **__: Any) -> None:
        self._check_sampled(output.sampled_token_ids)
        self._end_step()

    def check_draft(self, slots_by_layer: Any, num_tokens: int, *_: Any, **__: Any) -> None:
        assert self.drafts is not None
        # M-RoPE positions are not token indices, and a drafter that uses them has no others.
        positions = getattr(self.drafter, "positions", None)
        self.drafts.check(self.drafter.input_ids, num_tokens, positions, slots_by_layer)
