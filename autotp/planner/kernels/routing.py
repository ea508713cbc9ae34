"""Send the calls of known kernel functions through autotp, wherever the model's code has put those functions."""

from __future__ import annotations

import functools
import gc
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from autotp.passes.fused_kernels import KERNELS

from . import flex
from .as_ops import Function, on_whole_tensors, through_op
from .mixers import MIXERS, through_parts

_routed: dict[str, Function] = {}


def route_kernels() -> None:
    """For the libraries that are imported by now. On plain tensors, uncompiled, each function does what it did."""
    _route("torch.nn.attention.flex_attention", "flex_attention", flex.on_split_tensors)
    for name, kernel in KERNELS.items():
        _route(kernel.module, name, functools.partial(through_op, name))
    _route("causal_conv1d", "causal_conv1d_update", functools.partial(on_whole_tensors, "causal_conv1d_update"))
    for name, (mixer, scan) in MIXERS.items():
        if "causal_conv1d_fn" in _routed and scan in _routed:
            parts = {"convolve": _routed["causal_conv1d_fn"], "scan": _routed[scan]}
            _route(KERNELS[scan].module, name, functools.partial(through_parts, name, mixer, **parts))


def _route(module: str, name: str, make: Callable[[Function], Function]) -> None:
    original = getattr(sys.modules.get(module), name, None)
    if original is None or original is _routed.get(name):
        return
    holders = _holders(original)  # before the replacement holds it too
    replacement = _routed[name] = make(original)
    vars(replacement).update(__signature__=inspect.signature(original))
    for holder in holders:
        if isinstance(holder, types.CellType):
            holder.cell_contents = replacement
        else:
            holder.update({key: replacement for key, value in list(holder.items()) if value is original})


def _holders(function: Function) -> list[Any]:
    """Models import a kernel by name, keep it as an attribute or wrap it, so changing its own module is not enough."""
    modules = [vars(module) for module in list(sys.modules.values()) if isinstance(module, types.ModuleType)]
    return modules + [holder for holder in gc.get_referrers(function) if type(holder) in (dict, types.CellType)]
