"""A server and its ranks as small real processes, around the real history and no model.

    small_engine.py DEED...     one deed for each rank, which it does in its third step

The server prints its ranks' pids. As engines do, it kills them all once one has ended, or when it
gets SIGTERM.
"""

import ctypes
import multiprocessing.connection
import os
import signal
import sys
import time

from guard_telemetry.config import Settings
from guard_telemetry.engines.history import open_gpu
from guard_telemetry.reports.history import member, ring
from guard_telemetry.reports.history.folder import Description
from guard_telemetry.reports.history.recorder import Recorder

LONG_S = 600


def wait_for_peer():
    time.sleep(LONG_S)


def hold_the_interpreter():
    ctypes.PyDLL(None).system(b"exec sleep 600")


def freeze_the_server():
    os.killpg(0, signal.SIGSTOP)
    time.sleep(0.3)


def freeze_twice():
    freeze_the_server()
    freeze_the_server()


def freeze_and_work():
    """Work that makes no progress while it is frozen."""
    time.sleep(1.5)
    freeze_the_server()
    time.sleep(1)


def fail():
    raise RuntimeError("CUDA error: device-side assert triggered\nSecond line")


def fail_after_peer():
    while all(rank.is_alive for rank in member.folder.read_ranks(member.joined()[0].path)):
        time.sleep(0.001)
    raise ConnectionResetError("by peer")


def leave_a_child():
    if not os.fork():
        time.sleep(LONG_S)
    os.kill(os.getpid(), signal.SIGKILL)


DEEDS = {
    "nothing": lambda: None,
    "wait": wait_for_peer,
    "hold": hold_the_interpreter,
    "freeze": freeze_the_server,
    "freeze_twice": freeze_twice,
    "freeze_and_work": freeze_and_work,
    "freeze_and_wait": lambda: freeze_the_server() or wait_for_peer(),
    "raise": fail,
    "survive": fail,
    "follow": fail_after_peer,
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "exit": lambda: os._exit(3),
    "fork": leave_a_child,
}


def run_rank(name, index, deed, ready):
    settings = Settings.from_env()
    facts = {"engine": "vllm", "gpu_uuid": os.environ.get("SMALL_ENGINE_GPU"), "model": "tiny"}
    hung_after_s = float(os.environ.get("AGENTIC_ENGINE_HUNG_AFTER_S", LONG_S))
    own = member.join(name, settings, open_gpu)
    facts |= own.xids.facts(facts["gpu_uuid"])
    recorder = Recorder(own, Description(index, "small", hung_after_s, settings.log_path, facts))
    ready.wait()
    for step in range(1, {"absent": 3, "survive": 9}.get(deed, 4)):
        slot = recorder.ring.begin(step, ring.DECODE, ["a", f"b{step}"], 2, 0, [step, 7], ())
        if step == 3:
            os.write(1, b"third step\n")
        try:
            recorder.run(slot, DEEDS[deed if step == 3 else "nothing"], (), {})
        except RuntimeError:
            if deed != "survive":
                raise
    os.write(1, b"idle\n")
    time.sleep(LONG_S)


def serve(deeds):
    context, name = multiprocessing.get_context("fork"), os.urandom(4).hex()
    ready = context.Barrier(len(deeds) + 1)
    ranks = [
        context.Process(target=run_rank, args=(name, index, deed, ready))
        for index, deed in enumerate(deeds)
    ]
    for rank in ranks:
        rank.start()
    own = member.join(name, Settings.from_env(), open_gpu)
    own.supervise(ranks)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        print(*(rank.pid for rank in ranks), flush=True)
        ready.wait()
        while all(rank.exitcode is None for rank in ranks):
            time.sleep(0.02)
        if "follow" in deeds:
            multiprocessing.connection.wait([ranks[deeds.index("follow")].sentinel])
    finally:
        own.end_engine()
        for rank in ranks:
            rank.kill()


if __name__ == "__main__":
    serve(sys.argv[1:])
