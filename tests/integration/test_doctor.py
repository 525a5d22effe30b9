"""The doctor, in the environments of real engines and against their running servers."""

import json
import subprocess

import pytest

from guard_telemetry.sites import ENGINE_SITES
from tests.integration.end_to_end import command, next_stats, wait_until_parked
from tests.integration.servers import VLLM_V1, VLLM_V2, engine_env
from tests.integration.sglang_server import SGLANG, SITES


def sites_of(engine):
    return SITES if engine is SGLANG else ENGINE_SITES


def doctor_beside(engine, site, **env):
    done = subprocess.run(
        [engine.home / "bin" / "python", "-m", "guard_telemetry", "doctor", "--json"],
        env=engine_env(engine, site, env),
        cwd=site,
        stdout=subprocess.PIPE,
    )
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize("engine", [VLLM_V1, VLLM_V2, SGLANG], ids=str)
def test_it_finds_every_seam_and_site_of_a_real_engine(engine, site):
    name = str(engine).partition("-")[0]
    status, report = doctor_beside(engine, site)
    found = report["engines"][name]
    assert status == 0, report["findings"]
    assert (found["version"], found["sites"]) == (engine.version, list(sites_of(engine)))
    assert found["plugin_loads"] and not any(found["missing_seams"].values())

    status, report = doctor_beside(engine, site, **{f"{name.upper()}_PLUGINS": "another"})
    assert status == 1 and not report["engines"][name]["plugin_loads"]


@pytest.mark.parametrize("engine", [VLLM_V1, SGLANG], ids=str)
def test_it_says_that_a_server_is_guarded_and_lets_its_reader_sleep(engine, guarded):
    server = guarded(engine)
    wait_until_parked(server)
    steps = next_stats(server, 1)[0][3]
    done = command("doctor", "--url", server.url, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["guarded"] and report["ranks"][0]["sites"] == sorted(sites_of(engine))
    assert ("/health runs a forward pass" in done.stdout) == (engine is SGLANG)
    assert next_stats(server, 2)[-1][3] == steps
