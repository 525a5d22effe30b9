"""The ids that a request lists for the sampler, checked on the host as the request arrives.

vLLM indexes by some of them before any check on the device could run.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any


def has_lists(params: Any) -> bool:
    return params is not None and bool(
        params.logit_bias
        or params.allowed_token_ids
        or params._bad_words_token_ids
        or params.min_tokens
    )


def drop_bad_ids(request: Any, vocab_size: int, prompt: Sequence[int] = ()) -> int | None:
    """Give `request` parameters that index nothing past the vocabulary, and give one id that did.

    Pass the `prompt` if penalties would index by it before it is checked.
    """
    params, bad = request.sampling_params, []

    def is_legal(token: int) -> bool:
        if not 0 <= token < vocab_size:
            bad.append(int(token))
        return 0 <= token < vocab_size

    changes: dict[str, Any] = {}
    if has_lists(params):
        if params.logit_bias:
            changes["logit_bias"] = {k: v for k, v in params.logit_bias.items() if is_legal(k)}
        if params.allowed_token_ids:
            changes["allowed_token_ids"] = list(filter(is_legal, params.allowed_token_ids)) or None
        if params.min_tokens:
            changes["_all_stop_token_ids"] = set(filter(is_legal, params._all_stop_token_ids))
        if words := params._bad_words_token_ids:
            # vLLM bounds these by the tokenizer. Such a word is never sampled, so it is no hit.
            kept = [word for word in words if all(0 <= token < vocab_size for token in word)]
            changes["_bad_words_token_ids"] = kept
    if (
        len(prompt)
        and _has_penalties(params)
        and not all(map(is_legal, (min(prompt), max(prompt))))
    ):
        changes |= {"repetition_penalty": 1.0, "frequency_penalty": 0.0, "presence_penalty": 0.0}
    if any(getattr(params, name) != value for name, value in changes.items()):
        request.sampling_params = copy.copy(params)  # the scheduler may hold the same object
        for name, value in changes.items():
            setattr(request.sampling_params, name, value)
    return bad[0] if bad else None


def _has_penalties(params: Any) -> bool:
    return params is not None and bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )
