import json
from typing import NamedTuple

import pytest

from guard_telemetry.cli.powerlog import main
from tests.power.scripted_nvml import driver  # noqa: F401


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def powerlog(capsys):
    """Runs the command in this process."""

    def run(*words):
        status = main([str(word) for word in words])
        return Result(status, *capsys.readouterr())

    return run
