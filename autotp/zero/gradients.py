"""Add finished gradients to the parameters' ``grad``, on the device or where they are offloaded."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals

from .weight import Weight


class Accumulator(NamedTuple):
    """A float32 sum to which a product may add a gradient, times ``factor``."""

    total: Tensor
    factor: float = 1.0
    is_empty: bool = False  # it has just been made, and holds no values yet

    def add_product(self, left: Tensor, right: Tensor) -> None:
        total, kept = self.total, 0 if self.is_empty else 1
        if left.dtype == total.dtype:
            total.addmm_(left, right, beta=kept, alpha=self.factor)
        else:
            torch.addmm(total, left, right, out_dtype=total.dtype, beta=kept, alpha=self.factor, out=total)
        torch.autograd.graph.increment_version(total)  # inside an op, a write is not counted


def local_accumulator(weight: Weight, factor: float) -> Accumulator | None:
    """The parameter's ``grad``, for a weight of which no other rank has a gradient."""
    parameter = weight.parameter
    grad = parameter.grad
    if parameter.dtype != torch.float32:
        return None
    if grad is None:
        weight.keep_gradient(_empty_gradient(weight))
        return Accumulator(parameter.grad, factor, is_empty=True)
    is_plain = grad.layout == torch.strided and grad.is_contiguous() and not grad.requires_grad  # a script may set it
    return Accumulator(grad, factor) if is_plain else None


def add_gradients(weights: Sequence[Weight], grads: Sequence[Tensor]) -> None:
    """Add to each ``grad``. The tensors have their parameters' type and device, and may become the gradients."""
    totals, additions = [], []
    for weight, grad in zip(weights, grads, strict=True):
        if weight.parameter.grad is None:
            weight.keep_gradient(grad)
        else:
            totals.append(weight.parameter.grad)
            additions.append(grad)
    if host := weights[0].host:
        host.add(totals, additions)
    elif totals:
        internals.add_each_(totals, additions)


def add_local_gradients(grads: Mapping[Weight, Tensor], factor: float, may_keep: bool = False) -> None:
    """Add gradients of the compute copies, times ``factor``, to the parameters' ``grad``. No other rank has any."""
    in_place = [weight for weight in grads if weight.parameter.grad is not None and not weight.host]
    if in_place:
        totals = [weight.parameter.grad for weight in in_place]
        internals.add_each_(totals, [grads[weight] for weight in in_place], alpha=factor)
    others = [weight for weight in grads if weight.parameter.grad is None or weight.host]
    if not others:
        return
    widened = [grads[weight] for weight in others]
    if not (may_keep and all(_is_like_parameter(grads[weight], weight) for weight in others)):
        widened, given = [_empty_gradient(weight) for weight in others], widened
        internals.copy_all(widened, given)
    if factor != 1:
        internals.multiply_each_(widened, factor)
    if host := others[0].host:
        host.download(widened, then=functools.partial(add_gradients, others))
    else:
        add_gradients(others, widened)


def _is_like_parameter(grad: Tensor, weight: Weight) -> bool:
    return grad.dtype == weight.parameter.dtype and grad.shape == weight.parameter.shape and grad.is_contiguous()


def _empty_gradient(weight: Weight) -> Tensor:
    return torch.empty(weight.parameter.shape, dtype=weight.parameter.dtype, device=weight.device)
