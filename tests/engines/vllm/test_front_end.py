"""What is said of vLLM's Rust front end. tests/integration/test_doctor.py serves from it."""

import pytest

from guard_telemetry.engines.vllm import front_end
from guard_telemetry.engines.vllm.front_end import AUTO, RUST, VARIABLE


@pytest.mark.parametrize(
    ("choice", "is_plugin", "loss"),
    [
        *(("", True, None), ("0", True, None), ("1", True, RUST), ("1", False, RUST)),
        *((" Auto", True, AUTO), ("auto", False, RUST)),
    ],
)
def test_the_loss_follows_the_choice_of_front_end(choice, is_plugin, loss):
    assert front_end.loss({VARIABLE: choice}, is_plugin) == loss


@pytest.mark.parametrize(
    ("plugins", "resolved", "said"),
    [
        *(("guard_telemetry", "0", [AUTO]), ("guard_telemetry", "1", [AUTO, RUST])),
        *(("", "0", []), ("", "1", [RUST])),
    ],
)
def test_a_start_in_auto_says_each_loss_once(monkeypatch, caplog, plugins, resolved, said):
    front_end._warn_once.cache_clear()
    monkeypatch.setenv("VLLM_PLUGINS", plugins)
    for choice in ("auto", resolved, resolved):
        monkeypatch.setenv(VARIABLE, choice)
        front_end.say_what_is_lost()
    assert [each for each in (AUTO, RUST) for line in caplog.messages if each.what in line] == said
