"""Add up the gradients of a pipeline's micro-batches, in float32 and for whole pieces."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.zero.gradients import Accumulator
from autotp.zero.weight import Unit, Weight

OUTSIDE_THE_SCHEDULE = (
    "under pp, backward has come to a tensor that a hook or an attribute has kept from inside forward. Only one stage "
    "has it, and only for one micro-batch. Add that part of the loss in forward, or return the tensor from forward"
)


class GradientSums:
    def __init__(self) -> None:
        self.totals: dict[Weight, Tensor] = {}
        self.deferred: list[Callable[[], None]] | None = None  # takes the products that a backward may leave for later
        # The autograd nodes that have handed in gradients. One outlives the schedule only behind a kept tensor.
        self.nodes: weakref.WeakSet[Any] = weakref.WeakSet()

    @torch.no_grad()
    def add(self, unit: Unit, grads: Sequence[Tensor | None]) -> None:
        totals, additions = [], []
        for weight, grad in zip(unit, grads, strict=True):
            if grad is not None and weight in self.totals:
                totals.append(self.totals[weight])
                additions.append(grad)
            elif grad is not None:
                self.totals[weight] = grad.to(sum_type(weight), memory_format=torch.contiguous_format, copy=True)
        if totals:
            internals.add_each_(totals, additions)

    def accumulator_for(self, weight: Weight) -> Accumulator:
        is_empty = weight not in self.totals
        if is_empty:
            self.totals[weight] = torch.empty(weight.layout.piece_shape, dtype=sum_type(weight), device=weight.device)
        return Accumulator(self.totals[weight], is_empty=is_empty)


def sum_type(weight: Weight) -> torch.dtype:
    return torch.promote_types(weight.dtype, torch.float32)
