"""The guards in vLLM's V1 model runner."""

from __future__ import annotations

from typing import Any

import torch

from guard_telemetry.device.batch import KvGroup, Launch, Rows
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import Batch
from guard_telemetry.engines.vllm import seams
from guard_telemetry.engines.vllm.runner import RunnerGuard
from guard_telemetry.sites import ENGINE_SITES


class RunnerV1Guard(RunnerGuard):
    name = "runner=v1"
    seam = seams.RUNNER_V1
    sites_by_hook = {  # noqa: RUF012
        "_prepare_inputs": ENGINE_SITES,
        "compute_slot_mapping": ("positions", "block_table"),
        "_get_slot_mappings": ("token_ids", "slot_mapping"),
        "_sample": ("sampled_ids",),
    }

    def missing(self) -> list[str]:
        if missing := self.seam.missing_from(self.runner):
            return missing
        if missing := seams.BATCH_V1.missing_from(self.runner.input_batch):
            return missing
        tables = self.runner.input_batch.block_table
        return seams.TABLES_V1.missing_from(tables) or [
            name for table in tables.block_tables[:1] for name in seams.TABLE_V1.missing_from(table)
        ]

    def hook_steps(self, hooks: Hooks) -> None:
        super().hook_steps(hooks)
        self._hooks, self._tables = hooks, None
        self._rows: Rows | None = None  # set while a real step is on its way to the model
        hooks.before(self.runner, "_prepare_inputs", self._begin)
        hooks.after(self.runner, "_get_slot_mappings", self._check_ids_and_slots)
        hooks.after(self.runner, "_sample", self._check_sampled)

    def hook_drafter(self, hooks: Hooks) -> None:
        drafter: Any = getattr(self.runner, "drafter", None)
        if not hasattr(drafter, "model"):
            return  # its proposals are checked as the next step's token ids
        if missing := seams.DRAFTER_V1.missing_from(drafter):
            self.skip_drafts(f"this drafter has no {', '.join(missing)}")
            return
        self.prepare_drafts(drafter, embeds_first=drafter.supports_mm_inputs)
        hooks.after(drafter, "_get_slot_mapping", self._check_draft)

    def _begin(self, scheduler_output: Any, *_: Any, **__: Any) -> None:
        batch = self.runner.input_batch
        if batch.block_table is not self._tables:  # the runner can build its batch anew
            self._tables = batch.block_table
            self._hooks.before(
                self._tables, "compute_slot_mapping", self._check_positions_and_tables
            )
        count = len(batch.req_ids)
        computed = batch.num_computed_tokens_cpu[:count].copy()
        is_prefill = computed < batch.num_prompt_tokens[:count]
        self.rank.begin_batch(Batch(list(batch.req_ids), computed, is_prefill))
        tokens = scheduler_output.total_num_scheduled_tokens
        self._rows = Rows(count, tokens, self.runner.query_start_loc.gpu)
        self._has_prefill = bool(is_prefill.any())

    def _check_positions_and_tables(
        self, num_reqs: int, query_start_loc: torch.Tensor, positions: torch.Tensor
    ) -> None:
        if self._rows is None:
            return
        shards = self.config.parallel_config.decode_context_parallel_size
        groups = [
            KvGroup(table.block_table.gpu, block_high, table.block_size * shards)
            for table, block_high in self._bounded_tables()
        ]
        self.rank.check(
            Launch(self._rows, None, positions, self.position_high, groups, self.runner.seq_lens)
        )

    def _check_ids_and_slots(self, *_: Any, **__: Any) -> None:
        rows, self._rows = self._rows, None
        if rows is None:
            return  # a dummy run
        has_drafts = self.config.speculative_config is not None
        ids = self.input_ids(self.runner.input_ids.gpu, has_drafts, self._has_prefill)
        if ids and self._has_prefill and self.config.model_config.enable_prompt_embeds:
            # The device's copy of this mask is refreshed only in steps that have such a row.
            ids.is_id = self.runner.is_token_ids.gpu if self._has_embeddings(rows) else None
        groups = [
            KvGroup(slots=table.slot_mapping.gpu, slot_high=block_high * table.block_size)
            for table, block_high in self._bounded_tables()
            if getattr(getattr(table, "slot_mapping_mode", None), "name", None) != "NONE"
        ]
        self.rank.check(Launch(rows, ids, groups=groups))

    def _check_sampled(self, output: Any, *_: Any, **__: Any) -> None:
        self.check_sampled(output.sampled_token_ids)

    def _check_draft(self, slots_by_layer: Any, num_tokens: int, *_: Any, **__: Any) -> None:
        drafter = self.runner.drafter
        # M-RoPE positions are not token indices, and a drafter that uses them has no others.
        positions = getattr(drafter, "positions", None)
        self.check_draft(drafter.input_ids[:num_tokens], positions, slots_by_layer)

    def _has_embeddings(self, rows: Rows) -> bool:
        return not self.runner.is_token_ids.np[: rows.tokens].all()

    def _bounded_tables(self) -> list[tuple[Any, int]]:
        if "block_table" in self.rank.inactive_sites and "slot_mapping" in self.rank.inactive_sites:
            return []
        blocks = self.runner.kv_cache_config.num_blocks
        tables = self.runner.input_batch.block_table.block_tables
        return [(table, blocks * seams.columns_per_block_v1(table)) for table in tables]
