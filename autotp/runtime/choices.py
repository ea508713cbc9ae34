"""Discrete choices in code that runs uncompiled. ``passes/choices.py`` says why the ranks must agree on them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotp.passes import choices
from autotp.passes import torch_internals as internals
from autotp.passes.call import named
from autotp.passes.redistribute import Group

from .outside.parts import part_of

_OPERATORS = {"__gt__", "__ge__", "__lt__", "__le__", "__eq__", "__ne__"}
_ALIASES = {"greater", "greater_equal", "less", "less_equal", "not_equal", "gumbel_softmax"}
_CASTS = {"to", "type", "type_as", "long", "int", "short", "char", "byte"}
_MAY_CHOOSE = choices.SELECTIONS | choices.DECISIONS | choices.EQUALITIES | _OPERATORS | _ALIASES | _CASTS


class AgreeOnChoices(TorchFunctionMode):
    """Under this mode, the ranks of a tp group take the same result from each op that makes a discrete choice.

    It sees every torch call, so it only tells by name which to look into. Dynamo can compile under it.
    """

    def __init__(self, group: Group, device: torch.device | None) -> None:
        super().__init__()
        self.group = group
        self.device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or getattr(function, "__name__", "") not in _MAY_CHOOSE:
            return function(*args, **kwargs)
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        are_whole = all(map(_is_ordinary, tensors))
        can_differ = any(tensor.is_floating_point() and tensor.device == self.device for tensor in tensors)
        if not (are_whole and can_differ) or internals.in_module_hook():  # a hook that logs may run on one rank alone
            return function(*args, **kwargs)
        with _AgreeOnOps(self.group):
            return function(*args, **kwargs)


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
    part = part_of(tensor)
    return not part.layout.is_split if part else type(tensor) in (Tensor, torch.nn.Parameter)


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
