"""A worker's half of the duties: it sends each step's repairs, and does what the scheduler asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from guard_telemetry.engines.batches import Batch
from guard_telemetry.engines.checks import ISOLATE_KV
from guard_telemetry.engines.coverage import REMEDY
from guard_telemetry.engines.repairs import duties_of
from guard_telemetry.engines.seam import missing_of
from guard_telemetry.engines.vllm import checks, link, seams
from guard_telemetry.engines.vllm.blocks import NULL_BLOCK
from guard_telemetry.engines.vllm.runner import RunnerGuard


def _repeats_another_rank(config: Any) -> bool:
    """Then only its repairs are gathered, and the scheduler's process unpickles no more."""
    from vllm.distributed import get_tp_group

    has_connector = config.kv_transfer_config or config.ec_transfer_config
    return bool(get_tp_group().rank_in_group) and not has_connector


class Duties:
    def __init__(self, worker: Any, runner_guard: RunnerGuard) -> None:
        self.worker, self.runner, self.config = worker, worker.model_runner, worker.vllm_config
        self.kv_cache_config = self.runner.kv_cache_config
        self._runner_guard, self._rank = runner_guard, runner_guard.rank
        self._names, coverage = duties_of(self._rank.settings.mode), self._rank.coverage
        self._is_gathered = self.answers_as_early_stage = False
        self._has_other_ranks = self.config.parallel_config.world_size > 1
        self._repeats_another_rank = self._has_other_ranks and _repeats_another_rank(self.config)
        self._unscrubbed = [NULL_BLOCK]  # warm-up can leave NaN in it
        # The scheduler is often another process, whose first word comes with the first step.
        for row in checks.SCHEDULER.checks:
            needed = (*checks.SCHEDULER.seams, *row.seams) if row.name in self._names else ()
            if missing := missing_of(needed):
                coverage.lose([row.name], f"this vLLM has no {', '.join(missing)}. {REMEDY}")
        coverage.install([row for row in checks.WORKER_DUTIES if row.name in self._names], self)
        self.on_step = coverage.handler(checks.TAKE_ORDERS)
        self.on_output = coverage.handler(checks.SEND_REPAIRS)
        self._scrub = coverage.handler(checks.SCRUB)

    def take_orders(self, scheduler_output: Any) -> None:
        if (stamp := link.read_stamp(scheduler_output)) is None:
            if scheduler_output.total_num_scheduled_tokens:
                reason = "the guard is not in this engine's scheduler: see the scheduler's log"
                self._rank.coverage.lose(self._names, reason)
            return
        self._runner_guard.scheduler_step, orders = stamp
        if self._has_other_ranks:
            self._note_gathering(link.is_gathered(scheduler_output))
        if orders:
            self._unscrubbed += [NULL_BLOCK, *orders.scrub] if orders.scrub else []
            for name, reason in orders.lost.items():
                self._rank.coverage.lose([name], f"in the scheduler, {reason}")
            for outcome in orders.outcomes:
                self._rank.note_outcome(outcome)
            for name, items in orders.media.items():
                self._restore_media(self.runner.requests[name].mm_features, items)
        # An empty step uses no block, and may come while the cache's memory is given back.
        if self._unscrubbed and scheduler_output.total_num_scheduled_tokens:
            self._scrub(self._unscrubbed)
            self._unscrubbed = []

    def _restore_media(self, held: list[Any], whole: Sequence[Any]) -> None:
        for place, item in enumerate(whole):
            if "address" not in (item.data or ()):  # in shared memory, and the worker has it
                held[place] = item

    def _note_gathering(self, is_gathered: bool) -> None:
        self._is_gathered = is_gathered
        self.answers_as_early_stage = is_gathered and not self._runner_guard.stage.is_last_rank
        if not is_gathered:
            reason = "this executor does not bring each rank's output to one scheduler"
            self._rank.coverage.turn_off([ISOLATE_KV], reason)

    def send_repairs(self, output: Any, batch: Batch | None) -> Any:
        if self._is_gathered and self._repeats_another_rank:
            output = seams.OUTPUTS.load().EMPTY_MODEL_RUNNER_OUTPUT
        repairs = self._rank.repairs(batch) if batch else None
        return link.attach_repairs(output, repairs) if repairs else output

    def scrub(self, block_ids: Sequence[int]) -> None:
        """Attention multiplies a block's unused part by zero, so NaN there spoils its next user."""
        if not (caches := seams.caches_by_block(self.runner)):
            return
        to_device = seams.TORCH_UTILS.load().async_tensor_h2d
        with torch.inference_mode():
            ids = to_device(list(block_ids), device=self._rank.device, dtype=torch.int64)
            for cache, split in zip(caches, self._splits, strict=True):
                as_numbers = cache.view(torch.uint8) if cache.element_size() == 1 else cache
                as_numbers.unflatten(0, (-1, split)).index_fill_(0, ids, 0)

    def read_splits(self) -> None:
        """How many of each cache's blocks make one of the scheduler's.

        It can be told only now. An extensible cache gets fewer blocks after warm-up, and in some
        layouts its tensors keep their length.
        """
        blocks = self.kv_cache_config.num_blocks
        self._splits = [len(cache) // blocks for cache in seams.caches_by_block(self.runner)]
