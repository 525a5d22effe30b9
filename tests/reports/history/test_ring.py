import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard_telemetry.reports.history import explain, ring
from guard_telemetry.reports.history.folder import Description, Failure, RankRecord
from guard_telemetry.reports.history.parting import find_parting
from guard_telemetry.reports.history.ring import Ring, read_ring

ABOUT = Description(0, "engine", 60.0)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """written(steps) reads back a new ring. A step is its ids, and all but the last have ended."""
    path = tmp_path_factory.mktemp("ring") / "ring"

    def write(steps, last_runs=False):
        with open(path, "w+b") as file:
            writer = Ring(file.fileno())
        for number, ids in enumerate(steps, start=1):
            rows = range(len(ids))
            slot = writer.begin(number, ring.MIXED, ids, sum(rows), 0, [*rows], [*rows])
            if number < len(steps) or not last_runs:
                writer.words[slot + ring.RUNNING_SINCE] = 0
        assert path.stat().st_size == ring.FILE_BYTES
        return read_ring(path)

    return write


def test_the_ring_keeps_the_last_steps_in_order(written):
    slots = written([[f"r{n}"] for n in range(1, 101)])
    assert [(s.step, s.request_ids) for s in slots] == [(n, [f"r{n}"]) for n in range(70, 101)]


@given(st.lists(st.text(st.characters(), max_size=300), min_size=1, max_size=5))
def test_whatever_the_ids_no_request_gets_anothers_counts(written, ids):
    requests = explain.step_of(written([ids])[0], ABOUT, 99, None).requests
    for row, request in enumerate(requests):
        assert request.computed_tokens in (row, None)
    if all(each.isprintable() for each in ids):
        assert [request.id for request in requests] == [each[:256] for each in ids]


def test_a_huge_batch_or_id_spoils_no_other_step_or_request(written):
    many = [f"request-{n}" for n in range(5000)]
    first, huge, long, last = written([["a"], many, ["x" * 10**6, "short"], ["z"]])
    assert (huge.request_count, huge.request_ids) == (5000, many[: ring.MAX_REQUESTS])
    assert (first.request_ids, long.request_ids[1], last.request_ids) == (["a"], "short", ["z"])


def test_writing_a_step_calls_nothing_that_could_enter_the_kernel_or_wait(tmp_path):
    with open(tmp_path / "ring", "w+b") as file:
        writer = Ring(file.fileno())
    step, called = (1, ring.DECODE, ["a"], 1, 0, [5], ()), set()
    writer.begin(*step)
    sys.setprofile(lambda _, event, call: event == "c_call" and called.add(call.__name__))
    writer.begin(*step)
    sys.setprofile(None)
    assert called == {"len", "join", "encode", "monotonic", "pack_into", "setprofile"}


def test_ranks_part_at_the_first_step_whose_batches_differ(written):
    left, right = [["a"], ["a", "b"], ["a", "b"]], [["a"], ["a"], ["a", "b"]]
    assert find_parting({0: written(left), 1: written(left)}, {}) is None
    assert find_parting({0: written(left, True), 1: written(right, True)}, {}) == (
        2,
        "their batches differ: rank 0 ended it (mixed, requests=2, tokens=1); "
        "rank 1 ended it (mixed, requests=1, tokens=0)",
    )
    assert find_parting(
        {0: written(left), 1: written(left, True)}, {0: "idle", 1: "all_reduce"}
    ) == (
        3,
        "rank 0 ended it; rank 1 stayed in it, in all_reduce()",
    )


def test_a_failure_outside_the_ranks_is_a_crash_unless_a_rank_failed_first(written):
    rank, outside = RankRecord(ABOUT, written([["a"]])), Failure(20.0, "in the scheduler")
    assert explain.crash([rank], {}, outside, [], 30.0).reason == "in the scheduler"
    rank.failure = Failure(10.0, "in the step", sequence=1)
    assert explain.crash([rank], {}, outside, [], 30.0).reason == "in the step"


def test_where_ranks_are_killed_to_stop_them_only_a_step_in_flight_makes_a_crash(written):
    about = Description(0, "engine", 60.0, is_killed_to_stop=True)
    idle, busy = (RankRecord(about, written([["a"]], runs), False) for runs in (False, True))
    assert explain.crash([idle], {}, None, [], 0.0) is None
    assert explain.crash([busy], {}, None, [], 0.0).request_id == "a"
