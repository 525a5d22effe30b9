"""The server and the core settle the history before they end their children, which are real."""

import multiprocessing
import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest

from guard_telemetry.config import Settings
from guard_telemetry.engines.seam import Seam
from guard_telemetry.engines.vllm import history_server, seams
from guard_telemetry.reports.history import member
from guard_telemetry.reports.history.folder import Description
from guard_telemetry.reports.history.recorder import Recorder
from guard_telemetry.reports.history.settle import recent_incidents, settle_orphans

CONFIG = SimpleNamespace(instance_id="7", parallel_config=SimpleNamespace(data_parallel_index=0))


def start_process(rank_of_engine=None):
    def run():
        if rank_of_engine is not None:
            name = history_server.folder_name(CONFIG, rank_of_engine)
            own = member.join(name, Settings.from_env())
            Recorder(own, Description(0, f"engine{rank_of_engine}", 600))
        ready.set()
        time.sleep(600)

    context = multiprocessing.get_context("fork")
    ready, process = context.Event(), context.Process(target=run, name="Core", daemon=True)
    process.start()
    assert ready.wait(60)
    return process


class KillsAtOnce:
    def shutdown(self):
        for process in self.processes:
            process.kill()
            process.join()


@pytest.fixture
def vllm(monkeypatch, tmp_path):
    class Manager(KillsAtOnce):
        def __init__(self, local_engine_count, start_index, vllm_config, are_ranks=True):
            engines = range(start_index, start_index + local_engine_count)
            self.processes = [start_process(n if are_ranks else None) for n in engines]

    class Executor(KillsAtOnce):
        def __init__(self, vllm_config):
            self.vllm_config, self.processes = vllm_config, [start_process(0)]

    class Core:
        def _send_engine_dead(self):
            self.model_executor.processes[0].kill()

    classes = SimpleNamespace(Manager=Manager, Executor=Executor, Core=Core)
    monkeypatch.setenv("VLLM_E2_GUARD_HISTORY_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "small_vllm", classes)
    for seam, name in (
        ("CORE_MANAGER", "Manager"),
        ("EXECUTOR", "Executor"),
        ("CORE_PROCESS", "Core"),
    ):
        monkeypatch.setattr(seams, seam, Seam(f"small_vllm:{name}"))
    history_server.register()
    return classes


def crashes():
    settle_orphans()
    return [(each.engine_id, each.reason) for each in recent_incidents()]


def kill(process):
    os.kill(process.pid, signal.SIGKILL)
    process.join()


def test_ranks_that_the_server_kills_to_stop_are_no_crash_but_one_that_died_first_is(vllm):
    manager = vllm.Manager(2, start_index=4, vllm_config=CONFIG)
    kill(manager.processes[1])
    manager.shutdown()
    assert crashes() == [("engine5", "killed by SIGKILL")]


def test_a_core_that_is_killed_above_its_workers_is_a_crash(vllm):
    manager, worker = vllm.Manager(1, 0, CONFIG, are_ranks=False), start_process(0)
    kill(manager.processes[0])
    manager.shutdown()
    kill(worker)
    assert crashes() == [("engine0", "its process Core was killed by SIGKILL")]


def test_a_workers_death_is_written_by_its_core(vllm):
    executor = vllm.Executor(CONFIG)
    kill(executor.processes[0])
    executor.shutdown()
    assert crashes() == [("engine0", "killed by SIGKILL")]


def test_an_exception_in_the_scheduler_is_written_before_the_server_hears_of_it(vllm):
    core = vllm.Core()
    core.model_executor = vllm.Executor(CONFIG)
    try:
        raise KeyError("blocks")
    except KeyError:
        core._send_engine_dead()
    core.model_executor.shutdown()
    assert crashes() == [("engine0", "outside the ranks: KeyError: 'blocks'")]
