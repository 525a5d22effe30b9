"""The one wrapper round each step of a worker. It serves the reader, the history and the duties."""

from __future__ import annotations

from typing import Any

from guard_telemetry.engines.hooks import Function, Hooks, around_class
from guard_telemetry.engines.rank import Rank
from guard_telemetry.engines.vllm import model, seams
from guard_telemetry.engines.vllm.duties import Duties
from guard_telemetry.engines.vllm.history import StepWriter
from guard_telemetry.runtime import guard

_STEP = "_guard_telemetry_step"


class Steps:
    def __init__(self, rank: Rank, duties: Duties, history: StepWriter) -> None:
        self._rank, self._history = rank, history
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
                return self._run(run, (scheduler_output, *args), kwargs)
        return run(scheduler_output, *args, **kwargs)

    def _sample_tokens(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        return run(*args, **kwargs) if self._rank.is_warming_up else self._run(run, args, kwargs)

    def _run_dummy(self, run: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._history.begin_dummy()
        return self._run(run, args, kwargs)

    def _run(self, run: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        activity, slot = guard.activity, self._history.slot
        activity.begin_work()
        try:
            output = self._history.run(slot, run, args, kwargs)
        finally:
            activity.end_work()
        if output is not None:
            if (is_async := self._is_async.get(output.__class__)) is None:
                is_async = self._is_async[output.__class__] = _follow(output.__class__)
            if is_async:
                setattr(
                    output, _STEP, (self._history.run, slot, self._send_repairs, self._rank.batch)
                )
            else:
                self._send_repairs(output, self._rank.batch)
        return output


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
    send_repairs(result := run(slot, get_output, (output,), {}), batch)
    return result
