"""A fork or Ctrl-C in the middle of a step or a suspension leaves the reader able to park."""

import itertools
import sys

import pytest

import guard_telemetry as gt
from guard_telemetry.runtime import guard
from tests.core.test_api import hit, run_python
from tests.integration.servers import wait_until

FORKS = """
import os, sys, threading, time, torch, guard_telemetry as gt

def child():
    with gt.step():
        gt.check("child", torch.tensor([-1]), low=0, high=1, fill=0)
    deadline_s = time.monotonic() + 20
    while (gt.stats().violations, gt.stats().state) != ({"child": 1}, "parked"):
        assert time.monotonic() < deadline_s, gt.stats()
        time.sleep(0.01)
    with gt.step():
        time.sleep(0.1)
        assert gt.stats().state != "parked"
    sys.exit()

def stay_inside(block):
    with block():
        inside.set()
        threading.Event().wait()

gt.start_reader()
for block in (gt.step, gt.suspended):
    with block():
        pid = os.fork()
    pid or child()
    assert os.wait()[1] == 0, f"after its own {block}"
for block in (gt.step, gt.suspended):
    inside = threading.Event()
    threading.Thread(target=stay_inside, args=[block], daemon=True).start()
    inside.wait()
    os.fork() or child()
    assert os.wait()[1] == 0, f"after another thread's {block}"
"""


def test_a_child_counts_and_parks_whatever_was_open_at_the_fork():
    run_python(FORKS, IDLE_TAIL="0", INTERVAL="0.005")


def wait_until_parked():
    wait_until(lambda: gt.stats().state == "parked", 20, "the reader to park")


def step_with_ctrl_c(at):
    """Raise at the step's `at`th call, line or return, and say whether it had that many."""
    events = itertools.count()

    def trace(*_):
        if next(events) == at:
            raise KeyboardInterrupt
        return trace

    try:
        sys.settrace(trace)
        with gt.step():
            pass
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


def test_the_reader_wakes_and_parks_wherever_in_a_step_ctrl_c_lands(start):
    start(IDLE_TAIL="0", INTERVAL="0.002")
    gt.check_pending()
    for at in itertools.count():
        wait_until_parked()
        was_interrupted = step_with_ctrl_c(at)
        assert guard.activity.open_steps == 0, at
        hit()
        wait_until(lambda n=at + 1: gt.stats().violations == {"token_ids": n}, 20, f"hit {at}")
        if not was_interrupted:
            break
    assert at > 10


def test_ctrl_c_while_a_suspension_waits_for_the_reader_undoes_it(start, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    start()
    monkeypatch.setattr("guard_telemetry.reader.Reader.wait_off_device", interrupt)
    with pytest.raises(KeyboardInterrupt), gt.suspended():
        pytest.fail("the block ran")
    hit()
    assert gt.drain(20)


def test_a_traceback_that_a_repl_keeps_does_not_keep_its_step_open():
    def ctrl_c(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as kept, gt.step():
        sys.settrace(ctrl_c)  # the next call is the block's exit, as after a long `a @ b`
    assert (guard.activity.open_steps, kept.type) == (0, KeyboardInterrupt)
