"""The public functions, with the real thread on CPU tensors."""

import logging
import os
import subprocess
import sys
import threading

import pytest
import torch

import guard_telemetry as gt
from guard_telemetry.runtime import Stats, guard
from guard_telemetry.sites import MAX_NAMES, OTHER, Sites
from tests.integration.servers import wait_until


def reader_threads():
    return [thread for thread in threading.enumerate() if thread.name == "bounds-guard-reader"]


def hit(site="token_ids"):
    ids = torch.tensor([1, 2, -1, 3])
    gt.check(site, ids, low=0, high=10, fill=0)
    return ids


def run_python(code, **settings):
    env = os.environ | {f"VLLM_E2_GUARD_{name}": value for name, value in settings.items()}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def test_the_start_line_is_exact_and_a_second_start_is_harmless(start, caplog):
    caplog.set_level(logging.INFO, "guard_telemetry")
    start()
    gt.start_reader()
    assert caplog.messages == [
        "bounds-guard reader started (mode=retry, interval=0.05s, idle tail=2s)."
    ]
    assert len(reader_threads()) == 1


def test_a_hit_after_idle_is_repaired_and_reported_with_no_later_step(start, caplog):
    start(IDLE_TAIL="0", INTERVAL="0.005")
    gt.check_pending()
    wait_until(lambda: gt.stats().state == "parked", 10, "the reader to park")
    with gt.step():
        assert hit().tolist() == [1, 2, 0, 3]
    wait_until(lambda: "violation" in caplog.text, 10, "the report")
    assert (
        "bounds-guard violation site=token_ids count=1 index=2 value=-1 low=0 high=10"
        in caplog.text
    )
    [report] = gt.recent_violations()
    assert (report.site, report.count, report.index, report.value) == ("token_ids", 1, 2, -1)
    assert (gt.stats().steps_seen, gt.stats().violations) == (2, {"token_ids": 1})


def test_raise_mode_raises_at_every_later_step_until_a_restart(start):
    start(MODE="raise")
    hit()
    assert gt.drain()
    with pytest.raises(gt.GuardError, match="site=token_ids count=1 index=2 value=-1"):
        gt.check_pending()
    with pytest.raises(gt.GuardError), gt.step():
        pytest.fail("the step ran")
    assert guard.activity.open_steps == 0
    gt.stop_reader()
    gt.start_reader()
    gt.check_pending()


def test_off_mode_starts_no_thread_and_touches_no_tensor(start):
    start(MODE="off")
    with gt.step(), gt.suspended():
        assert hit().tolist() == [1, 2, -1, 3]
    assert gt.drain()
    assert not reader_threads()
    assert gt.stats() == Stats()


def test_a_bad_setting_fails_the_start(start):
    with pytest.raises(ValueError, match="VLLM_E2_GUARD_IDLE_TAIL='-1'"):
        start(IDLE_TAIL="-1")
    assert not reader_threads()


def test_stopping_drains_and_a_restart_reports_nothing_twice(start):
    start(INTERVAL="3600")
    hit()
    gt.stop_reader()
    assert not reader_threads()
    assert gt.stats().violations == {"token_ids": 1}
    hit("positions")
    gt.start_reader()
    gt.drain()
    assert gt.stats().violations == {"positions": 1}


def test_a_drain_with_no_reader_still_reports(start):
    start()
    gt.stop_reader()
    hit()
    assert gt.drain()
    assert gt.stats().violations == {"token_ids": 1}
    assert not reader_threads()


def test_suspension_drains_first_nests_and_loses_nothing(start):
    start(INTERVAL="0.001")
    hit()
    with gt.suspended():
        assert gt.stats().violations == {"token_ids": 1}
        polls = gt.stats().polls
        with gt.suspended():
            hit()
        wait_until(lambda: gt.stats().idle_skips > 20, 10, "skips")
        assert (gt.stats().polls, gt.stats().violations) == (polls, {"token_ids": 1})
    wait_until(lambda: gt.stats().violations == {"token_ids": 2}, 10, "the second hit")


def test_a_step_and_a_check_never_wait_for_a_stuck_reader(start, caplog):
    stuck, release = threading.Event(), threading.Event()

    def block(_):
        stuck.set()
        release.wait()

    start()
    guard.subscribers.on_report.append(block)
    try:
        hit()
        assert stuck.wait(10)
        with gt.step():
            hit()
        assert not gt.drain(timeout_s=0.01)
        assert "could not drain" in caplog.text
    finally:
        guard.subscribers.on_report.remove(block)
        release.set()
    assert gt.drain()
    assert gt.stats().violations == {"token_ids": 2}


def test_a_reader_that_dies_says_so(start, caplog, monkeypatch):
    start()
    monkeypatch.setattr("guard_telemetry.reader.Reader.tick", lambda _: 1 / 0)
    assert not gt.drain()
    assert "reader died" in caplog.text
    assert "ZeroDivisionError" in gt.stats().error


def test_hits_from_many_threads_are_all_counted(start):
    def steps():
        for _ in range(50):
            with gt.step():
                hit()

    start(IDLE_TAIL="0", INTERVAL="0.001")
    threads = [threading.Thread(target=steps) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    wait_until(lambda: gt.stats().state == "parked", 10, "the reader to park")
    gt.drain()
    assert gt.stats().violations == {"token_ids": 200}
    assert {(r.index, r.value) for r in gt.recent_violations()} == {(2, -1)}


def test_a_site_name_cannot_forge_a_log_line(start, caplog):
    start()
    hit("a b\nbounds-guard reader started")
    gt.drain()
    assert 'site="a b\\nbounds-guard reader started" count=1' in caplog.text


def test_names_past_the_limit_count_as_other_with_one_warning(caplog):
    sites = Sites()
    slots = [sites.slot(f"site{n}") for n in range(MAX_NAMES + 3)]
    assert [sites.name(slot) for slot in slots[:MAX_NAMES]] == [
        f"site{n}" for n in range(MAX_NAMES)
    ]
    assert slots[MAX_NAMES:] == [OTHER] * 3
    assert len(caplog.messages) == 1


def test_the_api_loads_neither_torch_nor_an_engine_and_logs_with_no_set_up():
    code = "import guard_telemetry as gt, sys; gt.start_reader(); print(*sys.modules)"
    done = run_python(code)
    assert not {"torch", "numpy", "vllm", "sglang", "triton"} & set(done.stdout.split())
    assert done.stderr.count("bounds-guard reader started") == 1


FORKS_AND_EXITS = """
import multiprocessing, os, sys, torch, guard_telemetry as gt

def hit(site):
    gt.check(site, torch.tensor([-1]), low=0, high=1, fill=0)

def fork(site):
    if not os.fork():
        hit(site)
        sys.exit()
    os.wait()

fork("no_reader")
gt.start_reader()
hit("parent")
fork("forked")
worker = multiprocessing.get_context("fork").Process(target=hit, args=["worker"])
worker.start()
worker.join()
gt.stop_reader()
hit("after_stop")
"""


def test_every_process_reports_its_own_hits_once_at_exit_with_no_drain():
    log = run_python(FORKS_AND_EXITS, INTERVAL="3600").stderr
    for site in ("no_reader", "parent", "forked", "worker", "after_stop"):
        assert log.count(f"violation site={site} count=1 ") == 1, log
