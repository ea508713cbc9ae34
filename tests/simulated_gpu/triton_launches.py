"""Triton's interpreter as a kernel launch: it works on the device's memory, and reports each load and store."""

import numpy as np
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter

from . import native

_Executor, _Builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
_run, _patch_language = _Executor.__call__, interpreter._patch_lang
_patched_for = set()  # the modules whose functions the running launch has called


class _Driver:
    """What Inductor asks of Triton's, which would load libcuda."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return native.get_device()


def _launch(executor, *args, **kwargs):
    for position, argument in enumerate([*args, *kwargs.values()]):
        if getattr(argument, "is_cpu", False):
            raise ValueError(f"Pointer argument (at {position}) cannot be accessed from Triton (cpu tensor?)")
    native.begin_kernel(f"Triton's {executor.fn.__name__}".encode())
    _patched_for.clear()
    return _run(executor, *args, **kwargs)


def _patch_language_once(function):
    """The interpreter would do it at each call of a helper, which is most of a small kernel's time."""
    is_patched = function.__module__ in _patched_for
    _patched_for.add(function.__module__)
    return None if is_patched else _patch_language(function)


def _report(pointers, mask, writes):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    if addresses.size:
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        native.kernel_uses(int(addresses.min()), int(addresses.max()) + width, writes)


def _reporting(name, pointers_at, mask_at, writes):
    access = getattr(_Builder, name)

    def report_and_access(builder, *args):
        _report(args[pointers_at], args[mask_at], writes)
        return access(builder, *args)

    setattr(_Builder, name, report_and_access)


driver.set_active(_Driver())
interpreter._patch_lang = _patch_language_once
_Executor.__call__ = _launch
_Executor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)  # it would copy them to the host and back
_Executor._restore_args_dev = lambda executor, *arguments: None
_reporting("create_masked_load", pointers_at=0, mask_at=1, writes=False)
_reporting("create_masked_store", pointers_at=0, mask_at=2, writes=True)
_reporting("create_atomic_rmw", pointers_at=1, mask_at=3, writes=True)
