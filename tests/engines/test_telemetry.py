"""A server and its engine as two real processes, with no model between them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from guard_telemetry.state import StateReader
from guard_telemetry.state.guard_metrics import samples
from tests.integration.servers import wait_until

SERVER = """
import os, sys, time
from guard_telemetry.engines import telemetry
from guard_telemetry.state import StateSettings

telemetry.announce_server("127.0.0.1", 1)
if not os.fork():
    if publisher := telemetry.publish_engine(StateSettings.from_env(), "a", {}):
        publisher.update(lambda: {"pending_prefill_tokens": 7})
    print(telemetry.private_folder(), publisher is not None, flush=True)
    time.sleep(120)
    os._exit(0)
for _ in sys.stdin:
    from prometheus_client import generate_latest
    print(generate_latest(telemetry.GuardCollector()).decode().replace("\\n", "|"), flush=True)
"""


@contextlib.contextmanager
def serving(**env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, env=os.environ | env, start_new_session=True, **pipes) as server:
        folder, server.publishes = server.stdout.readline().split()
        try:
            yield server
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            shutil.rmtree(folder, ignore_errors=True)


def page(server):
    print(file=server.stdin, flush=True)
    found = samples(server.stdout.readline().replace("|", "\n"), "guard_telemetry_engine_")
    return {sample.name.removeprefix("guard_telemetry_engine_"): sample.value for sample in found}


def test_with_no_store_a_router_finds_the_load_on_the_engines_own_page():
    with serving() as server:
        series = wait_until(lambda: (now := page(server)).get("ready") and now, 30, "the record")
    assert series["pending_prefill_tokens"] == 7


def test_with_the_guard_off_and_no_store_nothing_is_watched():
    with serving(VLLM_E2_GUARD_MODE="off") as server:
        assert (server.publishes, page(server)) == ("False", {})


@pytest.mark.parametrize("is_killed", [True, False])
def test_an_engine_that_outlives_its_server_stops_saying_ready(tmp_path, is_killed):
    uri = tmp_path.as_uri()
    routers, people = StateReader(uri, 600), StateReader(uri, 600, with_dead=True)
    with serving(AGENTIC_ENGINE_STATE_URI=uri) as server:
        wait_until(lambda: routers.read_all().get("a", {}).get("status") == "ready", 30, "ready")
        if is_killed:
            server.kill()  # and not waited for: a zombie counts as gone
        else:
            server.stdin.close()
            server.wait(30)
        wait_until(lambda: not routers.read_all(), 30, "the record to go")
        if is_killed:
            assert "server was killed" in wait_until(people.read_all, 30, "its last")["a"]["reason"]
        else:
            assert people.read_all() == {}
