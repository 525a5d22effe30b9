"""What the `openai` client gets when its own masks leave no token, with no fault injected."""

import openai
import pytest

from tests.integration.servers import VLLM_V1, VLLM_V2
from tests.integration.test_vllm_clients import complete

pytestmark = pytest.mark.parametrize("engine", [VLLM_V1, VLLM_V2], ids=str)

A = 257  # " a"
CHOICE = {"structured_outputs": {"choice": ["yes", "no"]}}


@pytest.mark.parametrize("masks", [{"bad_words": [" a"]}, CHOICE], ids=["bad words", "grammar"])
def test_masks_that_leave_no_token_give_an_error(guarded, engine, masks):
    server = guarded(engine)
    since = len(server.log)
    with pytest.raises(openai.APIStatusError):
        complete(server, "Hello", extra_body={"allowed_token_ids": [A]} | masks)
    server.wait_for_log("bounds-guard violation site=masks", since=since)


def test_masks_that_leave_a_token_are_obeyed(guarded, engine):
    def text(**masks):
        return complete(guarded(engine), "Hello", extra_body=masks).choices[0].text

    assert text(allowed_token_ids=[A], bad_words=[" the"], min_tokens=2) == " a" * 4
    assert text(**CHOICE) in ("yes", "no")
