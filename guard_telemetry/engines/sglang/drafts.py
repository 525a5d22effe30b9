"""The guards in SGLang's drafters. They are hooked before capture, and so run inside its graphs."""

from __future__ import annotations

from typing import Any

from guard_telemetry.device.batch import Ids, Launch, Rows
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.sglang import model
from guard_telemetry.runtime import guard

TOKENS_PER_PROGRAM = 512


def draft_runners(scheduler: Any) -> list[Any]:
    worker = scheduler.draft_worker
    if not hasattr(worker, "_draft_model_runners"):
        return []
    if scheduler.spec_algorithm.is_frozen_kv_mtp():
        return list(worker.draft_worker.draft_runners)  # SGLang lists only those with a KV pool
    return list(worker._draft_model_runners())


def why_drafts_are_unchecked(scheduler: Any) -> str | None:
    if scheduler.draft_worker is None:
        return None
    if not hasattr(scheduler.draft_worker, "_draft_model_runners"):
        return "this drafter does not list its model runners"
    if model.setting_group("exec").kernel.enable_nvidia_megakernel:
        return "a megakernel may run the drafter's passes, and no check can be put inside it"
    return None


class DraftGuard:
    def __init__(self, runner: Any, rank: Rank, target_id_high: int, hooks: Hooks) -> None:
        self._rank = rank
        self._id_high = max(model.input_id_high(runner), target_id_high)
        self._position_high = model.draft_position_high(runner)
        hooks.before(runner, "forward", self._check)
        hooks.before(runner.model, "forward", self._check_captured_extend)

    def _check(self, forward_batch: Any, *_: Any, **__: Any) -> None:
        check_unowned(self._rank, forward_batch, self._id_high, self._position_high)

    def _check_captured_extend(
        self, input_ids: Any, positions: Any, forward_batch: Any, *_: Any, **__: Any
    ) -> None:
        """The draft-extend graph is captured from the model itself, and not from its runner."""
        is_extend = forward_batch.forward_mode.is_draft_extend_v2()
        if is_extend and guard.counters_on(self._rank.device).is_capturing():
            self._check(forward_batch)


def check_unowned(rank: Rank, batch: Any, id_high: int, position_high: int) -> None:
    """Draft tokens, in a layout that does not say whose they are."""
    ids, positions = batch.input_ids, batch.positions
    if ids is None or not (tokens := len(ids)) or not ids.is_contiguous():
        return
    if positions is not None and (positions.shape != ids.shape or positions.stride() != (1,)):
        positions = None
    rows = Rows(-(-tokens // TOKENS_PER_PROGRAM), tokens, width=TOKENS_PER_PROGRAM)
    rank.check(Launch(rows, ids_of(batch, id_high), positions, position_high, draft=True))


def ids_of(batch: Any, id_high: int) -> Ids:
    """A model finds an image's place by ids past the vocabulary, and then clamps all of them."""
    has_pads = batch.forward_mode.is_extend_without_speculative() and batch.contains_mm_inputs()
    return Ids(batch.input_ids, id_high, exempt_from=id_high if has_pads else None)
