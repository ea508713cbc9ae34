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
from autotp.runtime.outputs import whole

from .chunks import Vocabulary
from .replay import Recipe


def stand_in(cls: type, like: Tensor, device: torch.device) -> Any:
    kind = torch.empty(0, dtype=like.dtype, device=device)
    return internals.wrapper_tensor(cls, like.shape, like.stride(), 0, kind)


def written_before_custom_function() -> UsageError:
    return UsageError("a custom autograd function was given logits that were changed in place. Pass logits.clone()")


class HeadPromise(torch.autograd.Function):
    """The logits themselves. Backward: the head's gradients, with ``x``'s all-reduced."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, vocabulary: Vocabulary, cls: type, like: Tensor
    ) -> Tensor:
        ctx.vocabulary = vocabulary
        ctx.save_for_backward(x, weight)
        return stand_in(cls, like, x.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight), vocabulary = ctx.saved_tensors, ctx.vocabulary
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad = whole(grad).reshape(-1, vocabulary.size).narrow(1, vocabulary.first, weight.shape[0])
        grad_x = grad @ weight if needs_x else None
        if grad_x is not None and vocabulary.group:
            grad_x = vocabulary.group.all_reduce(grad_x)
        return grad_x, grad.T @ x if needs_weight else None, grad.sum(0) if needs_bias else None, None, None, None


class StepPromise(torch.autograd.Function):
    """``step(parent)``. Backward runs the step again, on the parent's ``recipe`` or, if it is linear, on anything."""

    @staticmethod
    def forward(
        ctx: Any, parent: Tensor, step: Callable[[Tensor], Tensor], recipe: Recipe | None, cls: type, like: Tensor
    ) -> Tensor:
        ctx.step, ctx.recipe, ctx.shape, ctx.dtype = step, recipe, parent.shape, parent.dtype
        return stand_in(cls, like, parent.device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.recipe is None:
            parent = torch.empty(ctx.shape, dtype=ctx.dtype, device=grad.device)
        elif internals.version_of(ctx.recipe.get()) != ctx.recipe.version:
            raise written_before_custom_function()
        else:
            parent = whole(ctx.recipe.get()).detach()
        if not internals.keeps_graph():
            ctx.recipe = None
        with torch.enable_grad():
            (grad,) = torch.autograd.grad(ctx.step(parent.requires_grad_()), parent, whole(grad))
        return grad, None, None, None, None


class Blank(Tensor):
    """It has a shape and a type, and can only be cast. It takes a promise through code that expects a real tensor."""

    __torch_function__: Any = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        x, *rest = args
        like = torch.empty(x.shape, dtype=x.dtype, device="meta")
        options = {name: value for name, value in (kwargs or {}).items() if name != "device"}
        return stand_in(cls, op(like, *rest, **options), x.device)


class Alias(torch.autograd.Function):
    """The same promise, as another class."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cls: type) -> Tensor:
        return stand_in(cls, torch.empty(x.shape, dtype=x.dtype, device="meta"), x.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None
