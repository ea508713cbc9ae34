"""A tensor of whole shape that holds only this rank's stripe of the tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.core.replicas import plain_gradient
from autotp.passes import torch_internals as internals
from autotp.passes.call import named
from autotp.passes.context.moves import Mover
from autotp.passes.context.stripes import Spread, Stripe
from autotp.passes.placement import WHOLE, Placement
from autotp.passes.redistribute import redistribute
from autotp.passes.rules.finding import has_rule
from autotp.runtime.context import Context

from .piece_holder import Memory
from .split_tensor import SplitTensor
from .on_stripes import StripedDispatch


@dataclass
class _StripedMemory(Memory):
    stripe: Spread = WHOLE


class Striped(SplitTensor):
    """The stripe that it holds may itself be split over tp. To code that knows only of tp, this tensor is whole."""

    _stripe: Stripe

    @staticmethod
    def from_stripe(local: Tensor, stripe: Stripe, context: Context, like: Tensor | None = None) -> Striped:
        """Wrap a stripe, without autograd. ``like`` gives the whole's strides."""
        if like is None:
            shape = list(local.shape)
            shape[stripe.dim] = shape[stripe.dim] // stripe.rows * stripe.length
            like = torch.empty(shape, device="meta")
            local = local.contiguous()
        tensor = Striped.of(local, WHOLE, context, like)
        tensor._stripe = stripe
        tensor._memory = _StripedMemory(local, WHOLE, like.shape, like.stride(), stripe=stripe)
        return tensor

    @property
    def spread(self) -> Spread:
        return self._stripe if self._memory.whole is None else WHOLE

    def spread_as(self, spread: Spread) -> Tensor:
        """What this rank would hold under another spread. It may take a collective."""
        local = self._piece if self._memory.whole is None else self.piece
        return Mover(self.context.cp_group).move(local, self.spread, spread)

    def placed(self, placement: Placement) -> Tensor:
        return redistribute(plain_gradient(self.spread_as(WHOLE)), WHOLE, placement, self.context.tp_group)

    @property
    def piece(self) -> Tensor:
        self.gather_memory()
        return super().piece

    def gather_memory(self) -> None:
        memory = self._memory
        if memory.whole is None:
            assert isinstance(memory, _StripedMemory)
            whole = plain_gradient(Mover(self.context.cp_group).move(memory.piece, memory.stripe, WHOLE))
            memory.whole = whole.new_empty_strided(memory.shape, memory.strides).copy_(whole)

    def take_data_of(self, value: Tensor) -> None:
        self._piece = self.piece
        super().take_data_of(value)
        self._memory.whole = self._piece

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Striped(shape={tuple(self.shape)}, dtype={self.dtype}, {self.spread})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not has_rule(op):  # inference mode leaves composite ops as they are
            result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = StripedDispatch(op, named(op, args, kwargs), Striped).run()
        return super().__torch_dispatch__(op, types, args, kwargs) if result is NotImplemented else result


def stripe_of(tensor: object) -> Stripe | None:
    """The stripe of the tokens that a tensor holds, if it is such a tensor."""
    spread = tensor.spread if isinstance(tensor, Striped) else WHOLE
    return spread if isinstance(spread, Stripe) and spread.of_tokens else None


def _local(tensor: Tensor, stripe: Stripe, context: Context) -> Tensor:
    if isinstance(tensor, Striped):
        return tensor.spread_as(stripe)
    return Mover(context.cp_group).move(tensor, WHOLE, stripe)


class _Wrap(torch.autograd.Function):
    """A stripe as a tensor of all tokens. Backward: this rank's stripe of the gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, stripe: Stripe, context: Context) -> Tensor:
        ctx.stripe = stripe
        ctx.context = context
        ctx.is_plain = internals.has_own_memory(local)
        return Striped.from_stripe(local.detach(), stripe, context)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        local = _local(grad, ctx.stripe, ctx.context)
        return plain_gradient(local) if ctx.is_plain else local, None, None


class _Unwrap(torch.autograd.Function):
    """The reverse of ``_Wrap``, for any tensor."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, stripe: Stripe, context: Context) -> Tensor:
        ctx.stripe = stripe
        ctx.context = context
        ctx.was_striped = isinstance(tensor, Striped)
        return _local(tensor, stripe, context).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        striped = Striped.from_stripe(grad, ctx.stripe, ctx.context)
        return striped if ctx.was_striped else striped.spread_as(WHOLE), None, None


def as_striped(local: Tensor, stripe: Stripe, context: Context) -> Tensor:
    """The tensor of which this is the rank's stripe. Gradients flow back to the stripe."""
    return _Wrap.apply(local, stripe, context)


def own_stripe(tensor: Tensor, stripe: Stripe, context: Context) -> Tensor:
    """This rank's stripe of a striped or a whole tensor. Gradients flow through it."""
    with internals.without_subclass_functions():
        return _Unwrap.apply(tensor, stripe, context)


def striped(tensor: Tensor, dim: int, context: Context) -> Tensor:
    """The same tensor, of which this rank keeps only its stripe. ``dim`` counts the tokens."""
    stripe = Stripe.for_tokens(dim % tensor.ndim, tensor.shape[dim], context.mesh["cp"].size)
    return as_striped(own_stripe(tensor, stripe, context), stripe, context)
