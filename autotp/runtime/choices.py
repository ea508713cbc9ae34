"""Discrete choices in code that runs uncompiled. ``passes/choices.py`` says why the ranks must agree on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotp.core.mesh import Axis
from autotp.core.replicas import plain_gradient
from autotp.passes import choices
from autotp.passes import torch_internals as internals
from autotp.passes.call import named
from autotp.passes.redistribute import Group

from .parameters.whole_tensor import WholeTensor
from .running import running
from .tensors.split_tensor import SplitTensor

_OPERATORS = {"__gt__", "__ge__", "__lt__", "__le__", "__eq__", "__ne__"}
_ALIASES = {"greater", "greater_equal", "less", "less_equal", "not_equal", "gumbel_softmax"}
_CASTS = {"to", "type", "type_as", "long", "int", "short", "char", "byte"}
_MAY_CHOOSE = choices.SELECTIONS | choices.DECISIONS | choices.EQUALITIES | _OPERATORS | _ALIASES | _CASTS
# These hand values to Python, which may branch on them.
_ARRAYS = {"numpy", "__array__"}
_READS = {"item", "tolist", "is_nonzero", "__bool__", "__int__", "__float__", "__complex__", *_ARRAYS}
_TESTS = {"equal", "allclose", "__contains__"}
_WATCHED = _MAY_CHOOSE | _READS | _TESTS | {"cpu"}


class AgreeOnChoices(TorchFunctionMode):
    """Under this mode, the ranks of a tp group take the same result from each op that makes a discrete choice.

    It sees every torch call, so it only tells by name which to look into. Dynamo can compile under it.
    """

    def __init__(self, tp: Axis, device: torch.device | None) -> None:
        super().__init__()
        self.tp = tp
        self.device = device
        self._has_left_device = False  # whether values that may differ have been copied to the host

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (name := getattr(function, "__name__", "")) not in _WATCHED:
            return function(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        inexact = next(filter(self._can_differ, tensors), None)
        if inexact is None or running.in_hook:
            return function(*args, **kwargs)
        group = self._group_for(inexact)
        if name in _TESTS:
            answer = torch.full((), function(*args, **kwargs), device=inexact.device)
            return bool(choices.from_first_rank(answer, group))
        if name in _READS and args and (_is_ordinary(inexact) or isinstance(inexact, SplitTensor)):
            return _first_ranks_read(function, args, kwargs, group)
        may_choose = name in _MAY_CHOOSE and all(map(_is_ordinary, tensors))
        with _AgreeOnOps(group) if may_choose else contextlib.nullcontext():
            result = function(*args, **kwargs)
        self._has_left_device |= isinstance(result, Tensor) and result.is_cpu and not inexact.is_cpu
        return result

    def _can_differ(self, tensor: Tensor) -> bool:
        is_computed = tensor.device == self.device or (self._has_left_device and tensor.is_cpu)
        return is_computed and (tensor.is_floating_point() or tensor.is_complex())

    def _group_for(self, tensor: Tensor) -> Group:
        group = self.tp.group_for(tensor)
        return Group(group.group_name if group else "", self.tp.rank, self.tp.size)


def _first_ranks_read(function: Any, args: Any, kwargs: Any, group: Group) -> Any:
    """What a call such as ``item`` gives on the first rank."""
    first = choices.from_first_rank(plain_gradient(args[0].detach()), group)
    if function.__name__ not in _ARRAYS:
        return function(first, *args[1:], **kwargs)
    array = function(*args, **kwargs)  # it may share the tensor's memory, and the caller may count on that
    if array.flags.writeable:
        numpy.copyto(array, function(first, *args[1:], **kwargs))
    return array


@contextlib.contextmanager
def on_own_pieces() -> Iterator[None]:
    """For code that knows that its plain tensors differ between the ranks, so that its choices must too."""
    mode = internals.leave_function_mode(AgreeOnChoices)
    try:
        yield
    finally:
        if mode:
            mode.__enter__()


def _is_ordinary(tensor: Tensor) -> bool:
    if isinstance(tensor, WholeTensor):
        return not tensor.memory.layout.is_split
    return type(tensor) in (Tensor, torch.nn.Parameter)


class _AgreeOnOps(internals.TorchDispatchMode):
    """Replaces each choice by the agreed one. It runs below autograd, which therefore saves the agreed indices."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        arguments = named(op, args, kwargs)
        if not choices.is_choice(op, arguments):
            return result
        return choices.agreed_result(arguments, result, self.group)
