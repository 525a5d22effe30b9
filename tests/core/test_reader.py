import logging
import math
import random
import re

import pytest

from guard_telemetry.activity import Activity, LockedActivity
from guard_telemetry.config import Mode
from guard_telemetry.transfer import HUNG_AFTER_S
from tests.core.scripted import Rig

INTERVAL_S = 0.05


def assert_stays_parked(rig):
    assert rig.state == "parked"
    before = (rig.ticks, [device.calls for device in rig.devices])
    rig.run(3600)
    assert (rig.ticks, [device.calls for device in rig.devices]) == before


def test_a_server_that_never_gets_a_request_parks():
    rig = Rig()
    rig.run(2.2)
    assert_stays_parked(rig)


def test_a_process_that_never_signals_a_step_is_polled_for_ever():
    rig = Rig()
    rig.activity.expects_steps = False
    rig.run(100.01)
    assert (rig.state, rig.device.copies) == ("active", 2000)


def test_an_endless_tail_polls_for_ever():
    rig = Rig(idle_tail_s=math.inf)
    rig.step()
    rig.run(100.01)
    assert (rig.device.copies, rig.reader.idle_skips) == (2000, 0)


@pytest.mark.parametrize("tail_s", [0, 0.01, 2])
def test_steps_never_raise_the_rate_of_copies(tail_s):
    rig = Rig(idle_tail_s=tail_s)
    for _ in range(10_000):
        rig.step()
        rig.run(0.001)
    assert 199 <= rig.device.copies <= 201


@pytest.mark.parametrize("tail_s", [0, 0.01, 2])
class TestNothingIsMissed:
    @pytest.fixture
    def rig(self, tail_s):
        rig = Rig(idle_tail_s=tail_s)
        rig.run(10.013)
        assert rig.state == "parked"
        return rig

    def assert_reported_in_time(self, rig):
        rig.run(1.5 * INTERVAL_S)
        assert rig.reported == 1
        rig.run(3)
        assert_stays_parked(rig)
        assert rig.reported == 1

    def test_in_the_first_step_after_idle(self, rig):
        rig.step(hit=True)
        self.assert_reported_in_time(rig)

    def test_late_in_a_step_that_is_longer_than_the_tail(self, rig):
        with rig.activity:
            rig.run(30)
            rig.device.launch(hit=True)
            rig.device.finish()
            rig.run(1.5 * INTERVAL_S)
            assert rig.reported == 1
        self.assert_reported_in_time(rig)

    def test_in_work_that_is_still_queued_long_after_its_step(self, rig):
        rig.step(hit=True, finish=False)
        rig.run(30)
        assert rig.state == "draining"
        rig.device.finish()
        self.assert_reported_in_time(rig)

    def test_early_in_a_long_queue(self, rig):
        rig.step(hit=True, finish=False)
        rig.step(finish=False)
        rig.run(5)
        rig.device.finish(1)
        rig.run(1.5 * INTERVAL_S)
        assert rig.reported == 1

    def test_in_a_check_outside_any_step(self, rig):
        rig.device.launch(hit=True)
        rig.activity.mark()
        rig.device.finish()
        self.assert_reported_in_time(rig)

    def test_in_a_dummy_batch_that_counts_no_step(self, rig):
        rig.activity.begin_work()
        rig.device.launch(hit=True)
        rig.device.finish()
        rig.run(1.5 * INTERVAL_S)
        assert rig.reported == 1
        rig.activity.end_work()
        self.assert_reported_in_time(rig)

    def test_when_the_last_copy_is_slow(self, rig):
        rig.device.copies_arrive = False
        rig.step(hit=True)
        rig.run(5)
        assert rig.state != "parked"
        rig.device.copies_arrive = True
        self.assert_reported_in_time(rig)

    def test_when_the_reader_is_starved_past_the_tail(self, rig):
        rig.step(hit=True)
        rig.now_s += 60
        copies = rig.device.copies
        rig.run(0)
        assert rig.device.copies == copies + 1, "late polls are not made up in a burst"
        self.assert_reported_in_time(rig)

    def test_when_a_copy_from_before_a_suspension_arrives_after_it(self, rig):
        rig.device.copies_arrive = False
        rig.step()
        rig.run(3)
        rig.suspend()
        rig.step(hit=True)
        rig.run(5)
        rig.device.copies_arrive = True
        rig.suspend(False)
        self.assert_reported_in_time(rig)


def test_a_step_that_comes_just_as_the_reader_parks_is_not_lost():
    class StepsAtTheWorstMoment(Activity):
        strike = None

        def __setattr__(self, name, value):
            if name == "parked" and value and self.strike:
                strike, self.strike = self.strike, None
                strike()  # it sees parked=False, so it wakes nobody
            super().__setattr__(name, value)

    rig = Rig(activity_class=StepsAtTheWorstMoment)
    rig.activity.strike = lambda: rig.step(hit=True)
    rig.run(10)
    assert rig.reported == 1
    assert_stays_parked(rig)


def test_a_suspended_reader_makes_no_device_call_whatever_the_engine_does():
    rig = Rig(idle_tail_s=math.inf)
    rig.run(1.01)
    rig.suspend()
    calls = rig.device.calls
    rig.step(hit=True)
    rig.reader.wakeup.set()
    rig.run(10.01)
    assert (rig.device.calls, rig.reader.idle_skips) == (calls, 200)
    rig.suspend(False)
    assert rig.reported == 1


def test_a_torn_witness_is_copied_again_at_once():
    rig = Rig(idle_tail_s=0)
    rig.run(1)
    rig.device.tears = 1
    rig.step(hit=True)
    rig.run(0)
    [(_, report)] = rig.reports
    assert (report.index, report.value) == (1, -1)


def test_a_witness_that_stays_torn_delays_no_count_and_is_never_shown():
    rig = Rig(idle_tail_s=0)
    rig.run(1)
    rig.device.tears = math.inf
    rig.step(hit=True)
    rig.run(0)
    assert rig.reporter.totals == {"token_ids": 1}
    assert rig.state != "parked"
    rig.run(1)
    [(_, report)] = rig.reports
    assert (report.count, report.index, report.value) == (1, None, None)
    assert_stays_parked(rig)


@pytest.mark.parametrize("operation", ["copy_error", "fence_error"])
def test_a_device_that_fails_for_good_is_named_once_and_left_to_idle(operation, caplog):
    rig = Rig(devices=2)
    setattr(rig.device, operation, RuntimeError("CUDA error: unknown error"))
    rig.step(hit=True)
    rig.step(hit=True, device=rig.devices[1])
    rig.reader.ask_for(rig.activity.read()[0])
    rig.run(10)
    assert caplog.text.count("reader cannot read gpu0") == 1
    assert "unknown error" in rig.reader.error
    assert rig.reporter.totals["positions"] == 1, "the other device is still read"
    assert rig.device.calls < 200
    assert_stays_parked(rig)

    setattr(rig.device, operation, None)
    rig.step()
    rig.run(3)
    assert (rig.reported, rig.reader.error) == (2, None)
    assert "can read gpu0 again" in caplog.text


def test_a_drain_on_a_failing_device_does_not_make_a_busy_reader_spin():
    rig = Rig()
    rig.device.copy_error = RuntimeError("lost")
    with rig.activity:
        rig.reader.ask_for(rig.activity.read()[0])
        rig.run(1)
    assert rig.device.calls < 30


def test_a_drain_does_not_wait_out_its_time_on_a_failing_device():
    rig = Rig()
    rig.device.copy_error = RuntimeError("lost")
    rig.reader.ask_for(mark := rig.activity.read()[0])
    rig.run(0)
    assert not rig.reader.wait_for(mark, timeout_s=3600)


def test_a_copy_that_hangs_is_named_and_not_trusted_when_it_ends(caplog):
    rig = Rig(devices=2)
    rig.device.copies_arrive = False
    rig.run(0.1)
    rig.step(hit=True)
    rig.step(hit=True, device=rig.devices[1])
    rig.run(HUNG_AFTER_S + 1)
    assert "reader cannot read gpu0" in caplog.text
    assert (rig.device.copies, rig.reported) == (1, 1), "its landing buffer is not used twice"
    assert_stays_parked(rig)

    rig.device.copies_arrive = True
    rig.step()
    rig.run(0)
    assert rig.reported == 2


def test_a_drain_skips_the_tail_but_waits_for_the_device():
    rig = Rig(interval_s=60)
    rig.step(hit=True, finish=False)
    rig.reader.ask_for(mark := rig.activity.read()[0])
    rig.run(1)
    assert not rig.reader.wait_for(mark, 0)
    rig.device.finish()
    rig.run(0.01)
    assert rig.reader.wait_for(mark, 0)
    assert rig.reported == 1


def test_the_stats_line_counts_its_period_and_keeps_coming_while_parked(caplog):
    caplog.set_level(logging.INFO, "guard_telemetry")
    rig = Rig(stats_s=30, interval_s=0.0625)
    for _ in range(480):
        rig.step()
        rig.run(0.0625)
    rig.run(30)
    calls, ticks = rig.device.calls, rig.ticks
    rig.run(30)
    assert caplog.messages[0::2] == [
        "bounds-guard reader: 480 polls, 0 idle skips in the last 30s (steps seen: 480)",
        "bounds-guard reader: 0 polls, 480 idle skips in the last 30s (steps seen: 480)",
    ]
    assert (rig.device.calls, rig.ticks) == (calls, ticks + 1)


def test_a_storm_is_logged_in_few_lines_that_lose_no_count(caplog):
    rig = Rig()
    for _ in range(6000):
        rig.step(hit=True)
        rig.run(0.01)
    rig.run(10)
    counts = [int(count) for count in re.findall(r"violation site=\w+ count=(\d+)", caplog.text)]
    assert sum(counts) == rig.reported == 6000
    assert len(counts) < 20 < len(rig.reports)
    assert_stays_parked(rig)


@pytest.mark.parametrize(
    ("settings", "stops"),
    [
        ({}, 0),
        ({"mode": Mode.ABORT}, 0),
        ({"mode": Mode.RAISE}, 1),
        ({"fatal_sites": frozenset({"token_ids"})}, 1),
        ({"fatal_sites": frozenset({"positions"})}, 0),
    ],
)
def test_a_fatal_hit_on_the_last_step_arms_the_stop(settings, stops):
    rig = Rig(idle_tail_s=0, **settings)
    rig.step(hit=True)
    rig.run(1)
    assert len(rig.stops) == stops
    assert all("site=token_ids count=1 index=1 value=-1" in message for message in rig.stops)


@pytest.mark.parametrize("seed", range(10))
def test_the_invariants_hold_in_any_interleaving(seed):
    for case in range(100):
        search(random.Random(f"{seed}/{case}"))


def search(random):
    class Interrupted(random.choice([Activity, LockedActivity])):
        """Lets the engine and the device move between any two looks of the reader."""

        def read(self):
            seen = super().read()
            if interrupts and random.random() < 0.2:
                random.choice([open_step, close_step, check, finish])()
            return seen

    rig = Rig(random.choice([1, 2]), Interrupted, idle_tail_s=random.choice([0, 0.01, 0.05, 0.3]))
    interrupts = True

    def device():
        return random.choice(rig.devices)

    def open_step():
        rig.activity.__enter__()

    def close_step():
        if rig.activity.open_steps:
            rig.activity.__exit__()

    def replay_graph():
        if rig.activity.open_steps:
            device().launch(random.random() < 0.5)

    def check():
        device().launch(random.random() < 0.5)
        rig.activity.mark()

    def finish():
        device().finish(random.choice([1, 2, math.inf]))

    def delay_copies():
        device().copies_arrive = random.random() < 0.6

    def tear():
        device().tears = random.choice([1, 2, 5])

    def starve():
        rig.now_s += random.choice([0.1, 1])

    def suspend():
        rig.suspend(random.random() < 0.3)

    def drain():
        rig.reader.ask_for(Activity.read(rig.activity)[0])

    def run():
        calls = sum(each.calls for each in rig.devices)
        off_device = rig.suspended or (rig.activity.parked and not rig.reader.wakeup.is_set())
        rig.run(random.choice([0, 0.001, 0.03, 0.05, 0.4]))
        if off_device:
            assert sum(each.calls for each in rig.devices) == calls
        if rig.activity.parked and not rig.reader.error:
            assert not rig.activity.open_steps
            assert not any(each.queue for each in rig.devices)
            assert rig.reported == sum(each.hits for each in rig.devices)

    moves = [open_step, close_step, close_step, replay_graph, check, finish, finish]
    moves += [delay_copies, tear, starve, suspend, drain, run, run, run, run]
    for _ in range(60):
        random.choice(moves)()

    interrupts = False
    while rig.activity.open_steps:
        close_step()
    for each in rig.devices:
        each.finish()
        each.copies_arrive = True
    rig.suspend(False)
    rig.run(10)
    assert rig.reported == sum(rig.reporter.totals.values()) == sum(d.hits for d in rig.devices)
    assert all(r.index is None or r.value == -r.index for _, r in rig.reports)
    assert_stays_parked(rig)
