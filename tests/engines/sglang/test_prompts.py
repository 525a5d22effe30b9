from types import SimpleNamespace

import pytest
import torch

from guard_telemetry.engines.sglang.prompts import PromptGuard


class Manager:
    def __init__(self, is_multimodal=False):
        self.model_config = SimpleNamespace(
            vocab_size=100, is_multimodal=is_multimodal, dtype=torch.float16
        )
        self.tokenizer = range(110)
        PromptGuard(self)

    def _validate_one_request(self, obj, input_ids, *, is_multimodal=False): ...

    def _create_tokenized_object(self, input_embeds=None, overrides=None):
        overrides = overrides and SimpleNamespace(embeds=torch.tensor(overrides))
        return SimpleNamespace(input_embeds=input_embeds, positional_embed_overrides=overrides)

    def take(self, ids, with_image=None):
        """Every request claims an image; only one `with_image` has had it processed."""
        request = SimpleNamespace(input_ids=ids, contains_mm_input=lambda: True)
        self._validate_one_request(request, with_image or ids, is_multimodal=bool(with_image))
        return "taken"


@pytest.mark.parametrize("bad", [-1, 100, 2**64])
def test_an_id_outside_the_vocabulary_is_named_with_its_place(bad):
    with pytest.raises(ValueError, match=rf"token id {bad} at index 2, .* \[0, 100\)"):
        Manager().take([0, 99, bad, 1])


@pytest.mark.parametrize("ids", [[0, 99], [], None])
def test_a_legal_prompt_is_taken(ids):
    assert Manager().take(ids) == "taken"


def test_a_prompt_that_is_no_list_of_numbers_cannot_switch_the_check_off():
    manager = Manager()
    manager.take([1, "two"])
    with pytest.raises(ValueError, match="token id -1"):
        manager.take([-1])


def test_a_multimodal_model_takes_its_tokenizers_extra_ids_and_an_images_pads():
    manager = Manager(is_multimodal=True)
    assert manager.take([109]) == manager.take([1, 500], with_image=[1, 10**7]) == "taken"
    with pytest.raises(ValueError, match="token id -7"):
        manager.take([1, -7], with_image=[1, -7, 10**7])


@pytest.mark.parametrize("field", ["input_embeds", "overrides"])
@pytest.mark.parametrize("bad", [float("nan"), 1e39, -70_000.0])
def test_embeddings_that_the_models_type_cannot_hold_never_reach_it(field, bad):
    tokenize = Manager()._create_tokenized_object
    assert tokenize() and tokenize(**{field: [[60_000.0]]}) and tokenize([[1.0], ["ragged", 2]])
    with pytest.raises(ValueError, match="send finite values"):
        tokenize(**{field: [[0.0, bad]]})
