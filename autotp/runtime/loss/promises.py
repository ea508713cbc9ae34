"""The place of uncomputed logits in the autograd graph.

A custom autograd function takes its inputs without a torch function, so its gradient goes to the tensor that stands for
the logits, and not to their value. These nodes carry it on to the head. Nothing else reaches them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.spans import Spans
from autotp.runtime.tensors.blank import stand_in
from autotp.runtime.tensors.outputs import whole

from .chunks import Vocabulary
from .product import Product
from .replay import Making


def written_before_custom_function() -> UsageError:
    return UsageError("a custom autograd function was given logits that were changed in place. Pass logits.clone()")


class HeadPromise(torch.autograd.Function):
    """Gives the tensor that stands for the logits. Backward: the head's gradients, with ``x``'s all-reduced."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, product: Product, cls: type, like: Tensor
    ) -> Tensor:
        ctx.vocabulary = product.vocabulary
        ctx.tokens = product.tokens
        ctx.save_for_backward(x, weight)
        return stand_in(cls, like, x.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        vocabulary: Vocabulary = ctx.vocabulary
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_piece = whole(grad).reshape(-1, vocabulary.size).narrow(1, vocabulary.first, weight.shape[0])
        grad_piece = ctx.tokens.own(grad_piece)
        grad_x = grad_piece @ weight if needs_x else None
        if grad_x is not None and vocabulary.group:
            grad_x = vocabulary.group.all_reduce(grad_x)
        grad_weight = grad_piece.T @ x if needs_weight else None
        grad_bias = grad_piece.sum(0) if needs_bias else None
        all_rows = Spans.span(0, ctx.tokens.count)
        return *ctx.tokens.gradients((grad_x, grad_weight, grad_bias), all_rows), None, None, None


class StepPromise(torch.autograd.Function):
    """Gives the tensor that stands for ``step(parent)``.

    Backward runs the step again, on what the parent's ``making`` makes. A linear step has none, since any values do.
    """

    @staticmethod
    def forward(
        ctx: Any, parent: Tensor, step: Callable[[Tensor], Tensor], making: Making | None, cls: type, like: Tensor
    ) -> Tensor:
        ctx.step = step
        ctx.making = making
        ctx.shape = parent.shape
        ctx.dtype = parent.dtype
        return stand_in(cls, like, parent.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.making is None:
            parent = torch.empty(ctx.shape, dtype=ctx.dtype, device=grad.device)
        elif ctx.making.was_written:
            raise written_before_custom_function()
        else:
            parent = whole(ctx.making.get()).detach()
        if not internals.keeps_graph():
            ctx.making = None
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(ctx.step(parent.requires_grad_()), parent, whole(grad))
        return grad, None, None, None, None


class SamePromise(torch.autograd.Function):
    """Gives the same promise as another class. Backward passes the gradient on."""

    @staticmethod
    def forward(ctx: Any, promise: Tensor, cls: type) -> Tensor:
        like = torch.empty(promise.shape, dtype=promise.dtype, device="meta")
        return stand_in(cls, like, promise.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
