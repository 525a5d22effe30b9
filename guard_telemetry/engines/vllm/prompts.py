"""Refuses a prompt with an id that the model does not have: that fault is the client's own.

vLLM admits every id of the tokenizer's: through 0.31 for any model, and later for a multimodal one.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from guard_telemetry.engines.hooks import Function, Hooks, around_class
from guard_telemetry.engines.seam import Seam, missing_of
from guard_telemetry.engines.vllm.client_errors import EXCEPTIONS
from guard_telemetry.log import log

PROCESSOR = Seam("vllm.v1.engine.input_processor:InputProcessor").uses(
    "model_config", _validate_model_input="prompt_input"
)
SEAMS = (
    *(PROCESSOR, EXCEPTIONS),
    Seam("vllm.multimodal.inputs:PlaceholderRange").uses("length offset"),
)


def register() -> None:
    try:
        if missing := missing_of(SEAMS):
            raise AttributeError(f"this vLLM has no {', '.join(missing)}")
        around_class(PROCESSOR.load(), "_validate_model_input", _validate)
    except (ImportError, AttributeError) as error:
        log.warning(f"bounds-guard will count a client's own bad token id as a violation: {error}")


def fault_of(prompt: Mapping[str, Any], config: Any) -> str | None:
    ids, high = prompt.get("prompt_token_ids"), _id_high(config)
    if not ids or not high or (min(ids) >= 0 and max(ids) < high):
        return None
    # The model is given embeddings for these places, or their ids come from its own processor.
    is_text = list(prompt.get("is_token_ids") or [True] * len(ids))
    for places in prompt.get("mm_placeholders", {}).values():
        for place in places:
            is_text[place.offset : place.offset + place.length] = [False] * place.length
    for index, value in enumerate(ids):
        if is_text[index] and not 0 <= value < high:
            return (
                f"The prompt has token id {value} at index {index}, but this model's ids are in "
                f"[0, {high}). Tokenize the prompt with this model's tokenizer, and leave out the "
                "tokens that stand for an image or a sound."
            )
    return None


def _id_high(config: Any) -> int:
    """0 with no vocabulary. Only the workers have the model, so its configuration must tell."""
    high = int(config.get_vocab_size())
    if not config.is_multimodal_model:
        return high
    text = config.hf_text_config  # some, such as Molmo, embed more ids than they sample
    rows = (getattr(text, name, None) or 0 for name in ("padded_vocab_size", "embedding_size"))
    return high and max(high, *rows) + (getattr(text, "additional_vocab_size", None) or 0)


_find_fault = Hooks().contained("a prompt's ids", fault_of)


def _validate(
    validate: Function, /, processor: Any, prompt_input: Any, *args: Any, **kwargs: Any
) -> None:
    validate(processor, prompt_input, *args, **kwargs)
    if fault := _find_fault(prompt_input, processor.model_config):
        raise EXCEPTIONS.load().VLLMValidationError(fault)
