import shutil
import subprocess

import pytest

from guard_telemetry.power.diagnose import observation


@pytest.fixture
def proc(tmp_path, monkeypatch):
    """A /proc of the host."""
    (tmp_path / "self/ns").mkdir(parents=True)
    (tmp_path / "self/ns/pid").symlink_to("pid:[4026531836]")
    monkeypatch.setattr(observation, "PROC", tmp_path)
    return tmp_path


@pytest.fixture
def holder(proc):
    """Starts a process of the given name that holds the first GPU open, and gives its pid."""
    started = []

    def start(name="VLLM::(Worker)"):
        (proc / name).symlink_to(shutil.which("sleep"))
        started.append(subprocess.Popen([proc / name, "120"]))
        (descriptors := proc / str(started[-1].pid) / "fd").mkdir(parents=True)
        (descriptors / "9").symlink_to("/dev/nvidia0")
        return started[-1].pid

    yield start
    for process in started:
        process.kill()
        process.wait()
