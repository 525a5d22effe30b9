"""What has been released. Entries may be added here, and never changed or removed.

The exact log lines are pinned in core/test_api.py and core/test_reader.py, and each stored format
by a file in data/.
"""

import dataclasses
import importlib
import inspect
import re

import pytest

from guard_telemetry import config
from guard_telemetry.cli import main, powerlog
from guard_telemetry.runtime import Stats
from guard_telemetry.violations import Violation

FLAGS = {
    "guard-telemetry demo": "output gpu simulate json",
    "guard-telemetry doctor": "url json no-gpu-trial",
    "guard-telemetry drill": "url site json",
    "guard-telemetry fit": "output polled gpu columns interval json",
    "guard-telemetry incidents": "request json",
    "guard-telemetry patch": "apply revert check diff venv",
    "guard-telemetry replay": "json plot duration rate-scale input-tokens output-tokens "
    "hash-tokens seed time-unit decimal date-order engines prefill-engines role schedule kv-blocks "
    "block-tokens chunk-tokens max-running speedup tails interval profile gpus price live uri name",
    "guard-telemetry serve": "uri host port all-hosts keep-dead within print",
    "guard-telemetry state": "uri max-age watch json",
    "powerlog compare": "idle-hours price within columns interval json",
    "powerlog cycle": "url output before load after model prompt concurrency max-tokens timeout "
    "within interval gpus label force json",
    "powerlog diagnose": "duration gpus columns interval json",
    "powerlog live": "interval gpus duration",
    "powerlog plot": "output title force within columns interval",
    "powerlog record": "output interval gpus duration label force before after",
    "powerlog report": "columns interval all-phases json",
    "powerlog verify": "within baseline max-idle-w columns interval json",
}
PARAMETERS = {
    "guard_telemetry:check": "site tensor low high fill",
    "guard_telemetry:check_pending": "",
    "guard_telemetry:drain": "timeout_s",
    "guard_telemetry:recent_violations": "",
    "guard_telemetry:start_reader": "",
    "guard_telemetry:stats": "",
    "guard_telemetry:step": "",
    "guard_telemetry:stop_reader": "",
    "guard_telemetry:suspended": "",
    "guard_telemetry.kernels:site": "name device",
    "guard_telemetry.state:StateReader": "uri max_age_s",
    "guard_telemetry.state:StateWriter": "uri engine_id",
    "guard_telemetry.state:compute_snapshot": "",
    # Source patches that are already applied call these.
    "guard_telemetry.engines.vllm:register": "",
    "guard_telemetry.engines.vllm:attach_scheduler": "scheduler",
    "guard_telemetry.engines.vllm:attach_worker": "worker",
}
IMPORTS = {
    "guard_telemetry": "GuardError __version__",
    "guard_telemetry.kernels": "guarded site",
    "guard_telemetry.state": "EnginePublisher StateReader StateWriter compute_snapshot",
    "guard_telemetry.replay.engine": "Engine Pass",
    "guard_telemetry.idle": "IdlePolicy",
    "guard_telemetry.reader": "Reader",
    # Installed entry points name these.
    "guard_telemetry.cli.main": "main",
    "guard_telemetry.cli.powerlog": "main",
    "guard_telemetry.engines.sglang": "register",
}
FIELDS = {
    Stats: "polls idle_skips steps_seen violations state error",
    Violation: "site count index value low high step row phase rank request_id drill",
}
GUARD_VARIABLES = "MODE FATAL_SITES REQUIRE INTERVAL IDLE_TAIL STATS LOG DRILL"
STATE_VARIABLES = "STATE_URI ID STATE_PERIOD_MS HUNG_AFTER_S URL"


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags_and_shows_examples(command, capsys):
    program, name = command.split()
    with pytest.raises(SystemExit):
        (powerlog if program == "powerlog" else main).main([name, "--help"])
    text = capsys.readouterr().out
    assert set(FLAGS[command].split()) <= set(re.findall(r"--([a-z-]+)", text))
    assert "example" in text


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_function_keeps_its_parameters(name):
    module, attribute = name.split(":")
    parameters = inspect.signature(getattr(importlib.import_module(module), attribute)).parameters
    expected = PARAMETERS[name].split()
    assert list(parameters)[: len(expected)] == expected


@pytest.mark.parametrize("module", IMPORTS)
def test_an_import_that_the_manual_shows_still_works(module):
    assert set(IMPORTS[module].split()) <= set(dir(importlib.import_module(module)))


@pytest.mark.parametrize("record", FIELDS)
def test_a_record_keeps_its_fields(record):
    assert set(FIELDS[record].split()) <= {each.name for each in dataclasses.fields(record)}


def test_every_variable_is_still_read():
    assert {f"VLLM_E2_GUARD_{name}" for name in GUARD_VARIABLES.split()} <= set(config.VARIABLES)
    state = {f"AGENTIC_ENGINE_{name}" for name in STATE_VARIABLES.split()} | {"AGENTIC_WORKER_ID"}
    assert state <= set(config.VARIABLES)
