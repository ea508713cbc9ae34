"""Handles: what the model's code between layers holds in place of results and weights, on every stage alike."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.places import model_line
from autotp.passes import torch_internals as internals
from autotp.runtime.tensors.outputs import Postponed


@dataclass(eq=False)
class StageResult:
    """A tensor that some stage has computed. Only that stage, and those to which it is sent, have its value."""

    key: str
    value: Tensor | None
    is_used: bool = False

    def __call__(self) -> Tensor:
        if self.value is None:
            raise UsageError(
                f"at {model_line(sys._getframe())}, forward reads a result of an earlier stage that has not been sent. "
                "Use it in every forward, by torch's own functions, or choose plan.cuts that keep both on one stage"
            )
        self.is_used = True
        return _outside_functions(self.value)


@dataclass(eq=False)
class StageWeight:
    """A weight that forward has read outside its layer. Only a use of it needs the stage that holds it."""

    shard: Tensor
    read: Callable[[Tensor], Tensor]

    def __call__(self) -> Tensor:
        _outside_functions(self.shard)
        return self.read(self.shard)


def _outside_functions(value: Tensor) -> Tensor:
    """An autograd function that was given a handle would send the gradient nowhere."""
    if internals.in_custom_function() and value.requires_grad:
        raise UsageError(
            f"pp cannot follow the autograd function at {model_line(sys._getframe())}, which lies between layers. "
            "Move it into a layer. For a checkpoint, pass use_reentrant=False"
        )
    return value


def source_of(tensor: Any) -> Any:
    """``None`` for a tensor that is no handle."""
    source = tensor.source if type(tensor) is Postponed else None
    return source if isinstance(source, (StageResult, StageWeight)) else None


def own_value(tensor: Tensor) -> Tensor:
    source = source_of(tensor)
    return source() if source else tensor
