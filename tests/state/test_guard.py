import json
from dataclasses import replace
from pathlib import Path

import pytest

from guard_telemetry.state.guard import Guarding, GuardState, engine_guarding
from guard_telemetry.state.record import Key, decode, encode

GOOD = GuardState("e", 0, True, "retry", sites=["token_ids"], violations={"token_ids": 1})
LOST = replace(GOOD, lost={"ending requests": "a hook failed"})
IDLE = replace(GOOD, active=False)


@pytest.mark.parametrize(
    ("state", "guarding", "guarded"),
    [
        (GOOD, Guarding.FULLY, True),
        (replace(GOOD, off={"logits": "skipped"}), Guarding.FULLY, True),
        (LOST, Guarding.PARTLY, False),
        (replace(LOST, failing=True), Guarding.FAILING, False),
        (IDLE, Guarding.NOT_ACTIVE, False),
        (replace(IDLE, mode="off"), Guarding.TURNED_OFF, False),
        (replace(GOOD, active=None), Guarding.NOT_YET, None),
    ],
)
def test_a_rank_is_guarded_only_if_nothing_is_lost(state, guarding, guarded):
    record = decode(encode({"ts": 0, **state.to_record()}))
    assert GuardState.from_record(Key("e", 0), record) == state
    assert (state.guarding, state.guarded, record["guarded"]) == (guarding, guarded, guarded)


@pytest.mark.parametrize(
    ("ranks", "num_ranks", "guarding"),
    [
        ([GOOD, GOOD], 2, Guarding.FULLY),
        ([GOOD, LOST], 2, Guarding.PARTLY),
        ([GOOD], 2, Guarding.RANKS_MISSING),
        ([GOOD, IDLE], None, Guarding.RANKS_MISSING),
        ([replace(GOOD, failing=True)], 2, Guarding.FAILING),
        ([IDLE], 2, Guarding.NOT_ACTIVE),
        ([], 2, Guarding.NOT_YET),
    ],
)
def test_an_engine_is_as_guarded_as_its_worst_rank(ranks, num_ranks, guarding):
    assert engine_guarding(ranks, num_ranks) is guarding


@pytest.mark.parametrize("bad", ["2", [[]], {"a": []}, -1, 2**70])
@pytest.mark.parametrize(
    ("name", "unknown"),
    [("active", None), ("polls", None), ("sites", []), ("violations", {}), ("lost", {})],
)
def test_a_field_of_the_wrong_type_is_unknown_and_hides_no_other(name, unknown, bad):
    state = GuardState.from_record(Key("e", 0), GOOD.to_record() | {name: bad})
    assert state == replace(GOOD, **{name: unknown})


def test_a_released_record_opens_and_a_new_one_keeps_each_of_its_fields():
    released = json.loads((Path(__file__).parents[1] / "data/state-v1/example.0.guard").read_text())
    state = GuardState.from_record(Key("example", 0), released)
    assert (state.guarded, state.healed, state.lost) == (True, None, {})
    again = state.to_record() | {"sites": released["sites"]}
    changed = {name for name in released if again.get(name) != released[name]}
    assert changed == {"ts", "host", "pid", "launch_id", "last_violation_ts"}
