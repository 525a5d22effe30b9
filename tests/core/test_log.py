import logging

import pytest

from guard_telemetry.log import LOGGER_NAME, log, make_visible


@pytest.fixture
def loggers(monkeypatch):
    """Ours and a host's, both as they are before anything sets them up."""
    ours, host = logging.getLogger(LOGGER_NAME), logging.getLogger("a_host")
    levels = [(logger, logger.level) for logger in (ours, host)]
    for logger, _ in levels:
        monkeypatch.setattr(logger, "handlers", [])
        monkeypatch.setattr(logger, "propagate", False)
        logger.setLevel(logging.NOTSET)
    yield ours, host
    for logger, level in levels:
        logger.setLevel(level)


def test_a_host_that_sets_up_its_log_after_loading_us_still_shows_our_lines(loggers, caplog):
    _, host = loggers
    make_visible(host.name)
    host.setLevel(logging.INFO)
    host.addHandler(caplog.handler)
    make_visible(host.name)
    log.info("started")
    assert caplog.messages == ["started"]


def test_a_level_that_the_user_gave_us_stays(loggers):
    ours, host = loggers
    ours.setLevel(logging.ERROR)
    host.setLevel(logging.INFO)
    make_visible(host.name)
    assert ours.level == logging.ERROR
