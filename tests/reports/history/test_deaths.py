"""Each way in which an engine can end, with real processes and real signals."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from guard_telemetry.config import Settings
from guard_telemetry.reports.history import member, ring, settle
from guard_telemetry.reports.history.settle import recent_incidents, settle_orphans
from guard_telemetry.reports.incident import Xid
from tests.integration.servers import wait_until
from tests.power.scripted_nvml import driver  # noqa: F401
from tests.reports.history.conftest import CHECKOUT

STORED = Path(__file__).parents[2] / "data" / "incidents_v1.jsonl"
CUDA_ERROR = "RuntimeError: CUDA error: device-side assert triggered"


def folders(tmp_path):
    return list(tmp_path.glob("*/engine-*"))


@pytest.mark.parametrize(
    ("deed", "reason", "name", "in_stack"),
    [
        ("raise", CUDA_ERROR, None, "in fail"),
        ("segfault", "killed by SIGSEGV", "SIGSEGV", "in string_at"),
        ("abort", "killed by SIGABRT", "SIGABRT", "in run_rank"),
        ("kill", "killed by SIGKILL", "SIGKILL", ""),
        ("fork", "killed by SIGKILL", "SIGKILL", ""),
        ("exit", "exited with status 3", None, ""),
    ],
)
def test_a_death_is_one_crash_by_the_time_its_server_has_exited(
    engine, incidents, tmp_path, deed, reason, name, in_stack
):
    server = engine("wait", deed).end()
    [crash] = incidents()
    assert (crash["kind"], crash["reason"], crash["signal"]) == ("crash", reason, name)
    assert (crash["rank"], crash["pid"], crash["step"]) == (1, server.pids[1], 3)
    assert [step["step"] for step in crash["steps"]] == [1, 2, 3]
    assert crash["steps"][-1]["requests"] == [
        {"id": "a", "tokens": 1, "computed_tokens": 3},
        {"id": "b3", "tokens": 1, "computed_tokens": 7},
    ]
    assert in_stack in (crash["ranks"][1]["stack"] or "")
    assert json.loads(STORED.read_text().splitlines()[0]).keys() <= crash.keys()
    assert not folders(tmp_path)
    assert [(each.id, each.reason) for each in recent_incidents()] == [(crash["id"], reason)]


def test_the_rank_that_was_killed_is_blamed_and_not_the_peer_that_then_raised(engine, incidents):
    engine("follow", "kill").end()
    [crash] = incidents()
    assert (crash["rank"], crash["signal"]) == (1, "SIGKILL")
    assert crash["ranks"][0]["state"] == "ConnectionResetError: by peer"


def test_with_no_incident_log_the_servers_own_log_gets_the_short_form(engine, incidents):
    log = engine("segfault", VLLM_E2_GUARD_LOG="").end().log
    line = (
        'crash engine_id=small rank=0 step=3 phase=decode reason="killed by SIGSEGV" requests=a,b3'
    )
    assert log.count(line) == 1
    assert "in string_at" in log
    assert not incidents()


@pytest.mark.parametrize("deed", ["nothing", "wait", "survive"])
def test_sigterm_leaves_nothing(engine, incidents, tmp_path, deed):
    engine(deed).until("third step" if deed == "wait" else "idle").end(signal.SIGTERM)
    assert (incidents(), folders(tmp_path), recent_incidents()) == ([], [], [])


def test_ranks_that_got_sigterm_are_no_crash_though_no_parent_saw_it(engine, incidents, tmp_path):
    server = engine("wait").until("third step")
    server.end(signal.SIGKILL).kill(signal.SIGTERM)
    wait_until(lambda: settle_orphans() or not folders(tmp_path), 30, "the folder to go")
    assert not incidents()


def test_a_server_that_was_killed_whole_is_written_once_by_whoever_comes_first(
    engine, incidents, tmp_path
):
    server = engine("wait").until("third step")
    assert (settle_orphans(), len(folders(tmp_path))) == ([], 1)
    server.kill()

    def race():
        with ThreadPoolExecutor(4) as pool:
            return [
                each for found in pool.map(lambda _: settle_orphans(), range(4)) for each in found
            ]

    [found] = wait_until(race, 30, "its locks to be dropped")
    [crash] = incidents()
    assert (found.id, crash["signal"], crash["step"]) == (crash["id"], "SIGKILL", 3)
    assert (crash["steps"][-1]["state"], crash["steps"][-1]["duration_ms"]) == ("running", None)


# It dies before its Nth change to a file, as a server does that is killed just after its rank.
KILLED_WHILE_SETTLING = """
import itertools, os, shutil, sys
from pathlib import Path
from guard_telemetry.config import Settings
from guard_telemetry.reports.history.settle import settle_orphans

def die(_frame, event, function):
    if event == "c_call" and function.__name__ in ("write", "replace", "unlink", "rmdir"):
        next(changes) == at and os._exit(9)

home, saved = map(Path, sys.argv[1:])
for at in itertools.count():
    shutil.rmtree(home)
    shutil.copytree(saved, home)
    if not os.fork():
        changes = itertools.count()
        sys.setprofile(die)
        settle_orphans()
        os._exit(0)
    was_killed = os.wait()[1]
    settle_orphans()
    lines = (home / "incidents.jsonl").read_text().splitlines()
    print(len(lines), len(list(home.glob("*/recent-*.json"))), len(list(home.glob("*/engine-*"))))
    if not was_killed:
        break
"""


def test_a_crash_is_written_once_wherever_its_writer_is_killed(engine, tmp_path, tmp_path_factory):
    engine("wait", "wait").until("third step", times=2).kill()
    saved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("saved") / "home")
    command = [sys.executable, "-c", KILLED_WHILE_SETTLING, tmp_path, saved]
    outcomes = subprocess.check_output(command, text=True, cwd=CHECKOUT).splitlines()
    assert len(outcomes) > 10
    assert set(outcomes) == {"1 1 0"}


def test_the_next_start_writes_it_and_files_do_not_pile_up(engine, incidents, tmp_path):
    for _ in range(2):
        engine("nothing").until("idle").kill()
    engine("nothing").until("idle")
    assert [crash["kind"] for crash in incidents()] == ["crash", "crash"]
    [folder] = folders(tmp_path)
    assert [path.stat().st_size for path in folder.glob("*.ring")] == [ring.FILE_BYTES]
    for path in (folder.parent, *folder.parent.rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_only_the_latest_crashes_are_remembered(engine, monkeypatch):
    monkeypatch.setattr(settle, "RECENT_KEPT", 1)
    for _ in range(2):
        engine("nothing").until("idle").kill()
        [found] = wait_until(settle_orphans, 30, "the crash")
    assert [each.id for each in recent_incidents()] == [found.id]


def test_a_crash_has_the_xids_of_its_own_gpu(engine, incidents, driver):  # noqa: F811
    other, own = driver.add(), driver.add()
    server = engine("wait", SMALL_ENGINE_GPU=own.uuid.decode()).until("third step")
    own.send_xid(79)
    server.kill()
    seen = [Xid(other.uuid.decode(), 13), Xid(own.uuid.decode(), 79)]
    [found] = wait_until(lambda: settle_orphans(seen), 30, "the crash")
    assert (found.xids, found.gpu) == ((seen[1],), "NVIDIA GeForce RTX 3090")

    own.xids_read = own.xids_sent
    own.send_xid(31)
    engine("raise", SMALL_ENGINE_GPU=own.uuid.decode()).end()
    assert incidents()[-1]["xids"] == [{"gpu_uuid": own.uuid.decode(), "xid": 31}]
    assert incidents()[-1]["driver"]


def test_a_folder_that_others_can_enter_is_refused_aloud(tmp_path, caplog):
    (tmp_path / f"guard-history-{os.geteuid()}").mkdir(0o755)
    assert member.join("name", Settings(history_dir=str(tmp_path))) is None
    assert "keeps NO step history" in caplog.text and "private" in caplog.text
