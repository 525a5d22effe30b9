"""The guards in vLLM's V2 model runner."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch

from guard_telemetry import sites
from guard_telemetry.device.launch import NO_GROUPS, WHOLE_ROW, KvGroup, KvLayout, Launch, Rows
from guard_telemetry.device.plan import Plan, whole_buffer
from guard_telemetry.engines.batches import Batch
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.vllm import checks, listed_ids, masks, model, seams
from guard_telemetry.engines.vllm.drafts import MAX_LAYOUTS, Drafts
from guard_telemetry.engines.vllm.runner import RunnerGuard

_NO_LOGPROBS = (None, -1)
_SAMPLES_FROM = sites.site_bits(("logits", "logits_indices"))


class RunnerV2Guard(RunnerGuard):
    name, part, drafters = "runner=v2", checks.RUNNER_V2, checks.DRAFTERS_V2

    def __init__(self, runner: Any, rank: Rank) -> None:
        super().__init__(runner, rank, runner.speculator)
        self._batch: Any = None  # of the real step in progress; a dummy run makes its own
        self._read_from: tuple[Any, int] | None = None  # the tables, and the size of the cache
        self._sources = self._sources_and_lists = self._gathered = NO_GROUPS
        self._lists: list[KvGroup] = []
        self._listing: set[str] = set()  # the requests that have entries in those lists
        self._verified_rows = 0
        # For each part of the batch that was sampled: its requests' indices, and its empty rows.
        self._empty_rows: list[tuple[Any, torch.Tensor]] = []
        self._plans: dict[tuple[object, ...], tuple[Plan, Plan]] = {}

    @property
    def sampler(self) -> Any:
        """None where the model brings a sampler of another kind."""
        sampler = self.runner.sampler
        return sampler if isinstance(sampler, seams.SAMPLER_V2.load()) else None

    def read_groups(self) -> None:
        tables, config = self.runner.block_tables, self.runner.kv_cache_config
        drafts = getattr(self.drafter, "draft_attn_layer_names", ())
        sources, gathered = [], []
        for n, group in enumerate(config.kv_cache_groups):
            kind, split = seams.kind_of(group), seams.columns_per_block(tables, n)
            blocks, table = model.block_count(config, group), tables.block_tables[n].gpu
            has_slots = tables._slot_mapping_enabled[n] and model.has_slots(group)
            by_token = has_slots and kind in model.BLOCKS_BY_TOKEN
            per_column = tables.block_sizes[n] // split * tables.cp_size if by_token else WHOLE_ROW
            is_targets = not seams.lives_on_host(group) and set(group.layer_names) - set(drafts)
            source = KvGroup(table, blocks * split, per_column, held_at=n * len(table))
            spans = by_token and bool(is_targets) and self._has_room_for_context(source)
            sources.append(dataclasses.replace(source, spans=spans))
            gathered.append(
                dataclasses.replace(
                    source,
                    table=tables.input_block_tables[n],
                    gathered=True,
                    slots=tables.slot_mappings[n] if has_slots else None,
                    slot_high=blocks * tables.block_sizes[n],
                )
            )
        self._sources, self._gathered = KvLayout(sources), KvLayout(gathered)
        self._sources_and_lists = KvLayout([*sources, *self._lists])
        self._read_from, self._plans = (tables, config.num_blocks), {}
        self._slots_address = tables.slot_mappings.data_ptr()
        if self.drafts:
            self.drafts.read_slot_bounds()

    def read_id_lists(self) -> None:
        for state in seams.sampler_states(self.sampler) if self.sampler else ():
            if isinstance(state, seams.BIAS_V2.load()):
                tables = [state.allowed_token_ids, state.logit_bias_token_ids, state.stop_token_ids]
            else:
                is_ours = isinstance(state, seams.BAD_WORDS_V2.load())
                tables = [state.bad_word_token_ids] if is_ours else []
            self._lists += [
                KvGroup(table.gpu, self.vocab_size, lookahead=WHOLE_ROW, site=sites.PENALTY_IDS)
                for table in tables
            ]
        self._sources_and_lists = KvLayout([*self._sources, *self._lists])

    def read_draft_bounds(self) -> None:
        self.drafts = Drafts(self, self.drafter.draft_attn_layer_names)
        self._draft_parameters = list(inspect.signature(self.drafter._run_model).parameters)

    def admit(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        if self._listing:
            self._listing -= scheduler_output.finished_req_ids
        for request in scheduler_output.scheduled_new_reqs:
            self._admit(request, () if self.prompts_hold_other_ids else request.prefill_token_ids)
            if listed_ids.has_lists(request.sampling_params):
                self._listing.add(request.req_id)

    def check_inputs(self, inputs: Any, *_: Any, **__: Any) -> None:
        runner, count = self.runner, inputs.num_reqs
        tables, read_from = runner.block_tables, self._read_from
        # The cache can change its size after warm-up.
        if read_from and read_from != (tables, runner.kv_cache_config.num_blocks):
            self.read_groups()
        self._batch, self._verified_rows = inputs, 0
        batch = Batch(
            inputs.req_ids,
            inputs.num_computed_tokens_np,
            inputs.is_prefilling_np,
            inputs.num_scheduled_tokens,
        )
        self._begin(batch, rows := Rows(count, inputs.num_tokens))
        fresh = [inputs.idx_mapping, tables.num_blocks.gpu] if read_from else [inputs.idx_mapping]
        if self.coverage.sites & _SAMPLES_FROM:
            fresh.append(inputs.logits_indices)
            self._logit_count, self._logit_ends = inputs.logits_indices.numel(), None
            if inputs.num_draft_tokens or self._logit_count != count:
                fresh.append(ends := inputs.cu_num_logits[1:])
                self._logit_ends = ends
        # The runner refills the same buffers in each step.
        layout = (
            inputs.query_start_loc.data_ptr(),
            inputs.input_ids.data_ptr(),
            inputs.positions.data_ptr(),
            inputs.seq_lens.data_ptr(),
            len(fresh),
            not self._listing,
            self._has_sentinels and any(batch.is_prefill),
            self.config.model_config.max_model_len,
        )
        if (plans := self._plans.get(layout)) is None:
            plans = self._plan(inputs, batch, len(fresh))
            if len(self._plans) < MAX_LAYOUTS:
                self._plans[layout] = plans
        self._attention_plan = plans[1]
        self.rank.repeat(plans[0], count, rows.tokens, *fresh)

    def check_attention(self, result: Any, inputs: Any, *_: Any, **__: Any) -> None:
        if inputs is self._batch and (rows := self._rows):
            if result[1].data_ptr() != self._slots_address:
                raise ValueError("the step's slots are not in the runner's own buffer")
            held = self.runner.block_tables.num_blocks.gpu
            self.rank.repeat(
                self._attention_plan, rows.count, rows.tokens, inputs.idx_mapping, held
            )

    def open_rows(
        self,
        processed: torch.Tensor,
        logits: Any,
        expanded_idx_mapping: Any,
        idx_mapping: Any,
        idx_mapping_np: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        if self._masked_count:
            self._empty_rows.append((idx_mapping_np, masks.open_empty_rows(processed)))

    def cut_drafts(
        self, sampled: Any, used: torch.Tensor, logits: Any, cu_num_logits: torch.Tensor, *_: Any
    ) -> None:
        if self._masked_count:
            indices, is_empty = self._empty_rows.pop()
            usable = masks.rows_before_empty(is_empty, cu_num_logits[:-1])
            used.copy_(used.minimum(usable.clamp(min=1)))
            self._empty_rows.append((indices, usable == 0))

    def check_masks(self, result: Any, hidden_states: Any, inputs: Any, *_: Any, **__: Any) -> None:
        if not (count := self._masked_count):
            return
        parts, self._empty_rows, is_sampled = self._empty_rows, [], result[1] > 0
        if parts and len(parts[0][0]) == count:
            has_no_token = parts[0][1]
        else:  # it was verified in parts, or this rank has sampled only its share
            has_no_token = torch.zeros_like(is_sampled)
            row_of = {index: row for row, index in enumerate(inputs.idx_mapping_np)}
            for indices, is_empty in parts:
                has_no_token[self.rank.checker.to_device([row_of[i] for i in indices])] = is_empty
        self._check_masks(has_no_token & is_sampled)

    def show_nans(self, result: Any, *_: Any, **__: Any) -> None:
        """vLLM has counted in the repaired logits."""
        was_nan, self._was_nan = self._was_nan, None
        if was_nan is not None and result[0].num_nans is not None:
            result[0].num_nans.add_(was_nan.sum(dim=1))

    def check_before_logprobs(self, result: Any, *_: Any, **options: Any) -> None:
        if options.get("return_logprobs") and self._is_whole_batch(len(result[0])):
            self._check_sampled(result[0][:, None])

    def check_verified(self, sampled: torch.Tensor, used: torch.Tensor, *args: Any) -> None:
        """A batch with very many drafts is verified in parts."""
        if args[-1] in _NO_LOGPROBS or not self._rows or self._is_sharded():
            return
        part = slice(self._verified_rows, self._verified_rows + len(sampled))
        self._verified_rows = part.stop
        if len(sampled) == self._rows.count:
            self._check_sampled(sampled, used)
            return
        all_sampled = sampled.new_zeros((self._rows.count, sampled.shape[1]))
        all_used = used.new_zeros(self._rows.count)
        all_sampled[part], all_used[part] = sampled, used
        self._check_sampled(all_sampled, all_used)
        sampled.copy_(all_sampled[part])

    def check_sampled(
        self, result: Any, hidden_states: Any, inputs: Any, *_: Any, **__: Any
    ) -> None:
        if inputs is self._batch:
            self._check_sampled(result[0].sampled_token_ids, result[1])
            self._end_step()

    def check_draft(self, *args: Any, **kwargs: Any) -> None:
        assert self.drafts is not None
        given = dict(zip(self._draft_parameters, args, strict=False), **kwargs)
        if "input_ids" in given:
            ids, positions = given["input_ids"], given["positions"]
            tokens = ids.shape[0]
        else:
            buffers, tokens = self.drafter.input_buffers, given["num_tokens"]
            ids, positions = buffers.input_ids, buffers.positions
        self.drafts.check(ids, tokens, positions, given.get("slot_mappings"))

    def _plan(self, inputs: Any, batch: Batch, fresh_count: int) -> tuple[Plan, Plan]:
        """The launches before vLLM computes slots, and after."""
        checker, of_tables = self.rank.checker, ["table_rows", "held"]
        starts, ids, positions, seq_lens = map(
            whole_buffer,
            (inputs.query_start_loc, inputs.input_ids, inputs.positions, inputs.seq_lens),
        )
        limits = self.config.scheduler_config
        rows = Rows(
            min(limits.max_num_seqs, len(seq_lens)),
            min(limits.max_num_batched_tokens, len(ids)),
            starts,
        )
        # Slots, the drafter's too, are computed from these tables and not from the gathered ones.
        sources = self._sources_and_lists if self._listing else self._sources
        # This runner would embed a draft of -1 as it is, so no id is a placeholder.
        before = Launch(
            rows, self._input_ids(ids, batch), positions, self._position_high(), sources
        )
        before.seq_lens, before.exact_lengths = seq_lens, True
        fresh = [*of_tables[: 2 if self._read_from else 1], "logits_indices", "logit_ends"]
        after = Launch(rows, groups=self._gathered, seq_lens=seq_lens)
        return Plan(checker, before, fresh[:fresh_count]), Plan(checker, after, of_tables)

    def _is_whole_batch(self, rows: int) -> bool:
        return self._rows is not None and rows == self._rows.count and not self._is_sharded()

    def _is_sharded(self) -> bool:
        return self.runner.batch_sharder is not None
