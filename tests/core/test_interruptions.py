"""A fork or Ctrl-C in the middle of a step or a suspension leaves the reader able to park."""

import _thread
import contextlib
import gc
import itertools
import queue
import signal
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


class Signals:
    """`Signals()[number]` makes a signal pending. After a call, Python would handle it at once."""

    __getitem__ = staticmethod(_thread.interrupt_main)


def press_ctrl_c(at, block):
    """Press it at the block's `at`th bytecode, and let it land wherever Python next looks for it.

    Gives the exception, whose traceback a REPL would keep, or None if the block was shorter.
    """
    bytecodes, signals = itertools.count(), Signals()

    def trace(frame, event, _):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(bytecodes) == at:
            sys.settrace(None)
            return signals[signal.SIGINT]
        return trace

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.disable()  # Python drops an exception that lands in a library's collection callback
    try:
        sys.settrace(trace)
        block()
        sys.settrace(None)
    except KeyboardInterrupt as error:
        return error
    finally:
        gc.enable()
        signal.signal(signal.SIGINT, handler)
    assert next(bytecodes) <= at, "Ctrl-C was swallowed"


def step():
    with gt.step():
        pass


def suspend():
    with gt.suspended():
        pass


def suspend_twice_and_fail():
    with contextlib.suppress(ZeroDivisionError), gt.suspended(), gt.suspended():
        raise ZeroDivisionError


@pytest.mark.parametrize("block", [step, suspend, suspend_twice_and_fail])
def test_the_reader_goes_on_at_whichever_bytecode_ctrl_c_is_pressed(start, block):
    start(IDLE_TAIL="0", INTERVAL="0.001")
    gt.check_pending()
    reported = queue.SimpleQueue()
    guard.subscribers.on_report.append(reported.put)
    try:
        for at in itertools.count():
            kept = press_ctrl_c(at, block)
            assert guard.activity.open_steps == 0, at
            hit()
            assert reported.get(timeout=20).count == 1, at
            assert gt.drain(20), at
            if not kept:
                break
    finally:
        guard.subscribers.on_report.remove(reported.put)
    assert at > 50


def test_a_suspension_whose_exit_never_runs_still_ends(start):
    def ctrl_c(*_):
        raise KeyboardInterrupt

    start()
    with pytest.raises(KeyboardInterrupt) as kept, gt.suspended():
        hit()
        wait_until(lambda: gt.stats().state == "suspended", 20, "the reader to stop")
        sys.settrace(ctrl_c)  # the next call is the block's exit
    wait_until(lambda: gt.stats().violations == {"token_ids": 1}, 20, "the hit")
    assert kept.type is KeyboardInterrupt


def test_an_exit_stack_holds_a_suspension_until_it_closes(start):
    start()
    with contextlib.ExitStack() as stack:
        stack.enter_context(gt.suspended())
        assert not gt.drain()
    assert gt.drain(20)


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
