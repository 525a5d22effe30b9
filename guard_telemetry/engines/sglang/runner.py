"""The guards in SGLang's model runner: one launch before a forward pass, and one after sampling."""

from __future__ import annotations

from typing import Any

import torch

from guard_telemetry import sites
from guard_telemetry.device.batch import Ids, KvGroup, Launch, Rows
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import Batch, Rank
from guard_telemetry.engines.sglang import drafts, model, seams
from guard_telemetry.engines.sglang.table import PAD_ROW, PAD_SLOT
from guard_telemetry.log import log

MAX_DRAFT_TOKENS = 64
BEAM = "(beam)"  # rows that follow the requests' own
KV_SITES = ("slot_mapping", "block_table")
SITES_BY_HOOK = {
    "forward": ("token_ids", "positions", *KV_SITES),
    "init_new": ("token_ids", "positions", *KV_SITES),
    "sample": ("sampled_ids",),
    "forward_batch_generation": ("sampled_ids",),
}


class RunnerGuard:
    def __init__(self, scheduler: Any, rank: Rank) -> None:
        self._scheduler, self._rank = scheduler, rank
        self._runner = scheduler.tp_worker.model_runner
        self._config = self._runner.model_config
        self._id_high = model.input_id_high(self._runner)
        self._batches: list[Batch] | None = None  # of the step in progress
        self._decoding = 0
        self._staged: Any = None  # the verify batch that is checked already
        self.forwards = 0
        # The device has passed it once the inputs of every launched step are checked.
        self.inputs_checked = torch.get_device_module(rank.device).Event()
        # False where the request cannot be stopped for us: SGLang then has to see the id itself.
        self.repairs_sampled = True

    def prepare(self, hooks: Hooks) -> None:
        """Called before graph capture, so that a drafter's checks become part of its graphs."""
        rows = len(self._runner.req_to_token_pool.req_to_token)
        # A prompt past the budget is admitted alone, and decoding requests may be mixed in.
        prefill = model.setting_group("schedule").max_prefill_tokens + self._config.context_len
        self._rank.prepare(rows, prefill + rows * MAX_DRAFT_TOKENS)
        for runner in drafts.draft_runners(self._scheduler):
            drafts.DraftGuard(runner, self._rank, self._id_high, hooks)

    def hook_steps(self, hooks: Hooks) -> None:
        scheduler, rank, parallel = self._scheduler, self._rank, model.setting_group("parallel")
        if parallel.pp_rank > 0:
            rank.deactivate(["token_ids"], "only the first pipeline stage embeds tokens")
        if parallel.pp_rank < parallel.pp_size - 1:
            rank.deactivate(["sampled_ids"], "only the last pipeline stage samples")
        if not scheduler.is_generation:
            rank.deactivate(["sampled_ids"], "an embedding model samples nothing")
        if getattr(scheduler, "uocr_runtime", None) is not None:
            rank.deactivate(["positions", *KV_SITES], "this model keeps a KV window of its own")
        if reason := model.why_kv_is_unknown(scheduler):
            rank.deactivate(KV_SITES, reason)
        if reason := drafts.why_drafts_are_unchecked(scheduler):
            log.warning(
                "bounds-guard site not active", rank=rank.index, site="draft", reason=reason
            )

        self._off = frozenset(rank.inactive_sites)
        self._position_high = self._config.context_len
        hooks.before(self._runner, "forward", self._before_forward)
        if "sampled_ids" not in self._off:
            hooks.after(self._runner, "sample", self._check_sampled)
        if not scheduler.spec_algorithm.is_none():
            # Drafts are verified past the end of the context, and the table has room for them.
            self._position_high = scheduler.req_to_token_pool.req_to_token.shape[1]
            hooks.after(seams.FORWARD_BATCH.load(), "init_new", self._before_staging)
            if "sampled_ids" not in self._off:
                hooks.after(
                    scheduler.model_worker, "forward_batch_generation", self._check_accepted
                )

    def begin_step(self, decoding: int) -> list[Batch]:
        """Gives the list that the step's batches will be in. Its last `decoding` rows decode."""
        self._batches, self._decoding = [], decoding
        return self._batches

    def end_step(self) -> None:
        self._batches = self._staged = None

    def _before_forward(self, forward_batch: Any, *_: Any, **__: Any) -> None:
        self.forwards += 1
        if forward_batch is not self._staged:
            self._check_inputs(forward_batch)

    def _before_staging(self, batch: Any, _: Any, model_runner: Any, **__: Any) -> None:
        """A verify batch is copied into its graph's buffers before `forward`, so check it now."""
        if model_runner is self._runner and batch.forward_mode.is_target_verify():
            self._check_inputs(batch)
            self._staged = batch

    def _check_inputs(self, batch: Any) -> None:
        if self._batches is None or batch.input_ids is None or not len(batch.input_ids):
            return  # not a step, or that of a data-parallel rank with no request
        rows = _rows_of(batch)
        if rows is None:
            drafts.check_unowned(self._rank, batch, self._id_high, self._position_high)
            return
        names = batch.rids + [BEAM] * (rows.count - len(batch.rids))
        is_extend = batch.forward_mode.is_extend_without_speculative()
        prefilling = rows.count - self._decoding if is_extend else 0
        is_prefill = [True] * prefilling + [False] * (rows.count - prefilling)
        # A repair bars all of a request from the cache, so where its bad KV begins is not needed.
        self._batches.append(Batch(names, bytes(rows.count), is_prefill))
        self._rank.begin_batch(self._batches[-1])

        launch = Launch(rows, pad_row=PAD_ROW, pad_slot=PAD_SLOT)
        if "token_ids" not in self._off:
            launch.ids = drafts.ids_of(batch, self._id_high)
        if "positions" not in self._off:
            launch.positions, launch.position_high = batch.positions, self._position_high
        if "block_table" not in self._off:
            allocator = self._scheduler.token_to_kv_pool_allocator
            high = allocator.size_full + allocator.page_size
            table = self._scheduler.req_to_token_pool.req_to_token
            launch.groups = [KvGroup(table, high, 1, batch.out_cache_loc, high)]
            launch.seq_lens, launch.table_rows = _lengths_read(batch, rows), batch.req_pool_indices
        self._rank.check(launch)
        self.inputs_checked.record()

    def _check_sampled(self, sampled: torch.Tensor, *_: Any, **__: Any) -> None:
        if self._batches:
            self._check_output(sampled, Rows(len(sampled), len(sampled)))

    def _check_accepted(self, result: Any, *_: Any, **__: Any) -> None:
        """Each row holds its accepted tokens, and then whatever was in memory."""
        if self._batches and result.accept_lens is not None:
            sampled, count = result.next_token_ids, len(result.accept_lens)
            rows = Rows(count, sampled.numel(), None, sampled.numel() // count, result.accept_lens)
            self._check_output(sampled, rows)

    def _check_output(self, sampled: torch.Tensor, rows: Rows) -> None:
        checked = sampled if self.repairs_sampled else sampled.clone()
        ids = Ids(checked, self._config.token_id_vocab_size, sites.SAMPLED_IDS)
        self._rank.check(Launch(rows, ids))


def _rows_of(batch: Any) -> Rows | None:
    count, tokens = batch.batch_size, len(batch.input_ids)
    if not batch.rids:
        return None
    if (ragged := batch.ragged_verify_layout) is not None:
        return Rows(count, tokens, ragged.extend_start_loc)  # the last row takes the padding, all 0
    if batch.forward_mode.is_extend_without_speculative():
        return Rows(count, tokens, batch.extend_start_loc)
    return None if tokens % count else Rows(count, tokens, width=tokens // count)


def _lengths_read(batch: Any, rows: Rows) -> Any:
    """A verify step's lengths leave out its drafts, whose entries of the table it reads too."""
    if not batch.forward_mode.is_target_verify():
        return batch.seq_lens
    ragged = batch.ragged_verify_layout
    return batch.seq_lens + (rows.width if ragged is None else ragged.verify_lens)
