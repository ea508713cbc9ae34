"""What the host knows of a batch that is on a GPU. Reading the batch itself would make the host wait for the device."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autotp.passes import torch_internals as internals

_MOVES = {"to", "cuda"}
# What scripts and losses do to ids, masks and labels. Each gives the same on any device, and changes no operand.
_FOLLOWED = {
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous", "clone", "long", "int", "bool"),
    *("__getitem__", "index_select", "pad", "roll", "cat", "stack", "where", "masked_fill"),
    *("eq", "ne", "mul", "__eq__", "__ne__", "__mul__", "__and__", "__or__", "__invert__"),
}
_WATCHED = {*_MOVES, *_FOLLOWED, "__setitem__"}
_copies = WeakIdKeyDictionary()  # for a tensor, its values and its version when it had them


def host_copy(tensor: Tensor) -> Tensor | None:
    """The tensor's values, if they can be had without a wait. The caller must not write to them."""
    if type(tensor) is not Tensor or tensor.is_cpu:
        return tensor if type(tensor) is Tensor else None
    copy, version = _copies.get(tensor, (None, None))
    return copy if copy is not None and version == internals.version_of(tensor) else None


def is_known_on_host(value: object) -> bool:
    """Whether it is a tensor on a GPU that has a host copy."""
    return isinstance(value, Tensor) and value in _copies


def remember(tensor: Tensor, values: Tensor) -> None:
    if not (tensor.is_cpu or tensor.is_inference() or tensor.is_floating_point()):
        _copies[tensor] = values, internals.version_of(tensor)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor.to(device)``, after which ``host_copy`` knows whole numbers."""
    moved = tensor.to(device)
    if moved is not tensor and tensor.is_cpu and not tensor.is_floating_point():
        remember(moved, tensor.clone())
    return moved


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pinned memory waits for nothing that the device has yet to do."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class FollowOnHost(TorchFunctionMode):
    """Under this mode, what is computed from tensors that have a host copy gets one too."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (name := getattr(function, "__name__", "")) not in _WATCHED:
            return function(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if first is not None and name != "where" and (type(first) is not Tensor or first.is_floating_point()):
            return function(*args, **kwargs)
        copies = _copies_of((args[:1], {}) if name in _MOVES else (args, kwargs))
        result = function(*args, **kwargs)
        made = first if name == "__setitem__" else result
        if copies is None or type(made) is not Tensor or made.is_cpu or "out" in kwargs:
            return result
        host_args, host_kwargs = copies
        if name in _MOVES:
            values = host_args[0].to(made.dtype, copy=True)
        elif name == "__setitem__":
            function(values := host_args[0].clone(), *host_args[1:])
        else:
            values = function(*host_args, **host_kwargs)
        remember(made, values)
        return result


def following_on_host() -> contextlib.AbstractContextManager[Any]:
    return FollowOnHost() if torch.cuda.is_available() else contextlib.nullcontext()


def with_host_copies(batches: Iterator[Any]) -> Iterator[Any]:
    """For a loader that moves its batches to the device."""
    while True:
        with following_on_host():
            taken = list(itertools.islice(batches, 1))
        if not taken:
            return
        yield taken.pop()


def _copies_of(arguments: Any) -> Any:
    """The arguments with each tensor's host copy in its place, or ``None`` if one has none."""
    leaves, structure = internals.pytree.tree_flatten(arguments)
    copies = [host_copy(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    is_known = all(copy is not None or leaf is None for copy, leaf in zip(copies, leaves, strict=True))
    return internals.pytree.tree_unflatten(copies, structure) if is_known else None
