"""`powerlog cycle` against real vLLM. The server is real; the GPU beside it is scripted."""

import json
import re
import subprocess
import sys
import time

import pytest

from guard_telemetry.inputs.client import Client, ServerError
from tests.integration.servers import VLLM_V1
from tests.power.scripted_nvml import BUSY, IDLE, driver  # noqa: F401

POWERLOG = (sys.executable, "-c", "from guard_telemetry.cli.powerlog import main; exit(main())")


def generated_tokens(server):
    counts = re.findall(r"^vllm:generation_tokens_total\S* (\S+)", server.get("/metrics")[1], re.M)
    return sum(map(float, counts))


def test_a_cycle_counts_the_tokens_that_the_server_counted(guarded, driver, tmp_path):  # noqa: F811
    server, gpu = guarded(VLLM_V1), driver.add(pids=[1])
    tokens_before = generated_tokens(server)
    words = ("--before", "1", "--load", "3", "--after", "5", "--max-tokens", "8", "--json")
    command = [*POWERLOG, "cycle", "--url", server.url, "-o", tmp_path / "run.csv", *words]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        for step in run.stderr:
            gpu.set(**BUSY if step.startswith("load") else IDLE)
        document = json.loads(run.stdout.read())
    serving = document["serving"]
    assert (run.returncode, document["verdict"], document["model"]) == (
        0,
        "recovered",
        server.model,
    )
    assert serving["requests"] >= 4
    time.sleep(1)  # the server updates its metrics after it has answered
    # The one request after idle is no part of the load.
    assert 1 <= generated_tokens(server) - tokens_before - serving["output_tokens"] <= 8
    assert serving["joules_per_token"] * serving["tokens_per_s"] == pytest.approx(340, rel=0.1)
    assert 0 < serving["first_token_s"] <= serving["first_token_p95_s"]
    assert serving["first_token_after_idle_s"] > 0


def test_a_request_that_the_server_refuses_is_an_error_in_its_words(guarded):
    client = Client(guarded(VLLM_V1).url)
    with pytest.raises(ServerError, match=r"answered 400.*256") as caught:
        client.complete(client.first_model(), "Hello", max_tokens=100_000)
    assert caught.value.status == 400
