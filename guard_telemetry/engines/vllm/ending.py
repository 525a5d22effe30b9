"""Ends a request with an error, in the way that vLLM's own scheduler does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from guard_telemetry.engines.repairs import Repair
from guard_telemetry.engines.vllm import client_errors, seams


def finish(scheduler: Any, requests: Sequence[Any]) -> None:
    ids = [request.request_id for request in requests]
    scheduler.finish_requests(ids, seams.REQUEST_STATUS.load().FINISHED_ERROR)


def tell_client(request: Any, outputs: dict[int, Any], repair: Repair) -> None:
    """Add the request's last output to a step's. `client_errors` turns it into the error."""
    message, new_output = repair.client_message, seams.CORE_OUTPUT.load()
    error = {"error": client_errors.request_error(message)} if hasattr(new_output, "error") else {}
    output = new_output(
        request_id=request.request_id,
        new_token_ids=[] if error else _token_to_carry_the_error(request),
        finish_reason=request.get_finished_reason(),
        stop_reason=message,
        events=request.take_events(),
        # vLLM's front end dies on a pooling request that ends with no tensor.
        pooling_output=torch.empty(0, device="cpu") if request.pooling_params else None,
        **error,
    )
    batch = outputs.setdefault(request.client_index, seams.CORE_OUTPUTS.load()())
    batch.outputs.append(output)
    # From 0.36 all outputs' logprobs are in one table, and each needs a first row in it.
    if (packed := getattr(batch, "packed_logprobs", None)) is not None:
        packed.cu_num_generated_tokens.append(len(packed.logprobs))


def _token_to_carry_the_error(request: Any) -> list[int]:
    """Through 0.32 a stream skips an empty first chunk, with its error. The token is not sent."""
    params = request.sampling_params
    is_silent_stream = (
        params and params.output_kind.name == "DELTA" and not request.num_output_tokens
    )
    return [params.eos_token_id or 0] if is_silent_stream else []
