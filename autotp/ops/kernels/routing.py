"""Send the calls of known kernel functions through autotp, wherever the model's code has put those functions."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from autotp.passes.rules.fused_kernels import KERNELS

from .as_ops import through_op
from .mixers import MIXERS, through_parts
from .operands import Function, on_whole_tensors

_replacements: dict[str, Function] = {}  # by the name of the function that each replaced


def route_fused_kernels() -> None:
    """Wrap the kernels of the libraries that are imported by now. It may be called any number of times.

    On plain tensors, uncompiled, each function does what it did.
    """
    for name, kernel in KERNELS.items():
        route(kernel.module, name, functools.partial(through_op, name))
    route("causal_conv1d", "causal_conv1d_update", functools.partial(on_whole_tensors, "causal_conv1d_update"))
    for name, (mixer, scan) in MIXERS.items():
        if "causal_conv1d_fn" in _replacements and scan in _replacements:
            parts = {"convolve": _replacements["causal_conv1d_fn"], "scan": _replacements[scan]}
            route(KERNELS[scan].module, name, functools.partial(through_parts, name, mixer, **parts))


def route(module: str, name: str, wrap: Callable[[Function], Function]) -> None:
    """Replace a function of an imported module by ``wrap(function)`` everywhere, unless that has been done."""
    original = getattr(sys.modules.get(module), name, None)
    if original is None or original is _replacements.get(name):
        return
    holders = _holders(original)  # before the replacement holds it too
    replacement = _replacements[name] = wrap(original)
    vars(replacement).update(__signature__=inspect.signature(original))
    for holder in holders:
        if isinstance(holder, types.CellType):
            holder.cell_contents = replacement
        else:
            holder.update({key: replacement for key, value in list(holder.items()) if value is original})


def _holders(function: Function) -> list[Any]:
    """The dicts and closure cells that may hold a function.

    Models import a kernel by name, keep it as an attribute or wrap it, so changing its own module is not enough.
    """
    namespaces = [vars(module) for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
    others = [holder for holder in gc.get_referrers(function) if type(holder) in (dict, types.CellType)]
    return namespaces + others
