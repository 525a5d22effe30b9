"""A server and its engine as two real processes, with no model between them."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import pytest

from guard_telemetry.state import EnginePublisher, StateReader, lifeline
from guard_telemetry.state.guard_metrics import samples
from tests.integration.servers import wait_until

SERVER = """
import os, sys, time
from guard_telemetry.engines import telemetry
from guard_telemetry.config import StateSettings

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


SGLANG_SERVER = """
import os, signal, sys, types
from guard_telemetry.engines import telemetry
from guard_telemetry.engines.sglang import history, seams, server
from guard_telemetry.state import StateWriter
from guard_telemetry.config import StateSettings

def module_of(seam, **names):
    name = seam.owner.partition(":")[0]
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(names)
    return module

class SignalHandler:
    def sigterm_handler(self): pass

module_of(seams.SIGNALS, SignalHandler=SignalHandler)
process = module_of(seams.PROCESSES, kill_process_tree=lambda pid: os.kill(pid, signal.SIGKILL))
telemetry.announce_server("127.0.0.1", 1)
print(telemetry.private_folder(), flush=True)
server._watch_for_sigterm()
with history.launching():
    launch_id = os.environ["_GUARD_TELEMETRY_LAUNCH_ID"]
    StateWriter(StateSettings.from_env().uri, "a").publish({"launch_id": launch_id})
if sys.argv[1] == "stopped":
    SignalHandler().sigterm_handler()
process.kill_process_tree(os.getpid())
"""


@pytest.mark.parametrize(("how", "left"), [("stopped", []), ("crashed", ["a.json"])])
def test_a_server_that_kills_itself_leaves_a_record_only_after_a_crash(tmp_path, how, left):
    env = {"AGENTIC_ENGINE_STATE_URI": (tmp_path / "store").as_uri()}
    env["VLLM_E2_GUARD_HISTORY_DIR"] = str(tmp_path)
    command = [sys.executable, "-c", SGLANG_SERVER, how]
    server = subprocess.run(command, env=os.environ | env, capture_output=True, text=True)
    shutil.rmtree(server.stdout.strip(), ignore_errors=True)
    assert server.returncode == -signal.SIGKILL, server.stderr
    assert os.listdir(tmp_path / "store") == left


@contextlib.contextmanager
def holding(folder):
    """A process that has made this its private folder."""
    folder.mkdir()
    code = f"from {lifeline.__name__} import *; hold({str(folder)!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:
        server.stdout.readline()
        try:
            yield folder
        finally:
            server.kill()


@pytest.mark.parametrize(("is_stopping", "left"), [(True, []), (False, ["a.last"])])
def test_an_error_is_no_death_once_the_server_is_ending_the_engine(tmp_path, is_stopping, left):
    store = tmp_path / "store"
    with holding(tmp_path / "server") as folder:
        publisher = EnginePublisher(store.as_uri(), "a", server=lifeline.Lifeline(folder))
        wait_until((store / "a.json").exists, 30, "the record")
        if is_stopping:
            lifeline.mark_stopping(folder)
        publisher.close(ChildProcessError("a worker died"))
        wait_until(lambda: os.listdir(store) == left, 30, lambda: os.listdir(store))


def test_only_the_folder_of_a_server_that_was_killed_a_while_ago_is_removed(tmp_path):
    with holding(tmp_path / "killed"), holding(tmp_path / "just killed"):
        (tmp_path / "of a release with no lock").mkdir()
    with holding(tmp_path / "alive"):
        for name in ("killed", "alive", "of a release with no lock"):
            os.utime(tmp_path / name, (0, 0))
        lifeline.remove_abandoned(list(tmp_path.iterdir()))
    assert sorted(os.listdir(tmp_path)) == ["alive", "just killed", "of a release with no lock"]
