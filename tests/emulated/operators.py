"""Torch's own CUDA kernels are machine code, so its CPU kernels do their work, on the same memory.

Everything else is torch's real CUDA build: allocators, pinned memory, streams, events, plain
copies and graph capture.
"""

import functools
import numbers
import warnings

import torch

from tests.emulated import device

aten = torch.ops.aten
# They have a CUDA implementation, and it launches no kernel.
_NATIVE = {
    "_local_scalar_dense",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
}
# The host needs their result, or its size, so on a card they wait for the stream.
_WAITING = {"_unique2", "bincount", "equal", "masked_select", "nonzero", "unique_consecutive"}
_LARGE_BYTES = 2**21
_libraries = []  # a registration lasts as long as its library


def install():
    """Called at the end of `import torch`."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    native_copy = torch.library.get_kernel(aten.copy_.default, "CUDA")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("copy_", functools.partial(_copy, native_copy), "CUDA", with_keyset=True)
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and _launches_kernels(name):
                library.impl(name, functools.partial(_run, name), "CUDA")
    torch.cuda._sleep = lambda cycles: device.keep_busy(cycles)  # `device` may still be loading
    for backend in ("flash", "mem_efficient", "cudnn"):  # none has a CPU kernel
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)


def _launches_kernels(name):
    base, _, overload = name.partition(".")
    schema = torch._C._get_schema(f"aten::{base}", overload)
    is_view = any(a.alias_info and not a.alias_info.is_write for a in schema.arguments)
    return not is_view and base not in _NATIVE and base != "copy_"


@functools.cache
def _operator(name):
    base, _, overload = name.partition(".")
    return getattr(getattr(aten, base), overload or "default")


def _copy(native, keys, target, source, non_blocking=False):
    """As on a card: a plain copy between the two memories, and a kernel for any conversion."""
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    same_form = (target.dtype, target.shape) == (source.dtype, source.shape)
    if same_form and target.is_contiguous() and source.is_contiguous():
        return native.call_boxed(keys, target, source, non_blocking)
    if target.is_cuda and source.is_cuda:
        device.launch(functools.partial(device.on_host(target).copy_, device.on_host(source)))
        return target
    plain = functools.partial(torch.empty, target.shape, dtype=target.dtype)
    sent = plain(device=source.device).copy_(source)
    if target.is_contiguous():
        return target.copy_(sent, non_blocking)
    return target.copy_(plain(device=target.device).copy_(sent, non_blocking and target.is_cuda))


def _run(name, *args, **kwargs):
    """An operator writes into its arguments, or else its results are copied to the device."""
    if name == "zero_" and args[0].nbytes >= _LARGE_BYTES and args[0].is_contiguous():
        return device.zero(args[0])
    operator = _operator(name)
    schema = operator._schema
    given = dict(zip((a.name for a in schema.arguments), args, strict=False)) | kwargs
    _wait_if_a_card_would(name, given)
    on_host = {
        a.name: _host_argument(schema, a, given[a.name])
        for a in schema.arguments
        if a.name in given
    }
    outputs = [a.name for a in schema.arguments if a.is_out]
    written = [a.name for a in schema.arguments if a.alias_info]
    # An `out=` tensor that is still empty has to grow, which its alias cannot.
    unsized = [output for output in outputs if given[output].numel() == 0]
    if written and not unsized:
        device.launch(lambda: operator(**on_host))
        results = [given[name] for name in outputs or written][: len(schema.returns)]
    else:

        def compute(arguments):
            fresh = {
                name: torch.empty(0, dtype=arguments[name].dtype, device="cpu") for name in outputs
            }
            return operator(**arguments | fresh)

        results = _run_for_new_results(compute, on_host, [given[name] for name in outputs])
        if not outputs:
            return results
    return results[0] if len(results) == 1 else tuple(results) or None


def _run_for_new_results(compute, arguments, outputs):
    if device.is_capturing():  # the inputs hold nothing yet, but the results need their shapes
        made = compute({name: _harmless(name, value) for name, value in arguments.items()})
    else:
        made = device.launch(lambda: compute(arguments))
    if outputs:
        results = [out.resize_(one.shape) for out, one in zip(outputs, _tensors(made), strict=True)]
    else:
        results = _map_tensors(lambda one: torch.empty_like(one, device="cuda"), made)
    targets = [device.on_host(result) for result in _tensors(results)]

    def store(values):
        for target, value in zip(targets, _tensors(values), strict=True):
            target.copy_(value)

    if device.is_capturing():
        device.launch(lambda: store(compute(arguments)))
    else:
        store(made)
    return results


def _harmless(name, value):
    """0 is an index into anything, and 1 a divisor."""
    return _map_tensors(torch.ones_like if name == "other" else torch.zeros_like, value)


def _wait_if_a_card_would(name, given):
    indices = _tensors(given.get("indices")) if name.startswith(("index.", "_index_put")) else []
    has_mask = any(index.is_cuda and index.dtype == torch.bool for index in indices)
    fills_by_mask = "values" in given and given["values"].numel() == 1
    if name.partition(".")[0] in _WAITING or (has_mask and not fills_by_mask):
        torch.cuda.current_stream().synchronize()


def _host_argument(schema, argument, value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if isinstance(value, torch.Generator):
        return None
    if isinstance(value, numbers.Number) and isinstance(argument.type, torch.TensorType):
        takes_numbers = torch._C._should_allow_numbers_as_tensors(schema.name.partition("::")[2])
        return value if takes_numbers else torch.tensor(value, device="cpu")
    return _map_tensors(lambda tensor: device.on_host(tensor) if tensor.is_cuda else tensor, value)


def _map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []
