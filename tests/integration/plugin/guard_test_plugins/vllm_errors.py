"""What vLLM's front end makes of a request that is ended or refused. All need `abort` mode."""

import re
import unittest
from unittest import mock

import torch
from vllm import PoolingParams, SamplingParams
from vllm.exceptions import VLLMError, VLLMValidationError
from vllm.v1.engine.output_processor import RequestOutputCollector

from guard_test_plugins import vllm_faults
from guard_test_plugins.tiny_models import HIDDEN, VOCAB
from guard_test_plugins.vllm_engine import BAD, assert_no_false_alarm, new_reports, prompt

MESSAGE = "bounds-guard repaired an out-of-range index in this request; send it again"
FIRST_CHOICE = re.compile(f"^0_.*{vllm_faults.FAULT.pattern}")
raises = unittest.TestCase().assertRaisesRegex


def assert_has_no_result(output):
    assert output.finished
    if hasattr(output, "error"):  # from 0.32
        assert output.error.message == MESSAGE
    else:
        with raises(RuntimeError, MESSAGE):
            print(output.outputs.data)


def check_pooling(engine):
    """Offline the rest of the batch keeps its results, and a server's queue gets an exception."""
    core, params, ids = engine.llm.llm_engine, PoolingParams(task="embed"), prompt(5, 0)
    [clean] = engine.llm.embed([{"prompt_token_ids": ids}])
    for name in ("healthy", f"offline-fault-token_ids-{BAD}", f"served-fault-token_ids-{BAD}"):
        request_id = core.add_request(name, {"prompt_token_ids": ids}, params)
    queue = RequestOutputCollector(params.output_kind, request_id)
    core.output_processor.request_states[request_id].queue = queue
    outputs = []
    while core.has_unfinished_requests():
        outputs += core.step()
    healthy, ended = sorted(outputs, key=lambda output: output.request_id)
    torch.testing.assert_close(healthy.outputs.data, torch.tensor(clean.outputs.embedding))
    assert_has_no_result(ended)
    with raises(VLLMError, MESSAGE):
        queue.get_nowait()


def check_logprobs_beside_an_ended_request(engine):
    clean, fault = engine.answer(prompt(9, 3)), f"fault-token_ids-{BAD}-decode"
    prompts = {fault: prompt(7, 4), "healthy": prompt(9, 3), f"other-{fault}": prompt(7, 5)}
    answers = engine.run(prompts, sampling={name: {"logprobs": 2} for name in prompts})
    assert answers.pop("healthy")[:2] == clean[:2]
    assert [(len(each.tokens), each.finish_reason) for each in answers.values()] == [
        (1, "error")
    ] * 2
    assert {report.site for report in new_reports()} == {"token_ids"}


def check_the_other_choices_of_an_ended_request(engine):
    """A server's client has its error at once, so the engine need not finish them."""
    core, params = engine.llm.llm_engine, SamplingParams(n=2, max_tokens=50, ignore_eos=True)
    parent_id = core.add_request(
        f"fault-token_ids-{BAD}-decode", {"prompt_token_ids": prompt(5, 0)}, params
    )
    queue, states = (
        RequestOutputCollector(params.output_kind, parent_id),
        core.output_processor.request_states,
    )
    for state in states.values():
        state.queue = queue
    with mock.patch.object(vllm_faults, "FAULT", FIRST_CHOICE):
        for _ in range(4):
            core.step()
    with raises(VLLMError, MESSAGE):
        queue.get_nowait()
    assert not core.has_unfinished_requests() and not engine.scheduler.has_unfinished_requests()
    assert {report.site for report in new_reports()} == {"token_ids"}


def check_ids_past_the_vocabulary(engine):
    """With no tokenizer, 0.31 admits any id. No release looks at those between embeddings."""
    mixed = {"prompt_embeds": torch.randn(2, HIDDEN), "prompt_is_token_ids": [False, True]}
    for bad in ([5, VOCAB], [-1, 5], mixed | {"prompt_token_ids": [5, VOCAB]}):
        with raises(VLLMValidationError, "oken id"):
            engine.answer(bad)
    for legal in ([5, VOCAB - 1], mixed | {"prompt_token_ids": [VOCAB, 5]}):
        assert engine.answer(legal).finish_reason == "length"
    assert_no_false_alarm()
