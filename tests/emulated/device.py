"""What tests can ask of the emulated device, and tell it."""

import collections
import contextlib
import ctypes
import sys
import traceback

import torch

_driver = ctypes.CDLL("libcuda.so.1")
_driver.emulated_take_calls.restype = ctypes.c_char_p
_driver.emulated_is_capturing.restype = ctypes.c_bool
_captured_functions = []


def take_calls():
    """How often each CUDA call and kernel was made since the last time, on any thread."""
    lines = map(str.split, _driver.emulated_take_calls().decode().splitlines())
    return collections.Counter({name: int(count) for name, count in lines})


def our_kernels():
    """The names under which `take_calls` lists the guard's kernels."""
    from triton import JITFunction

    modules = [m for name, m in list(sys.modules.items()) if name.startswith("guard_telemetry.")]
    values = (value for module in modules for value in vars(module).values())
    return {value.__name__ for value in values if isinstance(value, JITFunction)}


def kernels_loaded_from_now():
    """A list that fills with names. A kernel is loaded on its first launch, even from a cache."""
    import triton

    names = []
    hook = triton.knobs.runtime.kernel_load_start_hook
    hook.add(lambda _module, _function, name, *_: names.append(name))
    return names


@contextlib.contextmanager
def recorded_waits():
    """Gives a list that fills with (call, Python stack) for each call that blocks the host."""
    waits = []

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def record(call):
        waits.append((call.decode(), traceback.extract_stack()[:-1]))

    _driver.emulated_observe_waits(record)
    try:
        yield waits
    finally:
        _driver.emulated_observe_waits(None)


@contextlib.contextmanager
def launches_dropped():
    """The driver returns at once from Triton's launches, so that only the host's time is left."""
    torch.cuda.synchronize()
    _driver.emulated_set_dry(True)
    try:
        yield
    finally:
        _driver.emulated_set_dry(False)


def remove_instructions(pattern):
    """After "barrier *" none holds. After "atomic kernel.py:60" that one is a load and a store.

    After "update kernel.py:60" it does nothing at all.
    """
    _driver.emulated_remove(pattern.encode())


def lose_coherence():
    """As under confidential computing: copies reach pinned memory, and kernels do not."""
    _driver.emulated_lose_coherence()


def keep_busy(cycles):
    """As `torch.cuda._sleep`, on a clock of 1 GHz."""
    _driver.emulated_keep_busy(_stream(), ctypes.c_long(cycles // 1000))


def zero(tensor):
    """For a contiguous one. The driver keeps no memory for pages of zeros."""
    address, size = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes)
    _driver.cudaMemsetAsync(address, 0, size, _stream())
    return tensor


def is_capturing():
    return _driver.emulated_is_capturing(_stream())


def launch(function):
    """Call it as a kernel of the current stream: after the earlier work, or at each replay."""
    _driver.emulated_count_call(b"cudaLaunchKernel")
    if is_capturing():
        _captured_functions.append(function)
        node = ctypes.c_long(len(_captured_functions) - 1)
        _driver.emulated_capture_python(_stream(), _replay, node)
        return None
    _driver.emulated_finish(_stream())
    return function()


def on_host(tensor):
    """The same memory as a CPU tensor. Like a kernel's pointer, it keeps nothing alive."""
    storage = tensor.untyped_storage()
    cpu = torch.device("cpu")
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    empty = torch.empty(0, dtype=tensor.dtype, device=cpu)
    return empty.set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _replay(node):
    try:
        with torch.inference_mode():
            _captured_functions[node]()
    except BaseException:  # ctypes would print it and go on
        _driver.emulated_fail(f"error in a replayed graph\n{traceback.format_exc()}".encode())


def _stream():
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(torch._C._cuda_getDevice()))
