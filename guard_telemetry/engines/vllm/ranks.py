"""Brings every rank's repairs to the scheduler, with the output of the step that made them.

vLLM hears from one rank only, unless it has a connector's outputs to gather from all of them.
The repairs take that way, which reaches every pipeline stage and every host.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from guard_telemetry.engines.hooks import Function, around_class
from guard_telemetry.engines.vllm import link, seams


def register() -> None:
    """Where repairs are not gathered, the workers notice, and stop the server at a hit."""
    with contextlib.suppress(ImportError, AttributeError):
        around_class(seams.GATHERS.load(), "collective_rpc", _call_workers)


def _call_workers(call: Function, /, executor: Any, method: Any, *args: Any, **kwargs: Any) -> Any:
    if "ec_output_aggregator" in kwargs and method in ("execute_model", "sample_tokens"):
        kwargs["ec_output_aggregator"] = _Aggregator(kwargs["ec_output_aggregator"])
        if method == "execute_model":
            link.mark_gathered(kwargs["args"][0])
    return call(executor, method, *args, **kwargs)


class _Aggregator:
    def __init__(self, vllms: Any) -> None:
        self._vllms = vllms

    def aggregate(self, outputs: Sequence[Any], output_rank: int = 0) -> Any:
        repairs = link.take_repairs(*outputs)
        output = outputs[output_rank]
        if self._vllms:
            output = self._vllms.aggregate(outputs, output_rank)
        return link.attach_repairs(output, repairs) if repairs and output else output


def when_ready(output: Any, wait: Callable[[], None]) -> Any:
    """An early pipeline stage has no token to wait for, but its flags are whole only then."""
    return _late_output_class()(output, wait)


@functools.cache
def _late_output_class() -> type:
    """vLLM knows by this base class which outputs to wait for, on its output thread if any."""

    class StageOutput(seams.ASYNC_OUTPUT.load()):  # type: ignore[misc]
        def __init__(self, output: Any, wait: Callable[[], None]) -> None:
            self._output, self._wait = output, wait

        def get_output(self) -> Any:
            self._wait()
            return self._output

        def get_kv_connector_output(self) -> Any:
            return self._output.kv_connector_output

    return StageOutput
