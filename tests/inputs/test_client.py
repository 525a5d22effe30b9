import time

import pytest

from guard_telemetry.errors import InputError
from guard_telemetry.inputs import client
from guard_telemetry.inputs.client import Client, ServerError
from tests.inputs.scripted_server import LAST, server  # noqa: F401

# ruff: noqa: F811


def test_the_key_is_sent_and_never_shown_or_handed_on_by_a_redirect(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    server.status, server.answer = 302, lambda _: (400, ["bad key sk-made-up\x1b"])
    with pytest.raises(ServerError, match="redirects"):
        Client(server.url).first_model()
    assert server.keys == ["Bearer sk-made-up"]
    with pytest.raises(ServerError, match=r"400.*bad key \*\*\*"):
        Client(server.url).complete("tiny", "hi", 1)


def test_a_missing_key_and_a_silent_server_are_named(server):
    server.status = 401
    with pytest.raises(ServerError, match="VLLM_API_KEY"):
        Client(server.url).first_model()
    server.answer = lambda _: time.sleep(0.3) or (200, [])
    with pytest.raises(ServerError, match=r"no answer.*timed out"):
        Client(server.url, timeout_s=0.05).complete("tiny", "hi", 1)


@pytest.mark.parametrize(
    "url", ["", "file:///tmp", "http://", "http://x:port", "http://a:b@x", "x:99999"]
)
def test_an_address_that_cannot_be_used_is_refused_before_any_request(url):
    with pytest.raises(InputError):
        Client(url)


def test_a_completion_may_hold_any_line_separator(server):
    server.answer = lambda _: (200, [{"choices": [{"text": "a\u2028b\x85c\n"}]}, LAST])
    assert Client(server.url).complete("tiny", "hi", 1).text == "a\u2028b\x85c\n"


def test_a_server_on_this_machine_is_not_asked_through_a_proxy(server, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "unusable://")
    assert Client(server.url).first_model() == "tiny"


def test_an_answer_past_the_limit_is_refused(server, monkeypatch):
    monkeypatch.setattr(client, "_MAX_BODY_BYTES", 10)
    with pytest.raises(ServerError, match="it sent over"):
        Client(server.url).first_model()
