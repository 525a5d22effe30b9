"""What the real `openai` client sees when its request, or its neighbour's, is hit."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from guard_telemetry.state.guard_metrics import parse_guard_states
from tests.integration.end_to_end import BAD, PROMPTS, wait_until_parked
from tests.integration.servers import VLLM_V1, VLLM_V2, wait_until

POSITION_ROWS = 1024  # of the model's learned table
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"

pytestmark = pytest.mark.parametrize("engine", [VLLM_V1, VLLM_V2], ids=str, scope="module")


@pytest.fixture(scope="module")
def retrying(launch, engine):
    env = {
        "VLLM_E2_GUARD_MODE": "retry",
        "VLLM_E2_GUARD_STATS": "1",
        "VLLM_E2_GUARD_IDLE_TAIL": "0",
        "VLLM_E2_GUARD_LOG": "incidents.jsonl",
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1",
    }
    args = ["--max-model-len", POSITION_ROWS + 32, "--chat-template", CHAT_TEMPLATE]
    with launch(engine, env, args) as server:
        yield server


def complete(server, prompt, request_id=None, max_tokens=4, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    options |= {"extra_headers": {"X-Request-Id": request_id}} if request_id else {}
    options = {"model": server.model, "max_tokens": max_tokens, "temperature": 0} | options
    if isinstance(prompt, dict):
        return client.chat.completions.create(messages=[prompt], **options)
    return client.completions.create(prompt=prompt, **options)


def text_of(server, prompt, request_id=None, stream=False):
    reply = complete(server, prompt, request_id, stream=stream)
    return "".join(chunk.choices[0].text for chunk in (reply if stream else [reply]))


def outcomes(server):
    [rank] = parse_guard_states(server.get("/metrics")[1])
    return rank.healed, rank.ended


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])
def test_a_passing_fault_leaves_every_client_its_right_answer(retrying, stream):
    faults = [None, "fault-nan_kv-0-decode-once", f"fault-token_ids-{BAD}-once"]
    clean, (healed, ended) = [text_of(retrying, prompt) for prompt in PROMPTS], outcomes(retrying)
    ids = [fault and f"{stream}-{fault}" for fault in faults]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(text_of, [retrying] * 3, PROMPTS, ids, [stream] * 3)) == clean
    wait_until(
        lambda: outcomes(retrying) == (healed + 2, ended), 30, "the count of healed requests"
    )
    retrying.wait_for_log(rf"bounds-guard healed a request request=cmpl-{ids[1]}")
    wait_until_parked(retrying)
    incidents = map(json.loads, (retrying.folder / "incidents.jsonl").read_text().splitlines())
    assert {each["action"] for each in incidents if ids[1] in each["request_id"]} == {"heal"}


@pytest.mark.parametrize(
    "prompt", [PROMPTS[0], {"role": "user", "content": "Hi"}], ids=["text", "chat"]
)
def test_a_stream_that_is_hit_in_prefill_for_good_gets_an_error_and_no_text(retrying, prompt):
    healed, ended = outcomes(retrying)
    stream = complete(retrying, prompt, f"{len(prompt)}-fault-logits-1", stream=True)
    with pytest.raises(openai.APIError):
        for choice in (chunk.choices[0] for chunk in stream):
            assert not (choice.text if isinstance(prompt, str) else choice.delta.content)
    wait_until(lambda: outcomes(retrying) == (healed + 1, ended + 1), 30, "the counts")


def test_a_report_gives_the_clients_id_of_several_choices_and_the_tokens_position(retrying):
    fault = f"fault-positions-{BAD}-decode-once"
    options = {"n": 2, "temperature": 1, "max_tokens": 2, "extra_body": {"ignore_eos": True}}
    assert len(complete(retrying, [5, 6, 7], fault, **options).choices) == 2
    retrying.wait_for_log(rf"violation site=positions .* request=cmpl-{fault}-0 position=3 ")


def test_a_context_past_the_position_table_ends_only_its_request(retrying):
    with pytest.raises(openai.InternalServerError):
        complete(retrying, [5] * (POSITION_ROWS + 1), max_tokens=1)
    retrying.wait_for_log(rf"violation site=positions .* value={POSITION_ROWS} low=0 high=1024 ")
    assert (
        complete(retrying, [5] * POSITION_ROWS, max_tokens=1).choices[0].finish_reason == "length"
    )


def test_a_grammar_and_bad_words_on_a_padded_vocabulary_raise_no_alarm(retrying):
    wait_until_parked(retrying)
    since, choices = len(retrying.log), {"structured_outputs": {"choice": ["yes", "no"]}}
    assert complete(retrying, PROMPTS[0], extra_body=choices).choices[0].text in ("yes", "no")
    message = {"role": "user", "content": PROMPTS[0]}
    complete(retrying, message, max_tokens=2, logprobs=True, extra_body={"bad_words": ["Paris"]})
    wait_until_parked(retrying)
    assert not re.search("bounds-guard (violation|healed|ended)", retrying.log[since:])
