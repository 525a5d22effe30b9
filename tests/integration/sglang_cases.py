"""What the tests of SGLang share: its native API, and what every configuration must show."""

import json
import random
import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

from guard_telemetry.state import StateReader
from tests.integration.end_to_end import BAD
from tests.integration.servers import wait_until
from tests.integration.sglang_server import ADMIN_KEY, CHUNK_TOKENS

OUT_OF_VOCABULARY = 999_999
LONG = 2 * CHUNK_TOKENS + 20


def new_prompt(seed, tokens=12):
    """Token ids that no other prompt begins with."""
    return random.Random(seed).sample(range(1000, 40_000), tokens)


def generate(server, input_ids, max_tokens=3, **fields):
    """A greedy /generate: its status, and its answer."""
    sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    status, text = server.post(
        "/generate", {"input_ids": input_ids, "sampling_params": sampling, **fields}
    )
    return status, json.loads(text) if status else text


def administer(server, action, **fields):
    status, text = server.post(f"/{action}", fields, {"Authorization": f"Bearer {ADMIN_KEY}"})
    assert status == 200, text


def cached_tokens(server, input_ids):
    status, answer = generate(server, input_ids, max_tokens=1)
    assert status == 200, answer
    return answer["meta_info"]["cached_tokens"]


def records(server):
    return StateReader((server.folder / "state").as_uri(), max_age_s=30).read_all()


def record_where(server, condition, what):
    def find():
        return next((record for record in records(server).values() if condition(record)), None)

    return wait_until(find, 30, lambda: f"{what} in {records(server)}")


def settled_record(server):
    return record_where(server, lambda r: r["idle_s"] > 0.5 and not r["num_running"], "idleness")


def assert_no_hook_failed(server):
    assert not re.search(r"bounds-guard hook on|state is NOT|snapshot failed", server.log)


def assert_a_repair_stays_out_of_the_cache(server, status, tokens, suffix="", site="positions"):
    prompt, since = new_prompt(f"repaired {tokens} {suffix} {site}", tokens), len(server.log)
    assert generate(server, prompt, rid=f"fault-{site}-{BAD}{suffix}")[0] == status
    assert cached_tokens(server, prompt) == 0
    assert cached_tokens(server, prompt) == tokens - 1, "the cache must work for a clean request"
    assert "emptied" not in server.log[since:]
    server.wait_for_log(f"violation site={site}", since=since)


def assert_overflowing_embeddings_are_a_400(server, width):
    """SGLang's GPT-2 takes no embeddings, so this needs a server with the tiny model."""

    def score(value):
        body = {"query": [1, 7, 2], "items": [[3]], "label_token_ids": [4, 5]}
        overrides = {"embed_override_token_id": 7, "query_embed_overrides": [[value] * width]}
        return server.post("/v1/score", body | overrides | {"model": server.model})

    since, (status, text) = len(server.log), score(1e39)
    assert (status, "embeddings make the model" in text) == (400, True), text
    assert score(0.5)[0] == 200
    assert not re.search("violation|evicted|emptied", server.log[since:])


def assert_table_hits_spoil_no_other_answer(server, hit_status, suffix="", requests=96):
    """Ten clients keep the queue full, and turn the pool over several times.

    Every eighth request has a bad table entry, in its prefill or in a decode step. Where it is
    healed, its answer must be right too.
    """

    def ask(number, rid=None):
        status, answer = generate(
            server,
            new_prompt(f"busy {number % 3}", 16),
            rid=rid,
            extra_key=secrets.token_hex(),  # so that it shares no KV
            return_logprob=True,
        )
        if status != 200:
            return status, None
        return status, [logprob for logprob, *_ in answer["meta_info"]["output_token_logprobs"]]

    def ask_or_hit(number):
        fault = f"{number}-fault-block_table-{BAD}{suffix}{'-decode' * (number % 16 == 0)}-once"
        return ask(number, None if number % 8 else fault)

    clean, since = [ask(number)[1] for number in range(3)], len(server.log)
    with ThreadPoolExecutor(10) as clients:
        answers = list(clients.map(ask_or_hit, range(requests)))
    wrong = [
        number
        for number, answer in enumerate(answers)
        if (number % 8 or hit_status == 200)
        and answer != (200, pytest.approx(clean[number % 3], abs=1e-3))
    ]
    assert wrong == [], f"{len(wrong)} wrong answers"
    assert {status for status, _ in answers[::8]} == {hit_status}
    assert "emptied" not in server.log[since:]
    settled_record(server)  # SGLang counts its pool when idle, and stops if a slot is missing
    assert ask(0) == (200, pytest.approx(clean[0], abs=1e-3))
