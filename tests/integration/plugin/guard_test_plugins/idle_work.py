"""Shows what an engine's ranks do while idle, in files beside the server's log."""

import json
import multiprocessing
import os
import sys
import threading
import time
from pathlib import Path

from guard_test_plugins.vllm_faults import after, before

COPY_PERIOD_S = 0.05


def register_vllm():
    from vllm.v1.worker.worker_base import WorkerBase

    after(WorkerBase, "__init__", lambda worker, *_: watch_worker(type(worker)))


def register_sglang():
    is_saving = "VLLM_E2_GUARD_SAVE" in os.environ and multiprocessing.parent_process()
    if is_saving and "sglang.srt.managers.scheduler" in sys.modules:
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.managers.scheduler_components.dp_attn import MLPSyncBatchInfo

        before(Scheduler, "__init__", lambda *_, **__: write_variables())
        before(Scheduler, "run_event_loop", lambda _: allow_endless_naps())
        before(MLPSyncBatchInfo, "all_gather", lambda *_, **__: count_gather())


def write_variables():
    """Called before the worker sets up its device."""
    variables = {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    Path(f"worker-{os.getpid()}.json").write_text(json.dumps(variables))


def count_gather():
    with open("gathers", "ab") as file:
        file.write(b".")


def allow_endless_naps():
    """While the file `endless-naps` exists, only a socket ends a wait, and never its timeout."""
    import zmq

    poll = zmq.Poller.poll

    def endless(poller, timeout=None):
        if timeout and os.path.exists("endless-naps"):
            Path(f"napping-{os.getpid()}").touch()
            timeout = None
        return poll(poller, timeout)

    zmq.Poller.poll = endless


def watch_worker(worker_class):
    if "VLLM_E2_GUARD_SAVE" in os.environ:
        write_variables()
    before(worker_class, "execute_model", start_copier)


def start_copier(*_, **__):
    """The next step starts it once the file `copy` exists, and it runs for as long as that does."""
    if os.path.exists("copy") and all(each.name != "copier" for each in threading.enumerate()):
        threading.Thread(target=copy_counters, name="copier", daemon=True).start()


def copy_counters():
    import torch

    counters, mirror = torch.zeros(16), torch.zeros(16)
    while os.path.exists("copy"):
        mirror.copy_(counters)
        time.sleep(COPY_PERIOD_S)
