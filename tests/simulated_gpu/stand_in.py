"""Write a CUDA kernel in Python, for an op whose CPU kernel is missing or behaves differently."""

import warnings

import torch

_OURS = torch.library.Library("simulated_gpu", "FRAGMENT")
_ATEN = torch.library.Library("aten", "IMPL")


def stand_in(name, then=lambda result: result):
    """The function sees the operands as CPU tensors, with their strides and addresses, and counts as one launch.

    ``then`` gets its result, on the device.
    """
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    own_name, schema = name.replace(".", "_").lstrip("_"), str(op._schema)

    def register(function):
        def on_host(*args, **kwargs):
            with torch._C.DisableTorchFunction(), torch.no_grad():
                return function(*args, **kwargs)

        def on_device(*args, **kwargs):
            with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
                return then(getattr(torch.ops.simulated_gpu, own_name).default(*args, **kwargs))

        is_random = torch.Tag.nondeterministic_seeded in op.tags
        _OURS.define(own_name + schema[schema.index("(") :], tags=[torch.Tag.nondeterministic_seeded] * is_random)
        _OURS.impl(own_name, on_host, "CPU")
        with warnings.catch_warnings(action="ignore"):  # that the CPU kernel is replaced
            _ATEN.impl(name, on_device, "CUDA", allow_override=True)
        return function

    return register


def require(condition, message):
    """A part of the real kernel's contract, whether that kernel checks it or only relies on it."""
    if not condition:
        raise RuntimeError(f"simulated GPU: {message}")


def is_aligned(tensor):
    """Whether each row starts at a multiple of 16 bytes, as vector loads need."""
    steps = [stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1]
    return tensor.data_ptr() % 16 == 0 and all(step * tensor.itemsize % 16 == 0 for step in steps)
