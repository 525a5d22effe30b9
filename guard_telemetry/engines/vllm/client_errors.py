"""The error of a request that the guard has ended, on its way through vLLM's front end.

The message travels as the output's `stop_reason`, which every release has. From 0.33 a server
raises the output's `error` by itself, but no release does anything with it offline.
"""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NoReturn

from guard_telemetry.engines.hooks import Function, Hooks, around_class
from guard_telemetry.engines.repairs import CLIENT_MESSAGES
from guard_telemetry.engines.seam import Seam, missing_of
from guard_telemetry.log import log

_PROCESSING = "vllm.v1.engine.output_processor"
PROCESSOR = Seam(f"{_PROCESSING}:OutputProcessor").uses(
    "request_states", abort_requests="request_ids internal", process_outputs="engine_core_outputs"
)
EXCEPTIONS = Seam("vllm.exceptions").uses("GracefulHTTPError VLLMValidationError")
SEAMS = (
    *(PROCESSOR, EXCEPTIONS),
    Seam(f"{_PROCESSING}:RequestState").uses("queue"),
    Seam(f"{_PROCESSING}:RequestOutputCollector").uses("request_id", put="output"),
    Seam(f"{_PROCESSING}:OutputProcessorOutput").uses("reqs_to_abort request_outputs"),
    Seam("vllm.v1.engine:EngineCoreOutput").uses("stop_reason"),
)

_OUR_MESSAGES_BEGIN = "bounds-guard "
_CLIENTS_OWN = set(CLIENT_MESSAGES.values())


def register() -> None:
    try:
        if missing := missing_of(SEAMS):
            raise AttributeError(f"this vLLM has no {', '.join(missing)}")
        around_class(PROCESSOR.load(), "process_outputs", _process_outputs)
    except (ImportError, AttributeError) as error:
        log.warning(f"bounds-guard may end a request without telling its client why: {error}")


def request_error(message: str) -> Any:
    """vLLM's own record of a request's error, which it has from 0.32."""
    code = "validation_error" if message in _CLIENTS_OWN else "bounds_guard"  # 400, or else 500
    return importlib.import_module("vllm.outputs").RequestError(code, message)


@dataclass(frozen=True)
class NoResult:
    """In the place of a `PoolingOutput`, where that has no field for an error beside it."""

    error: str

    @property
    def data(self) -> NoReturn:
        raise RuntimeError(self.error)


def _process_outputs(
    process: Function, /, processor: Any, engine_core_outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    ended = [each for each in engine_core_outputs if each.stop_reason and _is_ours(each)]
    if not ended:
        return process(processor, engine_core_outputs, *args, **kwargs)
    hooks = Hooks()
    failed = hooks.contained("a server's errors", _fail_streams)(processor, ended)
    processed = process(processor, engine_core_outputs, *args, **kwargs)
    hooks.contained("offline errors", _fail_pooling)(processed.request_outputs, ended)
    if failed:
        hooks.contained("a request's other choices", _abort_the_rest)(processor, failed, processed)
    return processed


def _is_ours(output: Any) -> bool:
    has_failed = str(output.finish_reason) == "error"
    return has_failed and str(output.stop_reason).startswith(_OUR_MESSAGES_BEGIN)


def _fail_streams(processor: Any, ended: Sequence[Any]) -> list[str]:
    """Gives the requests' ids. A queue that holds an exception takes no more results."""
    failed = []
    for output in ended:
        state = processor.request_states.get(output.request_id)
        if state is not None and state.queue is not None:
            state.queue.put(_exception(output.stop_reason))
            failed.append(state.queue.request_id)
    return failed


def _abort_the_rest(processor: Any, failed: list[str], processed: Any) -> None:
    """With `n` above 1, nobody waits for the other choices any more."""
    processed.reqs_to_abort.extend(processor.abort_requests(failed, internal=True))


def _exception(message: str) -> Any:
    """The two kinds whose message every release passes on to the client."""
    exceptions = EXCEPTIONS.load()
    if message in _CLIENTS_OWN:
        return exceptions.VLLMValidationError(message)
    return exceptions.GracefulHTTPError(message, HTTPStatus.INTERNAL_SERVER_ERROR)


def _fail_pooling(results: Sequence[Any], ended: Sequence[Any]) -> None:
    """Such a result has no finish reason. To raise here would lose the rest of the batch."""
    messages = {id(o.pooling_output): o.stop_reason for o in ended if o.pooling_output is not None}
    for result in results:
        if message := messages.get(id(getattr(result.outputs, "data", None))):
            if hasattr(result, "error"):
                result.error = request_error(message)
            else:
                result.outputs = NoResult(message)
