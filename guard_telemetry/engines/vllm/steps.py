"""The one wrapper round each step of a worker. It serves the reader, the history and the duties."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from guard_telemetry.engines.hooks import Function, Hooks, around_class, do_nothing
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.vllm import model, ranks, seams
from guard_telemetry.engines.vllm.duties import Duties
from guard_telemetry.engines.vllm.history import StepWriter
from guard_telemetry.runtime import guard

_STEP = "_guard_telemetry_step"


class Steps:
    def __init__(self, rank: Rank, duties: Duties, history: StepWriter) -> None:
        self._rank, self._duties, self._history = rank, duties, history
        self._stage_done: Callable[[], None] | None = None
        self._take_orders, self._send_repairs = duties.on_step, duties.on_output
        self._is_async: dict[type, bool] = {}  # by the class of an output

    def hook(self, worker: Any, hooks: Hooks) -> None:
        stepped = worker.model_runner if model.bypasses_worker(worker.vllm_config) else worker
        hooks.around(stepped, "execute_model", self._execute_model)
        hooks.around(stepped, "sample_tokens", self._sample_tokens)
        for name in seams.DUMMY_STEPS:
            if hasattr(worker, name):
                hooks.around(worker, name, self._run_dummy)

    def _execute_model(
        self, run: Function, /, scheduler_output: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self._rank.is_warming_up:
            self._take_orders(scheduler_output)
            if scheduler_output.total_num_scheduled_tokens:  # else no kernel, and so no wake-up
                guard.activity.check_pending()
                self._history.begin(scheduler_output)
                self._rank.batch = None
                return self._run(run, (scheduler_output, *args), kwargs)
        return run(scheduler_output, *args, **kwargs)

    def _sample_tokens(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs) if self._rank.is_warming_up else self._run(run, args, kwargs)

    def _run_dummy(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._history.begin_dummy()
        return self._work(run, args, kwargs)

    def _work(self, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard.activity.begin_work()
        try:
            return self._history.run(self._history.slot, run, args, kwargs)
        finally:
            guard.activity.end_work()

    def _run(self, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        slot, output = self._history.slot, self._work(run, args, kwargs)
        if self._duties.answers_as_early_stage:
            output = self._stage_output(output)
        if output is not None:
            if (is_async := self._is_async.get(output.__class__)) is None:
                is_async = self._is_async[output.__class__] = _follow(output.__class__)
            if is_async:
                setattr(
                    output, _STEP, (self._history.run, slot, self._send_repairs, self._rank.batch)
                )
            else:
                output = self._send_repairs(output, self._rank.batch) or output
        return output

    def _stage_output(self, output: Any) -> Any:
        """The event is recorded before sampling, in which a stage may wait for the last one."""
        if self._stage_done is None:
            self._stage_done = _record_event(self._rank.device)
        if output is None and self._duties.config.model_config.runner_type != "pooling":
            return None  # sample_tokens() comes next
        wait, self._stage_done = self._stage_done, None
        if hasattr(output, "get_output"):
            return output
        return ranks.when_ready(output or seams.OUTPUTS.load().EMPTY_MODEL_RUNNER_OUTPUT, wait)


def _record_event(device: torch.device) -> Callable[[], None]:
    if device.type != "cuda":
        return do_nothing
    event = torch.cuda.Event(blocking=True)
    event.record()
    return event.synchronize


def _follow(output_class: type) -> bool:
    """On the class: a wrapper on each output would make a cycle that holds its device tensors."""
    if is_async := hasattr(output_class, "get_output") and output_class.__dictoffset__ != 0:
        around_class(output_class, "get_output", _get_output)
    return is_async


def _get_output(get_output: Function, output: Any) -> Any:
    """Here vLLM waits for the device: so its errors show here, and the flags are whole after."""
    if (step := getattr(output, _STEP, None)) is None:
        return get_output(output)
    run, slot, send_repairs, batch = step
    result = run(slot, get_output, (output,), {})
    return send_repairs(result, batch) or result
