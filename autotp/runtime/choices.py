"""Discrete choices in code that runs uncompiled. ``passes/choices.py`` says why the ranks must agree on them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotp.passes import choices
from autotp.passes import torch_internals as internals
from autotp.passes.call import named
from autotp.passes.redistribute import Group

_OPERATORS = {"__gt__", "__ge__", "__lt__", "__le__", "__eq__", "__ne__"}
_ALIASES = {"greater", "greater_equal", "less", "less_equal", "not_equal", "gumbel_softmax"}
_CASTS = {"to", "type", "type_as", "long", "int", "short", "char", "byte"}
_MAY_CHOOSE = choices.SELECTIONS | choices.DECISIONS | choices.EQUALITIES | _OPERATORS | _ALIASES | _CASTS


class AgreeOnChoices(TorchFunctionMode):
    """It sees every torch call, so it only tells by name which to look into. Dynamo can compile under it."""

    def __init__(self, group: Group, device: torch.device | None) -> None:
        super().__init__()
        self.group, self.device = group, device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or getattr(function, "__name__", "") not in _MAY_CHOOSE:
            return function(*args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        are_whole = all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)
        can_differ = any(x.is_floating_point() and x.device == self.device for x in tensors)
        if not (are_whole and can_differ) or internals.in_module_hook():  # a hook that logs may run on one rank alone
            return function(*args, **kwargs)
        with _AgreeOnOps(self.group):
            return function(*args, **kwargs)


class _AgreeOnOps(internals.TorchDispatchMode):
    """Below autograd, which therefore saves the agreed indices."""

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group = group

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, arguments = op(*args, **kwargs), named(op, args, kwargs)
        return choices.agreed_result(arguments, result, self.group) if choices.is_choice(op, arguments) else result
