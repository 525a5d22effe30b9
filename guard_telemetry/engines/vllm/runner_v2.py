"""The guards in vLLM's V2 model runner."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import torch

from guard_telemetry.device.batch import KvGroup, Launch, Rows
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import Batch
from guard_telemetry.engines.vllm import seams
from guard_telemetry.engines.vllm.runner import RunnerGuard
from guard_telemetry.sites import ENGINE_SITES


class RunnerV2Guard(RunnerGuard):
    name = "runner=v2"
    seam = seams.RUNNER_V2
    sites_by_hook = {  # noqa: RUF012
        "prepare_inputs": ENGINE_SITES,  # the other hooks check the batch that this one saw
        "prepare_attn": ("slot_mapping", "block_table"),
        "sample": ("sampled_ids",),
    }

    def missing(self) -> list[str]:
        if missing := self.seam.missing_from(self.runner):
            return missing
        fields = {field.name for field in dataclasses.fields(seams.BATCH_V2.load())}
        missing = [f"InputBatch.{name}" for name in seams.BATCH_V2.fields if name not in fields]
        return missing + seams.TABLES_V2.missing_from(self.runner.block_tables)

    def hook_steps(self, hooks: Hooks) -> None:
        super().hook_steps(hooks)
        if getattr(self.runner, "pcp_manager", None) is not None:
            reason = "prefill context parallelism lays them out by rank"
            self.rank.deactivate(["slot_mapping", "block_table", "sampled_ids"], reason)
        self._batch: Any = None  # of the real step in progress; a dummy run makes its own
        hooks.after(self.runner, "prepare_inputs", self._check_inputs)
        if "block_table" not in self.rank.inactive_sites:
            hooks.after(self.runner, "prepare_attn", self._check_attention)
        if "sampled_ids" not in self.rank.inactive_sites:
            hooks.after(self.runner, "sample", self._check_sampled)

    def hook_drafter(self, hooks: Hooks) -> None:
        drafter = self.runner.speculator
        if not hasattr(drafter, "model"):
            return  # its proposals are checked as the next step's token ids
        missing = seams.DRAFTER_V2.missing_from(drafter)
        if missing or not hasattr(drafter, "_run_model"):
            self.skip_drafts(f"this drafter has no {', '.join(missing) or '_run_model()'}")
            return
        self.prepare_drafts(drafter)
        self._draft_parameters = list(inspect.signature(drafter._run_model).parameters)
        hooks.before(drafter, "_run_model", self._check_draft)

    def _check_inputs(self, batch: Any, *_: Any, **__: Any) -> None:
        self._batch = batch
        self._rows = Rows(batch.num_reqs, batch.num_tokens, batch.query_start_loc)
        is_prefill = batch.is_prefilling_np
        self.rank.begin_batch(Batch(batch.req_ids, batch.num_computed_tokens_np, is_prefill))
        ids = self.input_ids(batch.input_ids, batch.num_draft_tokens > 0, bool(is_prefill.any()))
        # Slots, the drafter's too, are computed from these tables and not from the gathered ones.
        groups = self._groups([table.gpu for table in self.runner.block_tables.block_tables])
        positions = (batch.positions, self.position_high)
        self.rank.check(
            Launch(self._rows, ids, *positions, groups, batch.seq_lens, batch.idx_mapping)
        )

    def _check_attention(self, result: Any, input_batch: Any, *_: Any, **__: Any) -> None:
        if input_batch is self._batch:
            groups = self._groups(self.runner.block_tables.input_block_tables, slots=result[1])
            self.rank.check(Launch(self._rows, groups=groups, seq_lens=input_batch.seq_lens))

    def _check_sampled(
        self, result: Any, hidden_states: Any, input_batch: Any, *_: Any, **__: Any
    ) -> None:
        if input_batch is self._batch:
            output, num_sampled, *_rest = result
            self.check_sampled(output.sampled_token_ids, used=num_sampled)

    def _check_draft(self, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(self._draft_parameters, args, strict=False)) | kwargs
        if "input_ids" in given:
            ids, positions = given["input_ids"], given["positions"]
        else:
            buffers = self.runner.speculator.input_buffers
            ids, positions = buffers.input_ids[: given["num_tokens"]], buffers.positions
        self.check_draft(ids, positions, given.get("slot_mappings"))

    def _groups(
        self, tables: Sequence[torch.Tensor], slots: torch.Tensor | None = None
    ) -> list[KvGroup]:
        if "block_table" in self.rank.inactive_sites:
            return []
        layout, groups = self.runner.block_tables, []
        for group, (table, block_size) in enumerate(zip(tables, layout.block_sizes, strict=True)):
            # Read at every step: the cache can grow after warm-up.
            blocks = seams.block_count(self.runner.kv_cache_config, group)
            split = seams.columns_per_block(layout, group)
            per_column = block_size // split * layout.cp_size
            group_slots = None if slots is None else slots[group]
            groups.append(
                KvGroup(table, blocks * split, per_column, group_slots, blocks * block_size)
            )
        return groups
