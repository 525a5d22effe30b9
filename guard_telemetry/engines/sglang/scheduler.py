"""The guard in an SGLang scheduler, which is also a rank: its start, steps, sleep and shutdown."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.rank import Rank, refuse_or_warn
from guard_telemetry.engines.sglang import drafts, model, seams
from guard_telemetry.engines.sglang.peers import Peers
from guard_telemetry.engines.sglang.quarantine import Quarantine
from guard_telemetry.engines.sglang.runner import SITES_BY_HOOK, RunnerGuard
from guard_telemetry.engines.sglang.state import SchedulerState
from guard_telemetry.runtime import guard
from guard_telemetry.sites import ENGINE_SITES

Original = Callable[..., Any]


class GuardedScheduler:
    def __init__(self, scheduler: Any, settings: Settings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._hooks = Hooks(self._on_hook_failure)
        self._draft_hooks = Hooks()
        self._state = SchedulerState(scheduler)
        self._rank: Rank | None = None
        self._runner: RunnerGuard | None = None
        self._problem = "its scheduler never called init_all_cuda_graphs()"
        self._capturing = ExitStack()
        self._has_run = False
        self._released: set[str] = set()

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Around the scheduler's `__init__`, which loads the model and captures its graphs."""
        early = Hooks()
        for name, hook in [
            ("init_model_worker", self._state.start),
            ("init_all_cuda_graphs", self._prepare),
        ]:
            if hasattr(self._scheduler, name):
                early.before(self._scheduler, name, hook)
        try:
            with self._capturing:
                yield
                early.remove()
                self._start()
        except BaseException:
            self._state.close()
            raise
        self._state.watch()

    def _prepare(self, *_: Any, **__: Any) -> None:
        """Make all that a captured graph will need."""
        try:
            runner = self._scheduler.tp_worker.model_runner
            device = torch.device(
                "cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}"
            )
            self._rank = Rank(model.rank_index(), device, self._settings, "sglang")
            self._state.attach_rank(self._rank)
            if self._settings.mode is not Mode.OFF:
                self._capturing.enter_context(guard.suspended())
                checks = RunnerGuard(self._scheduler, self._rank)
                checks.prepare(self._draft_hooks)
                self._runner = checks
        except Exception as error:
            self._problem = f"setting it up failed with {error!r}"

    def _start(self) -> None:
        rank = self._rank
        if self._settings.mode is Mode.OFF:
            if rank:
                rank.deactivate(ENGINE_SITES, "VLLM_E2_GUARD_MODE=off")
            return
        if rank and self._runner:
            try:
                if not (missing := self._missing()):
                    self._hook(rank, self._runner)
                    return
                self._problem = f"this SGLang has no {', '.join(missing)}"
            except Exception as error:
                self._problem = f"starting it failed with {error!r}"
        self._hooks.remove()
        self._draft_hooks.remove()
        if rank is None:
            refuse_or_warn(self._settings, f"{self._problem}. {seams.REMEDY}")
        else:
            rank.cannot_guard(f"{self._problem}. {seams.REMEDY}")

    def _missing(self) -> list[str]:
        scheduler = self._scheduler
        if missing := seams.SCHEDULER.missing_from(scheduler):
            return missing
        runner = scheduler.tp_worker.model_runner
        missing += seams.RUNNER.missing_from(runner)
        missing += seams.MODEL_CONFIG.missing_from(runner.model_config)
        missing += seams.WEIGHT_UPDATER.missing_from(scheduler.weight_updater)
        for seam in (seams.FORWARD_BATCH, seams.SCHEDULE_BATCH, seams.RESULT, seams.REQUEST):
            missing += seams.missing_from_class(seam)
        seams.ABORT.load()
        return missing

    def _hook(self, rank: Rank, runner: RunnerGuard) -> None:
        scheduler, hooks = self._scheduler, self._hooks
        rank.features = model.features(scheduler)
        self._peers = Peers(scheduler)
        runner.hook_steps(hooks)
        quarantine = Quarantine(scheduler, rank, self._peers, runner.inputs_checked, hooks)
        self._quarantine = quarantine
        hooks.around(scheduler, "run_batch", self._run_batch)
        hooks.before(scheduler, "process_batch_result", quarantine.before_result)
        hooks.before(scheduler.tree_cache, "claim_kv_row", quarantine.before_kv_leaves)
        hooks.around(scheduler.tree_cache, "checkpoint", quarantine.keep_unless_spoiled)
        if offload := scheduler.decode_offload_manager:
            hooks.around(offload, "offload_kv_cache", quarantine.keep_unless_spoiled)
        hooks.before(scheduler, "on_idle", quarantine.on_idle)
        hooks.before(scheduler, "release_host_resources", self._shut_down)
        memory = scheduler.weight_updater.memory_saver_adapter
        hooks.before(memory, "pause", lambda tag: self._set_released(self._released | {tag}))
        hooks.after(memory, "resume", lambda _, tag: self._set_released(self._released - {tag}))
        for each in (scheduler.tp_worker.model_runner, *drafts.draft_runners(scheduler)):
            for name in seams.RUNNER_CAPTURES:
                if hasattr(each, name):
                    hooks.around(each, name, _off_device)
        self._launched = hooks.contained("run_batch", self._after_launch)
        rank.start()
        quarantine.say_what_is_uncovered()
        self._peers.announce()

    def _run_batch(self, run: Original, /, batch: Any, *args: Any, **kwargs: Any) -> Any:
        assert self._runner is not None
        if batch.forward_mode.is_prebuilt():
            return run(batch, *args, **kwargs)  # its KV came from another engine: no forward pass
        self._runner.repairs_sampled = self._quarantine.can_stop_requests()
        batches = self._runner.begin_step(len(batch.decoding_reqs or ()))
        try:
            with guard.activity:
                result = run(batch, *args, **kwargs)
        finally:
            self._runner.end_step()
        self._launched(batch, batches)
        return result

    def _after_launch(self, batch: Any, batches: Any) -> None:
        assert self._rank is not None and self._runner is not None
        self._quarantine.launched(batch, batches)
        if not self._has_run and batch.reqs:
            self._has_run = True
            if not self._runner.forwards:
                reason = f"its steps do not pass through ModelRunner.forward(). {seams.REMEDY}"
                self._rank.deactivate(ENGINE_SITES, reason)

    def _set_released(self, tags: set[str]) -> None:
        assert self._rank is not None
        self._released = tags
        self._rank.set_sleeping(bool(tags))

    def _shut_down(self, *_: Any, **__: Any) -> None:
        assert self._rank is not None
        self._hooks.remove()
        self._rank.close()

    def _on_hook_failure(self, name: str, error: Exception) -> None:
        if self._rank and (lost := SITES_BY_HOOK.get(name)):
            self._rank.deactivate(lost, f"the hook on {name} failed with {error!r}")


def _off_device(run: Original, /, *args: Any, **kwargs: Any) -> Any:
    with guard.suspended():
        return run(*args, **kwargs)
