"""The guards in SGLang's drafters. They are hooked before capture, and so run inside its graphs."""

from __future__ import annotations

from functools import partial
from typing import Any

from guard_telemetry.device.arguments import INT64_MAX
from guard_telemetry.device.launch import Ids, Launch, Rows
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.sglang import checks, model


class DraftGuard:
    def __init__(self, scheduler: Any, rank: Rank) -> None:
        self.scheduler, self.runner = scheduler, scheduler.tp_worker.model_runner
        self.runners: list[Any] = []
        self._rank = rank
        self._bounds: list[tuple[int, int]] = []

    def install(self, hooks: Hooks) -> None:
        if self.scheduler.draft_worker is None:
            return
        coverage = self._rank.coverage
        coverage.install(checks.DRAFTERS.checks, self)
        on_pass, on_extend = map(coverage.handler, (checks.DRAFT_PASS, checks.DRAFT_EXTEND))
        for runner, bounds in zip(self.runners, self._bounds, strict=False):
            hooks.before(runner, "forward", partial(on_pass, bounds))
            hooks.before(runner.model, "forward", partial(on_extend, bounds))

    def read_bounds(self) -> None:
        worker = self.scheduler.draft_worker
        if self.scheduler.spec_algorithm.is_frozen_kv_mtp():
            self.runners = list(worker.draft_worker.draft_runners)  # it has no KV, so is not listed
        else:
            self.runners = list(worker._draft_model_runners())
        target_ids = model.input_id_high(self.runner)
        # A draft may run past the context and past the table, but not past its own positions.
        self._bounds = [
            (max(model.input_id_high(runner), target_ids), model.position_high(runner, INT64_MAX))
            for runner in self.runners
        ]

    def check_pass(self, bounds: tuple[int, int], forward_batch: Any, *_: Any, **__: Any) -> None:
        check_unowned(self._rank, forward_batch, *bounds)

    def check_captured_extend(
        self,
        bounds: tuple[int, int],
        input_ids: Any,
        positions: Any,
        forward_batch: Any,
        *_: Any,
        **__: Any,
    ) -> None:
        """The draft-extend graph is captured from the model itself, and not from its runner."""
        is_extend = forward_batch.forward_mode.is_draft_extend_v2()
        if is_extend and self._rank.checker.counters.is_capturing():
            check_unowned(self._rank, forward_batch, *bounds)


def check_unowned(rank: Rank, batch: Any, id_high: int, position_high: int) -> None:
    """Draft tokens, in a layout that does not say whose they are."""
    ids, positions = batch.input_ids, batch.positions
    if ids is None or not (tokens := len(ids)) or not ids.is_contiguous():
        return
    if positions is not None and (positions.shape != ids.shape or positions.stride() != (1,)):
        positions = None
    rows = Rows.of_draft(tokens)
    rank.check(Launch(rows, ids_of(batch, id_high), positions, position_high, draft=True))


def ids_of(batch: Any, id_high: int) -> Ids:
    """A model finds an image's place by ids past the vocabulary, and then clamps all of them."""
    has_pads = batch.forward_mode.is_extend_without_speculative() and batch.contains_mm_inputs()
    return Ids(batch.input_ids, id_high, exempt_from=id_high if has_pads else None)
