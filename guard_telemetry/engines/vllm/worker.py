"""The guard in a vLLM worker: its start after warm-up, sleep and shutdown."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence, Set
from functools import partial
from typing import Any

import torch

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines import stop
from guard_telemetry.engines.coverage import REMEDY
from guard_telemetry.engines.hooks import Function, Hooks
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.seam import Seam, missing_of
from guard_telemetry.engines.vllm import history, model, seams, state
from guard_telemetry.engines.vllm.duties import Duties
from guard_telemetry.engines.vllm.runner import RunnerGuard
from guard_telemetry.engines.vllm.runner_v1 import RunnerV1Guard
from guard_telemetry.engines.vllm.runner_v2 import RunnerV2Guard
from guard_telemetry.engines.vllm.steps import Steps
from guard_telemetry.errors import GuardError
from guard_telemetry.log import log
from guard_telemetry.runtime import guard
from guard_telemetry.sites import ENGINE_SITES

SLEEP_TAGS = frozenset({"weights", "kv_cache"})
_CHECKPOINT = "checkpoint"  # ours, beside vLLM's tags: neither a sleep nor a wake-up ends it


class GuardedWorker:
    def __init__(self, worker: Any, settings: Settings) -> None:
        self.worker, self._settings = worker, settings
        self.rank: Rank
        self._hooks = Hooks()
        self._has_warmed_up = False
        self._asleep: set[str] = set()
        if hasattr(worker, "compile_or_warm_up_model"):
            self._hooks.around(worker, "compile_or_warm_up_model", self._warm_up)
        elif settings.mode is not Mode.OFF:
            stop.refuse_or_warn(settings, f"its worker has no compile_or_warm_up_model(). {REMEDY}")

    @property
    def runner(self) -> Any:
        return getattr(self.worker, "model_runner", None)

    def _warm_up(self, warm_up: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_warmed_up:  # an elastic engine captures again
            return self._off_device(warm_up, *args, **kwargs)
        self._has_warmed_up, worker = True, self.worker
        device = getattr(worker, "device", None) or torch.device("cpu")
        index = getattr(worker, "rank", 0)
        self.rank = Rank(index, device, self._settings, "vllm", client_id=model.client_id)
        with self.rank.warming_up():
            if runner_guard := self._prepare():
                with guard.suspended():
                    result = warm_up(*args, **kwargs)
                    self._start(runner_guard)
            else:
                result = warm_up(*args, **kwargs)
        state.attach_rank(self.rank, worker.vllm_config)
        if hasattr(worker, "shutdown"):
            self._hooks.before(worker, "shutdown", self._shut_down)
        return result

    def _prepare(self) -> RunnerGuard | None:
        """Find the seams, and make all that a captured graph will need."""
        if self._settings.mode is Mode.OFF:
            return None
        if importlib.util.find_spec(seams.FORK_READER):
            reason = f"this vLLM has a guard reader of its own ({seams.FORK_READER})"
            self.rank.coverage.turn_off(ENGINE_SITES, reason)
            log.warning(f"bounds-guard starts no second reader, and adds no checks: {reason}")
            return None
        try:
            missing = self._missing(seams.CORE)
            kind = RunnerV1Guard if hasattr(self.runner, "_prepare_inputs") else RunnerV2Guard
            if not (missing := missing or self._missing(kind.part.seams)):
                return self._prepare_checks(kind(self.runner, self.rank))
            problem = f"this vLLM has no {', '.join(missing)}"
        except Exception as error:
            problem = f"setting it up failed with {error!r}"
        self.rank.cannot_guard(f"{problem}. {REMEDY}")
        return None

    def _missing(self, needed: Sequence[Seam]) -> list[str]:
        return missing_of(needed, self)

    def _prepare_checks(self, runner_guard: RunnerGuard) -> RunnerGuard:
        from vllm.utils.platform_utils import is_uva_available

        config, rank = self.worker.vllm_config, self.rank
        rank.features = [runner_guard.name, *model.features(config)]
        limits = config.scheduler_config
        # Context parallelism splits each request in two, and a drafter adds tokens.
        rank.prepare(2 * limits.max_num_seqs, 2 * limits.max_num_batched_tokens, is_uva_available())
        if runner_guard.drafter:
            rank.coverage.install(runner_guard.drafters.checks, runner_guard)
        return runner_guard

    def _start(self, runner_guard: RunnerGuard) -> None:
        worker, rank = self.worker, self.rank
        try:
            rank.coverage.install(runner_guard.part.checks, runner_guard)
            duties = Duties(worker, runner_guard)
            rank.start()
        except GuardError:
            raise
        except Exception as error:
            rank.cannot_guard(f"starting it failed with {error!r}. {REMEDY}")
            return
        Steps(rank, duties, history.attach(worker, rank, self._hooks)).hook(worker, self._hooks)
        wrappers: dict[str, Function] = {
            **dict.fromkeys(seams.WORKER_MOVES_MEMORY, self._off_device),
            "sleep": partial(self._sleep, SLEEP_TAGS),
            "wake_up": self._wake_up,
            "checkpoint_prepare": partial(self._sleep, {_CHECKPOINT}),
            "checkpoint_restore": self._restore,
        }
        for name, wrapper in wrappers.items():
            if hasattr(worker, name):
                self._hooks.around(worker, name, wrapper)

    def _off_device(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        """vLLM may capture graphs in it, and warm up again with steps that it makes up."""
        with guard.suspended(), self.rank.warming_up():
            return run(*args, **kwargs)

    def _sleep(self, tags: Set[str], sleep: Function, /, *args: Any, **kwargs: Any) -> Any:
        before = self._asleep
        self._set_asleep(before | tags)
        try:
            return sleep(*args, **kwargs)
        except BaseException:
            self._set_asleep(before)
            raise

    def _wake_up(self, wake_up: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = wake_up(*args, **kwargs)
        tags = args[0] if args else kwargs.get("tags")
        self._set_asleep(self._asleep.difference(SLEEP_TAGS if tags is None else tags))
        return result

    def _restore(self, restore: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = restore(*args, **kwargs)
        self._set_asleep(self._asleep - {_CHECKPOINT})
        return result

    def _set_asleep(self, tags: set[str]) -> None:
        self._asleep = tags
        self.rank.set_sleeping(bool(tags))

    def _shut_down(self, *_: Any, **__: Any) -> None:
        self._hooks.remove()
        self.rank.close()  # a forked worker may never reach atexit
