"""`cycle` and its client against a scripted server. The real engines are in tests/integration."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pandas as pd
import pytest

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.client import Client, ServerError
from tests.power.scripted_nvml import BUSY, IDLE

SHORT = ("--before", 0.1, "--load", 0.3, "--after", 0.2, "--interval", 0.02, "--concurrency", 1)
TOKEN, LAST = {"choices": [{"text": "a"}]}, {"choices": [{"text": "", "finish_reason": "length"}]}
ANSWER = [TOKEN, LAST, {"choices": [], "usage": {"completion_tokens": 2}}]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.append(self.headers["Authorization"])
        self.reply(self.server.status, '{"data": [{"id": "tiny"}]}')

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status, events = self.server.answer(self.path)
        self.reply(status, "".join(f"data: {json.dumps(event)}\n\n" for event in events))

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    for name in ("VLLM_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.status, http.keys, http.bodies, http.answer = 200, [], [], lambda _: (200, ANSWER)
        http.url = f"http://127.0.0.1:{http.server_port}"
        http.handle_error = lambda *_: None  # a client that timed out has hung up
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()


def test_a_cycle_gives_the_verdict_and_the_servers_figures(server, driver, powerlog, tmp_path):
    gpu, path = driver.add(pids=[7]), tmp_path / "run.csv"

    def work(_):
        gpu.set(**BUSY).send_xid(13)
        time.sleep(0.4)
        gpu.set(**IDLE)
        return 200, ANSWER

    server.answer = work
    result = powerlog(
        "cycle", "--url", server.url + "/v1/", "-o", path, *SHORT, "--after", 3.5, "--json"
    )
    document, serving = result.json, result.json["serving"]
    assert (result.status, document["verdict"], document["xids"]) == (0, "recovered", [13])
    assert (serving["requests"], serving["output_tokens"]) == (1, 2)
    assert 200 < serving["joules_per_token"] * serving["tokens_per_s"] < 341
    assert min(serving["first_token_s"], serving["first_token_after_idle_s"]) >= 0.4
    assert server.bodies[0]["prompt"] != server.bodies[1]["prompt"]
    assert "load: 0.3 s" in result.err
    assert list(pd.read_csv(path).phase.unique()) == ["baseline", "load", "recovery"]
    assert powerlog("compare", path, path, "--json").json["runs"][1]["serving"] == serving
    assert "First token after idle" in powerlog("compare", path, path).out


@pytest.mark.parametrize(
    "failure",
    [(500, []), (200, [TOKEN]), (200, [TOKEN, {"error": {"message": "dead"}}]), (200, [[1]])],
    ids=["refuses", "breaks off", "sends an error", "talks nonsense"],
)
@pytest.mark.parametrize("phase", ["load", "recovery"])
def test_a_server_that_fails_is_an_error_and_no_idle_phase(
    server, driver, powerlog, tmp_path, failure, phase
):
    driver.add()
    path = tmp_path / "run.csv"
    server.answer = lambda _: failure if f",{phase}," in path.read_text() else (200, ANSWER)
    result = powerlog("cycle", "--url", server.url, "-o", path, *SHORT)
    assert (result.status, result.out) == (2, "")
    assert "the cycle failed" in result.err.splitlines()[-1]
    later = powerlog("verify", path)
    assert (later.status, "broken off" in later.out) == (3, True)


def test_a_server_on_other_gpus_earns_no_pass_and_no_joules(server, driver, powerlog, tmp_path):
    driver.add()
    result = powerlog("cycle", "--url", server.url, "-o", tmp_path / "a", *SHORT, "--json")
    assert (result.status, result.json["serving"]["joules_per_token"]) == (3, None)


def test_a_server_that_only_chats_is_asked_that_way(server, driver, powerlog, tmp_path):
    driver.add()
    server.answer = lambda path: (200, ANSWER) if "chat" in path else (404, [])
    out = powerlog("cycle", "--url", server.url, "-o", tmp_path / "a", *SHORT).out
    assert "Tokens per second" in out
    assert "messages" in server.bodies[-1]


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


@pytest.mark.parametrize("url", ["", "file:///tmp", "http://", "http://x:port", "http://a:b@x"])
def test_an_address_that_cannot_be_used_is_refused_before_any_request(url):
    with pytest.raises(InputError):
        Client(url)
