import itertools
import math
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import guard_telemetry as gt
from guard_telemetry.idle import Action, IdlePolicy
from guard_telemetry.replay.energy import predict_polling
from guard_telemetry.replay.engine import Engine
from guard_telemetry.replay.fleet import Fleet, run, serve
from guard_telemetry.replay.records import EngineConfig, Request

TICK_S = 1 / 16  # exact in binary, so that no rounding decides a tie


def tick_by_tick(busy, end_s, interval_s, tail_s):
    """The reader's loop with no jump, over every tick of the clock."""
    policy, copies, marks = IdlePolicy(interval_s, tail_s, 0.0), [], 0
    edges = set(itertools.chain(*busy))
    for now_s in (tick * TICK_S for tick in range(round(end_s / TICK_S))):
        marks += now_s in edges
        if now_s >= policy.wake_at_s() or (policy.resting and now_s in edges):
            while (action := policy.advance(now_s, marks, marks % 2 == 1)) is not Action.WAIT:
                if action is Action.FENCE:
                    policy.fence_passed()
                else:
                    policy.copy_read()
                    copies.append(now_s)
    return copies, policy.idle_skips(end_s)


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(1, 80), st.integers(1, 80)), max_size=8),
    st.integers(1, 9),
    st.sampled_from([0, 1, 2, 5, 8, 32, math.inf]),
)
def test_jumping_over_steady_polls_equals_ticking(stretches, interval, tail):
    edges = [ticks * TICK_S for ticks in itertools.accumulate(itertools.chain(*stretches))]
    busy = list(zip(edges[::2], edges[1::2], strict=True))
    arguments = busy, max(edges, default=0) + 4, interval * TICK_S, tail * TICK_S
    copies, skips = tick_by_tick(*arguments)
    polling = predict_polling(*arguments)
    assert (polling.copies, polling.idle_skips) == (len(copies), skips)
    assert list(polling.copy_times_s()) == copies


def test_a_year_of_polling_takes_a_few_calls_of_the_policy(monkeypatch):
    calls, advance = [], IdlePolicy.advance
    monkeypatch.setattr(IdlePolicy, "advance", lambda *a: calls.append(a) or advance(*a))
    polling = predict_polling([(10, 20)], 365 * 86400, 0.05, math.inf)
    assert polling.copies == pytest.approx(365 * 86400 * 20, abs=1)
    assert len(calls) < 20


def test_the_real_reader_polls_and_skips_as_predicted(monkeypatch):
    interval_s, tail_s, end_s = 0.1, 0.35, 4.05
    monkeypatch.setenv("VLLM_E2_GUARD_INTERVAL", str(interval_s))
    monkeypatch.setenv("VLLM_E2_GUARD_IDLE_TAIL", str(tail_s))
    requests = [Request(0, 0.02, 1000, 90), Request(1, 0.8, 500, 20), Request(2, 2.5, 4000, 60)]
    (engine,) = serve(requests, Fleet()).engines
    predicted = predict_polling(engine.busy, end_s, interval_s, tail_s)

    def sleep_until(at_s):
        time.sleep(max(0, zero_s + at_s - time.monotonic()))

    gt.start_reader()
    zero_s = time.monotonic()
    try:
        for done in run(Engine(EngineConfig()), requests, longest_jump_s=0):
            sleep_until(done.start_s)
            with gt.step():
                sleep_until(done.end_s)
        sleep_until(end_s)
        real = gt.stats()
    finally:
        gt.stop_reader()
    assert len(predicted.runs) == 2
    assert real.steps_seen == engine.passes
    # A late wake-up can move each of the two parkings by an interval.
    assert real.polls == pytest.approx(predicted.copies, abs=2)
    assert real.idle_skips == pytest.approx(predicted.idle_skips, abs=2)
