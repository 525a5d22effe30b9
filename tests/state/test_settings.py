import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard_telemetry.config import DEFAULT_URI, Settings, StateSettings, uri_to_read
from guard_telemetry.errors import InputError
from guard_telemetry.state.store import open_store


def test_empty_values_mean_the_defaults():
    settings = StateSettings.from_env({"AGENTIC_ENGINE_STATE_URI": " ", "AGENTIC_ENGINE_ID": ""})
    assert (settings.uri, settings.period_s) == (None, 0.05)
    assert settings.engine_id == f"engine_{os.getpid()}"
    assert uri_to_read(None, {}) == DEFAULT_URI


def test_the_engine_id_comes_before_the_worker_id():
    env = {"AGENTIC_WORKER_ID": "worker"}
    assert StateSettings.from_env(env).engine_id == "worker"
    assert StateSettings.from_env(env | {"AGENTIC_ENGINE_ID": " engine "}).engine_id == "engine"
    unused = {"AGENTIC_WORKER_ID": "a/b", "AGENTIC_ENGINE_ID": "engine"}
    assert StateSettings.from_env(unused).engine_id == "engine"


def test_the_guard_and_the_publisher_each_read_only_their_own_variables():
    assert Settings.from_env({"AGENTIC_ENGINE_ID": "a/b"}) == Settings()
    env = {"VLLM_E2_GUARD_MODE": "loud", "AGENTIC_ENGINE_STATE_PERIOD_MS": "20"}
    assert StateSettings.from_env(env) == StateSettings(period_s=0.02)


def test_data_parallel_ranks_get_distinct_ids():
    settings = StateSettings(engine_id="a")
    assert [settings.id_of(rank) for rank in range(3)] == ["a", "a_dp1", "a_dp2"]


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        *(("AGENTIC_ENGINE_STATE_PERIOD_MS", value) for value in ("-1", "nan", "inf", "50ms")),
        *(("AGENTIC_ENGINE_STATE_URI", v) for v in ("/tmp", "file://dir", "http://a", "redis://")),
        ("AGENTIC_ENGINE_STATE_URI", "redis://localhost:port/0"),
        ("AGENTIC_ENGINE_HUNG_AFTER_S", "0"),
        ("AGENTIC_ENGINE_ID", "../x"),
        ("AGENTIC_WORKER_ID", "a/b"),
    ],
)
def test_a_bad_value_is_named_with_its_variable(variable, value):
    with pytest.raises(ValueError, match=f"{variable}='{value}'"):
        StateSettings.from_env({variable: value})


def test_a_file_uri_may_spell_its_path_either_way():
    assert open_store(" FILE://localhost/a%20b/c#d ").directory == "/a b/c#d"


@given(
    st.sampled_from(["redis://:{}@localhost/0", "rediss://u:{}@localhost", "redis:{}@localhost"])
    | st.sampled_from(["redis://localhost?password={}", "redis://localhost/x?password={}"]),
    st.text("/?#@:%[]12 \n", max_size=4),
)
def test_no_password_shows_in_a_name_or_an_error(template, odd_characters):
    uri = template.format(f"sesame{odd_characters}sesame")
    try:
        shown = open_store(uri).name + repr(StateSettings(uri))
    except InputError as error:
        shown = str(error)
    try:
        StateSettings.from_env({"AGENTIC_ENGINE_STATE_URI": uri})
    except InputError as error:
        shown += str(error)
    assert "sesame" not in shown


@given(st.sampled_from(["", "file://", "redis://", "redis://localhost?"]), st.text())
def test_any_text_is_a_store_or_a_clear_error(start, rest):
    try:
        assert "://" in open_store(start + rest).name
    except InputError as error:
        assert "\n" not in str(error)


def test_an_unknown_redis_option_is_refused_at_the_start():
    with pytest.raises(InputError, match="colour"):
        open_store("redis://localhost?colour=red")
