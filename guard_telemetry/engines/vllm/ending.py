"""Ends a request with an error, in the way that vLLM's own scheduler does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from guard_telemetry.engines.vllm import seams


def finish(scheduler: Any, requests: Sequence[Any]) -> None:
    ids = [request.request_id for request in requests]
    scheduler.finish_requests(ids, seams.REQUEST_STATUS.load().FINISHED_ERROR)


def tell_client(request: Any, outputs: dict[int, Any]) -> None:
    error = seams.error_fields("bounds-guard repaired an index")
    output = seams.CORE_OUTPUT.load()(
        request_id=request.request_id,
        new_token_ids=[] if error else _token_to_carry_the_error(request),
        finish_reason=request.get_finished_reason(),
        events=request.take_events(),
        # vLLM's front end dies on a pooling request that ends with no tensor.
        pooling_output=torch.empty(0, device="cpu") if request.pooling_params else None,
        **error,
    )
    outputs.setdefault(request.client_index, seams.CORE_OUTPUTS.load()()).outputs.append(output)


def _token_to_carry_the_error(request: Any) -> list[int]:
    """Through 0.32 a stream skips an empty first chunk, with its error. The token is not sent."""
    params = request.sampling_params
    is_silent_stream = (
        params and params.output_kind.name == "DELTA" and not request.num_output_tokens
    )
    return [params.eos_token_id or 0] if is_silent_stream else []
