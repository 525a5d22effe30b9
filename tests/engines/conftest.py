import pytest

from guard_telemetry.engines import stop
from guard_telemetry.runtime import guard


class Halted(BaseException):
    """In place of the end of the process. No hook contains it."""


@pytest.fixture(autouse=True)
def stops(request, monkeypatch):
    """Why the guard would have ended this process."""
    messages = []

    def halt(message):
        raise Halted(message)

    if request.module.__name__ != "tests.engines.test_stop":
        monkeypatch.setattr(stop, "end_process", messages.append)
        monkeypatch.setattr(stop, "halt", halt)
    yield messages
    guard.activity.stop_message = None
