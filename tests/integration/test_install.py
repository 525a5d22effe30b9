"""The package as users get it: from a wheel or a git URL, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.integration.conftest import CHECKOUT
from tests.integration.servers import VLLM_V1, VLLM_V2

PINS = CHECKOUT / "requirements" / "pins.txt"


def run(*words, cwd=None, env=None, status=0):
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with the working tree's files, so that a build leaves nothing in ours."""
    folder = tmp_path_factory.mktemp("repository")
    for name in run(
        "git", "ls-files", "-co", "--exclude-standard", cwd=CHECKOUT
    ).stdout.splitlines():
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_into_an_empty_environment_and_works(source, wheel, repository, tmp_path):
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{repository}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv" / "bin"

    def use(program, *words, status=0):
        return run(programs / program, *words, cwd=tmp_path, status=status)

    use("pip", "install", "--no-compile", "-c", PINS, f"guard-telemetry @ {url}")
    assert "torch" not in use("pip", "freeze").stdout
    for program in ("powerlog", "guard-telemetry"):
        assert use(program, "--version").stdout.startswith(f"{program} 0.")
        assert "examples:" in use(program, "--help").stdout
    assert "'demo' extra" in use("guard-telemetry", "demo", status=2).stderr
    assert json.loads(use("guard-telemetry", "serve", "--print", "dashboard").stdout)["panels"]
    diff = use("guard-telemetry", "patch", "--diff", "--venv", VLLM_V1.home).stdout
    assert "guard_telemetry" in diff
    plugins = "from importlib.metadata import distribution as d\n"
    plugins += "for point in d('guard-telemetry').entry_points: print(point.group, point.load())"
    assert {"vllm.general_plugins", "sglang.srt.plugins"} < set(
        use("python", "-c", plugins).stdout.split()
    )

    use("pip", "install", "--no-compile", "-c", PINS, f"guard-telemetry[demo] @ {url}")
    assert "stuck" in use("guard-telemetry", "demo").stdout
    recording = next(tmp_path.glob("demo-recordings/**/*idle-aware*.csv"))
    assert (
        json.loads(use("powerlog", "verify", recording, "--json").stdout)["verdict"] == "recovered"
    )
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize("engine", [VLLM_V1, VLLM_V2], ids=str)
def test_installing_beside_vllm_changes_none_of_its_packages(engine, wheel):
    pip = engine.home / "bin" / "pip"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    present = {
        each["name"].lower() for each in json.loads(run(pip, "list", "--format=json").stdout)
    }
    plan = run(pip, "install", "-qq", "--dry-run", "--report", "-", f"{wheel}[redis]", env=env)
    added = {each["metadata"]["name"].lower() for each in json.loads(plan.stdout)["install"]}
    assert "guard-telemetry" in added
    assert not added & present
