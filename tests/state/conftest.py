import logging

import pytest

from guard_telemetry.log import LOGGER_NAME


@pytest.fixture(autouse=True)
def no_crashes(default_settings, monkeypatch, tmp_path_factory):
    """A step history of the test's own, so that this machine's crashes stay out of it."""
    monkeypatch.setenv("VLLM_E2_GUARD_HISTORY_DIR", str(tmp_path_factory.mktemp("history")))


@pytest.fixture
def uri(tmp_path):
    return f"file://{tmp_path}/store"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.fixture
def logged():
    """The package's log records, wherever an earlier test has routed them."""
    logger, records = logging.getLogger(LOGGER_NAME), []
    handler, level = logging.Handler(), logger.level
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield records
    logger.removeHandler(handler)
    logger.setLevel(level)
