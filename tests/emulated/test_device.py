"""The emulated device is strict enough that passing on it means something."""

import threading

import pytest
import torch
import triton
import triton.language as tl

from tests.emulated import device
from tests.emulated.forked import DiedError, Forked


@pytest.fixture
def in_a_child(tmp_path):
    with Forked(tmp_path / "log", lambda: torch.device("cuda")) as child:
        yield child.call


@pytest.fixture
def gpu(tmp_path):
    with Forked(tmp_path / "log", lambda: torch.device("cuda")) as child:
        yield child


@triton.jit
def _store(target, index):
    tl.store(target + index, 7)


@triton.jit
def _read_clock(target):
    tl.store(target, tl.inline_asm_elementwise("pmevent 1;", "=r", [], tl.int32, False, 1))


def _store_far_away(gpu):
    _store[(1,)](torch.zeros(1, device=gpu), 2**40)
    torch.cuda.synchronize()


def _use_an_unknown_instruction(gpu):
    _read_clock[(1,)](torch.zeros(1, device=gpu))


def _replay_a_bad_lookup(gpu):
    table, ids = torch.zeros(4, 2, device=gpu), torch.zeros(1, dtype=torch.int64, device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        torch.embedding(table, ids)
    ids.fill_(4)
    graph.replay()


@pytest.mark.parametrize(
    ("fault", "last_words"),
    [
        (_store_far_away, r"illegal address in _store, test_device.py:\d+"),
        (_use_an_unknown_instruction, "_read_clock needs a rule .* for .*pmevent"),
        (_replay_a_bad_lookup, "(?s)error in a replayed graph.*IndexError"),
    ],
)
def test_a_fault_ends_the_process_and_says_where(in_a_child, fault, last_words):
    with pytest.raises(DiedError, match=last_words):
        in_a_child(fault)


def test_a_launch_returns_before_its_kernel_runs(gpu):
    target = torch.zeros(1, pin_memory=True)
    _store[(1,)](torch.zeros(1, device=gpu), 0)
    device.keep_busy(2 * 10**9)
    _store[(1,)](target, 0)
    assert target.item() == 0
    torch.cuda.synchronize()
    assert target.item() == 7


def test_a_kernel_is_seen_to_load_once_for_each_variant(gpu):
    loaded = device.kernels_loaded_from_now()
    for dtype in (torch.float32, torch.float32, torch.int32):
        _store[(1,)](torch.zeros(1, dtype=dtype, device=gpu), 0)
    assert loaded == ["_store", "_store"]


def test_a_query_from_another_thread_breaks_a_capture(gpu):
    event, graph = torch.cuda.current_stream().record_event(), torch.cuda.CUDAGraph()
    errors = []
    threading.excepthook = errors.append
    with pytest.raises(RuntimeError, match="capture"), torch.cuda.graph(graph):
        (thread := threading.Thread(target=event.query)).start()
        thread.join()
    assert len(errors) == 1


def test_whatever_blocks_the_host_on_a_card_is_seen_as_a_wait(gpu):
    ids, pinned = torch.arange(6, device=gpu), torch.zeros(6, dtype=torch.int64, pin_memory=True)
    actions = {
        "item": lambda: ids[0].item(),
        "strided copy": lambda: ids[::2].cpu(),
        "pageable copy": lambda: torch.empty_like(pinned).copy_(ids, non_blocking=True),
        "upload": lambda: torch.tensor([1], device=gpu),
        "mask": lambda: ids[ids > 2],
        "nonzero": ids.nonzero,
        "pinned copy": lambda: pinned.copy_(ids, non_blocking=True),
        "arithmetic": lambda: torch.where(ids > 2, ids, -ids).sum(),
    }
    passed_unseen = []
    for name, action in actions.items():
        with device.recorded_waits() as waits:
            action()
        passed_unseen += [] if waits else [name]
    assert passed_unseen == ["pinned copy", "arithmetic"]
