"""The guard in a vLLM worker: its start after warm-up, step signals, sleep and shutdown."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.late_repairs import RepairSender
from guard_telemetry.engines.rank import Batch, Rank, refuse_or_warn
from guard_telemetry.engines.vllm import model, seams, state
from guard_telemetry.engines.vllm.quarantine import attach_repairs
from guard_telemetry.engines.vllm.runner import RunnerGuard
from guard_telemetry.engines.vllm.runner_v1 import RunnerV1Guard
from guard_telemetry.engines.vllm.runner_v2 import RunnerV2Guard
from guard_telemetry.log import log
from guard_telemetry.runtime import guard
from guard_telemetry.sites import ENGINE_SITES

Original = Callable[..., Any]
SLEEP_TAGS = frozenset({"weights", "kv_cache"})


class GuardedWorker:
    def __init__(self, worker: Any, settings: Settings) -> None:
        self._worker, self._settings = worker, settings
        self._hooks = Hooks(self._on_hook_failure)
        self._rank: Rank | None = None
        self._runner: RunnerGuard | None = None
        self._asleep: set[str] = set()
        self._deliver = self._hooks.contained("the step's output", self._attach_repairs)
        if hasattr(worker, "compile_or_warm_up_model"):
            self._hooks.around(worker, "compile_or_warm_up_model", self._warm_up)
        elif settings.mode is not Mode.OFF:
            refuse_or_warn(
                settings, f"its worker has no compile_or_warm_up_model(). {seams.REMEDY}"
            )

    def _warm_up(self, warm_up: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self._rank is not None:  # an elastic engine captures again
            return self._off_device(warm_up, *args, **kwargs)
        rank = self._rank = self._new_rank()
        if self._prepare(rank):
            with guard.suspended():
                result = warm_up(*args, **kwargs)
                self._start(rank)
        else:
            result = warm_up(*args, **kwargs)
        state.attach_rank(rank, self._worker.vllm_config)
        if hasattr(self._worker, "shutdown"):
            self._hooks.before(self._worker, "shutdown", self._shut_down)
        return result

    def _new_rank(self) -> Rank:
        index = getattr(self._worker, "rank", 0)
        device = getattr(self._worker, "device", None) or torch.device("cpu")
        return Rank(index, device, self._settings, "vllm", client_id=model.client_id)

    def _prepare(self, rank: Rank) -> bool:
        """Find the seams, and make all that a captured graph will need."""
        if self._settings.mode is Mode.OFF:
            rank.deactivate(ENGINE_SITES, "VLLM_E2_GUARD_MODE=off")
            return False
        if importlib.util.find_spec(seams.FORK_READER):
            reason = f"this vLLM has a guard reader of its own ({seams.FORK_READER})"
            rank.deactivate(ENGINE_SITES, reason)
            log.warning(f"bounds-guard starts no second reader, and adds no checks: {reason}")
            return False
        try:
            problem = self._find_seams(rank)
            if self._runner and not problem:
                config = self._worker.vllm_config
                rank.features = [self._runner.name, *model.features(config)]
                limits = config.scheduler_config
                # Context parallelism splits each request in two, and a drafter adds tokens.
                rank.prepare(2 * limits.max_num_seqs, 2 * limits.max_num_batched_tokens)
                self._runner.read_model()
                self._runner.hook_drafter(self._hooks)
        except Exception as error:
            problem = f"setting it up failed with {error!r}. {seams.REMEDY}"
        if problem:
            rank.cannot_guard(problem)
        return not problem

    def _find_seams(self, rank: Rank) -> str | None:
        missing = seams.WORKER.missing_from(self._worker)
        if not missing:
            runner = self._worker.model_runner
            kind = RunnerV1Guard if hasattr(runner, "_prepare_inputs") else RunnerV2Guard
            self._runner = kind(runner, rank)
            missing = self._runner.missing()
        return f"this vLLM has no {', '.join(missing)}. {seams.REMEDY}" if missing else None

    def _start(self, rank: Rank) -> None:
        assert self._runner is not None
        worker, hooks = self._worker, self._hooks
        try:
            self._runner.hook_steps(hooks)
            if key := model.engine_key(worker.vllm_config):
                rank.on_repairs = RepairSender(key).send
            rank.start()
        except Exception as error:
            hooks.remove()
            rank.cannot_guard(f"starting it failed with {error!r}. {seams.REMEDY}")
            return
        wrappers: dict[str, Original] = {
            "execute_model": self._execute_model,
            **dict.fromkeys(seams.WORKER_RUNS_MODEL, self._run_model),
            **dict.fromkeys(seams.WORKER_MOVES_MEMORY, self._off_device),
            "sleep": self._sleep,
            "wake_up": self._wake_up,
            "checkpoint_prepare": self._sleep,
            "checkpoint_restore": self._wake_up,
        }
        stepped = ("execute_model", "sample_tokens")
        for name, wrapper in wrappers.items():
            if name in stepped and model.bypasses_worker(worker.vllm_config):
                hooks.around(worker.model_runner, name, wrapper)
            elif hasattr(worker, name):
                hooks.around(worker, name, wrapper)

    def _execute_model(
        self, run: Original, /, scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not scheduler_output.total_num_scheduled_tokens:
            return run(scheduler_output, *args, **kwargs)  # clean-up: no kernel, so no wake-up
        guard.activity.check_pending()
        return self._run_model(run, scheduler_output, *args, **kwargs)

    def _run_model(self, run: Original, /, *args: Any, **kwargs: Any) -> Any:
        guard.activity.begin_work()
        try:
            output = run(*args, **kwargs)
        finally:
            guard.activity.end_work()
        if output is not None and self._rank and self._rank.batch:
            self._deliver(output, self._rank.batch)
        return output

    def _attach_repairs(self, output: Any, batch: Batch) -> None:
        assert self._rank is not None
        if hasattr(output, "get_output"):
            # Its flags are whole once its own copy is: vLLM waits for that, so we need not.
            _call_back_on_output(output.__class__)
            output._guard_telemetry_deliver = lambda result: self._deliver(result, batch)
        elif repairs := self._rank.repairs(batch):
            attach_repairs(output, repairs)

    def _off_device(self, run: Original, /, *args: Any, **kwargs: Any) -> Any:
        with guard.suspended():
            return run(*args, **kwargs)

    def _sleep(self, sleep: Original, /, *args: Any, **kwargs: Any) -> Any:
        self._set_asleep(set(SLEEP_TAGS))
        try:
            return sleep(*args, **kwargs)
        except BaseException:
            self._set_asleep(set())
            raise

    def _wake_up(self, wake_up: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = wake_up(*args, **kwargs)
        tags = args[0] if args else kwargs.get("tags")
        self._set_asleep(set() if tags is None else self._asleep - set(tags))
        return result

    def _set_asleep(self, tags: set[str]) -> None:
        assert self._rank is not None
        self._asleep = tags
        self._rank.set_sleeping(bool(tags))

    def _shut_down(self, *_: Any, **__: Any) -> None:
        assert self._rank is not None
        self._hooks.remove()
        self._rank.close()  # a forked worker may never reach atexit

    def _on_hook_failure(self, name: str, error: Exception) -> None:
        if self._rank and self._runner and (lost := self._runner.sites_by_hook.get(name)):
            self._rank.deactivate(lost, f"the hook on {name} failed with {error!r}")


@functools.cache
def _call_back_on_output(async_output_class: Any) -> None:
    """On the class: a wrapper on each output would make a cycle that holds its device tensors."""
    get_output = async_output_class.get_output

    @functools.wraps(get_output)
    def get_flagged_output(self: Any) -> Any:
        result = get_output(self)
        if deliver := getattr(self, "_guard_telemetry_deliver", None):
            deliver(result)
        return result

    async_output_class.get_output = get_flagged_output
