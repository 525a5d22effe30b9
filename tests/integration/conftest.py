import contextlib
import fcntl
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.integration.servers import HERE, Server

CHECKOUT = HERE.parents[1]
ENGINE_TIMEOUT_S = 1800  # the first test of an engine may have to build its environment


def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.timeout(ENGINE_TIMEOUT_S))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder with this checkout and the test plugins installed, for an engine's PYTHONPATH."""
    # Engines that start side by side on a small machine time each other out.
    with open(Path(tempfile.gettempdir()) / "guard-telemetry-engine-tests.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        target, source = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("source")
        shutil.copytree(CHECKOUT / "guard_telemetry", source / "guard_telemetry")
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(CHECKOUT / name, source)
        shutil.copytree(HERE / "plugin", source / "plugin")
        subprocess.run(
            [
                *(sys.executable, "-m", "pip", "install", "-qq", "--no-deps"),
                *("--no-build-isolation", "--target", target, source, source / "plugin"),
                *("-c", CHECKOUT / "requirements" / "pins.txt"),
                *("structlog", "nvidia-ml-py", "redis"),
            ],
            check=True,
        )
        yield target


@pytest.fixture(scope="session")
def launch(site, tmp_path_factory):
    """launch(engine, env, args) starts a `Server` of the test's own."""

    def start(engine, env=None, args=(), **options):
        return Server(engine, site, tmp_path_factory.mktemp(str(engine)), env, args, **options)

    return start


@pytest.fixture(scope="session")
def guarded(launch):
    """guarded(engine) is a ready server in `abort` mode, shared by all tests: leave it alive.

    Its incident log is `incidents.jsonl` in its folder.
    """
    env = {
        "VLLM_E2_GUARD_MODE": "abort",
        "VLLM_E2_GUARD_STATS": "1",
        "VLLM_E2_GUARD_IDLE_TAIL": "1",
        "VLLM_E2_GUARD_DRILL": "1",
        "VLLM_E2_GUARD_LOG": "incidents.jsonl",
    }
    servers = {}
    with contextlib.ExitStack() as stack:

        def server_of(engine):
            if engine not in servers:
                servers[engine] = stack.enter_context(launch(engine, env))
                servers[engine].wait_for_log("reader: 0 polls")  # before its first request
            return servers[engine]

        yield server_of
