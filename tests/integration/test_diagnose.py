"""`powerlog diagnose --url` against real engines. The servers are real; the GPU is scripted."""

import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.end_to_end import wait_until_parked
from tests.integration.servers import VLLM_V1, VLLM_V2, wait_until
from tests.integration.sglang_server import SGLANG
from tests.integration.test_cycle import POWERLOG
from tests.power.scripted_nvml import STUCK, driver  # noqa: F401


@pytest.fixture
def server(request, guarded, engine):
    """Beside a hot card. The server is shared, so it starts before the scripted driver is set."""
    server = guarded(engine)
    request.getfixturevalue("driver").add(pids=[1], **STUCK)
    return server


def diagnose(server, *words):
    command = [*POWERLOG, "diagnose", "--url", server.url, *words]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode in (0, 1, 3) and "Traceback" not in done.stderr, done.stderr
    return done.stdout


def findings(server, signature, duration_s=3):
    document = json.loads(diagnose(server, "--json", "--duration", str(duration_s)))
    return [each for each in document["gpus"][0]["findings"] if each["signature"] == signature]


@pytest.mark.parametrize("engine", [VLLM_V1], ids=str)
def test_a_thread_that_copies_while_vllm_is_idle_is_named_with_its_stack(server):
    (switch := server.folder / "copy").touch()
    try:
        assert server.complete("Hello")[0] == 200
        wait_until_parked(server)
        (suspect,) = findings(server, "waking_thread")
        text = diagnose(server, "--duration", "2")
    finally:
        switch.unlink()
    assert suspect["thread"] == "copier" and 5 < suspect["wakeups_per_s"] < 60
    assert suspect["stack"][-1].endswith("in copy_counters") and "suspect" in suspect["cause"]
    assert suspect["stack"][-1] in text
    assert "copy_counters" not in server.get("/metrics")[1]


@pytest.mark.parametrize(
    ("engine", "path"), [(VLLM_V2, "/health_generate"), (SGLANG, "/health")], ids=str
)
def test_a_probe_is_named_with_its_route_and_period_and_no_thread_is_blamed(server, path):
    enough, answers = threading.Event(), []

    def probe():
        while not enough.wait(1.5):
            answers.append(server.get(path))

    with ThreadPoolExecutor() as pool:
        probing = pool.submit(probe)
        try:
            wait_until(lambda: len(answers) >= 2, 120, "two probes")
            document = json.loads(diagnose(server, "--json", "--duration", "5"))
        finally:
            enough.set()
        probing.result()
    assert {status for status, _ in answers} == {200}
    found = {each["signature"]: each for each in document["gpus"][0]["findings"]}
    assert found["health_probe"]["route"] == f"GET {path}"
    assert found["health_probe"]["period_s"] >= 1.5
    assert not found.keys() & {"waking_thread", "requests"}, found
