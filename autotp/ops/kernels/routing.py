"""Send the calls of known kernel functions through autotp, wherever the model's code has put those functions."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable

from torch import nn

from autotp.core.rebinding import rebind
from autotp.passes.rules.fused_kernels import KERNELS

from .as_ops import through_op
from .mixers import MIXERS, through_parts
from .operands import Function, on_whole_tensors

_replacements: dict[str, Function] = {}  # by the name of the function that each replaced
_originals: list[tuple[Function, Function]] = []  # each with its replacement


def route_kernels(model: nn.Module) -> None:
    """Wrap the kernels of the libraries that are imported by now. It may be called any number of times.

    On plain tensors, uncompiled, each function does what it did. ``model`` may hold some of them itself.
    """
    for name, kernel in KERNELS.items():
        route(kernel.module, name, functools.partial(through_op, name))
    route("causal_conv1d", "causal_conv1d_update", functools.partial(on_whole_tensors, "causal_conv1d_update"))
    for name, (mixer, scan) in MIXERS.items():
        if "causal_conv1d_fn" in _replacements and scan in _replacements:
            parts = {"convolve": _replacements["causal_conv1d_fn"], "scan": _replacements[scan]}
            route(KERNELS[scan].module, name, functools.partial(through_parts, name, mixer, **parts))
    rebind(_originals, model)


def route(module: str, name: str, wrap: Callable[[Function], Function]) -> None:
    """Make ``wrap(function)`` the replacement of a function of an imported module, unless it has one."""
    original = getattr(sys.modules.get(module), name, None)
    if original is None or any(original in pair for pair in _originals):
        return
    replacement = _replacements[name] = wrap(original)
    vars(replacement).update(__signature__=inspect.signature(original))
    _originals.append((original, replacement))
