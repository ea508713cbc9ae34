"""The ways in which the ranks can share one tensor, and how a rank gets from its part to another part."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from autotp.core.replicas import plain_gradient
from autotp.passes.context.moves import Mover
from autotp.passes.context.stripes import Spread, Stripe
from autotp.passes.placement import WHOLE, Placement
from autotp.passes.redistribute import redistribute
from autotp.passes.sequence_parallel import all_tokens, slice_of
from autotp.runtime.async_tp import token_group
from autotp.runtime.context import Context


class Distribution:
    """Which part of a tensor this rank holds. That part is called ``local``."""

    placement: Placement  # how the tensor looks to code that knows only of tp's pieces
    holds_pieces = False  # whether ``local`` may itself be split over tp
    keeps_gathered = False  # no op can run on ``local``, so the first reader gathers for all

    @property
    def for_gradient(self) -> Distribution:
        return self

    def whole(self, local: Tensor, context: Context) -> Tensor:
        """All the elements. It may take a collective."""
        raise NotImplementedError

    def own(self, whole: Tensor, context: Context) -> Tensor:
        """This rank's part of a whole tensor."""
        raise NotImplementedError

    def whole_like(self, local: Tensor, context: Context) -> Tensor:
        """A tensor without values that has the shape and the strides of the whole."""
        raise NotImplementedError

    def moved(self, local: Tensor, target: Distribution, context: Context) -> Tensor:
        """What this rank holds of the same tensor under another distribution."""
        return local if target == self else target.own(self.whole(local, context), context)


@dataclass(frozen=True)
class Pieces(Distribution):
    """The ranks of a tp group hold pieces of one dimension."""

    placement: Placement

    def whole(self, local: Tensor, context: Context) -> Tensor:
        return redistribute(local, self.placement, WHOLE, context.tp_group)

    def own(self, whole: Tensor, context: Context) -> Tensor:
        return redistribute(plain_gradient(whole), WHOLE, self.placement, context.tp_group)

    def whole_like(self, local: Tensor, context: Context) -> Tensor:
        shape = self.placement.whole_shape(local.shape, context.mesh["tp"].rank)
        order = list(range(local.ndim)) if local.is_contiguous() else dim_order(local)
        return torch.empty_permuted(shape, order, device="meta")

    def moved(self, local: Tensor, target: Distribution, context: Context) -> Tensor:
        if isinstance(target, Pieces) and self.placement.cut:
            return redistribute(local, self.placement, target.placement, context.tp_group)
        return super().moved(local, target, context)


UNSPLIT = Pieces(WHOLE)


@dataclass(frozen=True)
class Slices(Distribution):
    """The ranks of a tp group hold runs of the tokens of a ``(batch, length, width)`` tensor.

    A run may cross from one sequence into the next, so no placement describes it.
    """

    shape: tuple[int, ...]
    placement = WHOLE
    keeps_gathered = True

    def whole(self, local: Tensor, context: Context) -> Tensor:
        return all_tokens(local, self.shape, token_group(context, local.device))

    def own(self, whole: Tensor, context: Context) -> Tensor:
        return slice_of(plain_gradient(whole), token_group(context, whole.device))

    def whole_like(self, local: Tensor, context: Context) -> Tensor:
        return torch.empty(self.shape, device="meta")


@dataclass(frozen=True)
class Stripes(Distribution):
    """The ranks of a cp group hold stripes. With ``WHOLE`` for a spread, tp's pieces stay as they are."""

    spread: Spread
    placement = WHOLE
    holds_pieces = True

    def whole(self, local: Tensor, context: Context) -> Tensor:
        return Mover(context.cp_group).move(local, self.spread, WHOLE)

    def own(self, whole: Tensor, context: Context) -> Tensor:
        return Mover(context.cp_group).move(whole, WHOLE, self.spread)

    def whole_like(self, local: Tensor, context: Context) -> Tensor:
        stripe, shape = self.spread, list(local.shape)
        assert isinstance(stripe, Stripe)
        shape[stripe.dim] = shape[stripe.dim] // stripe.rows * stripe.length
        return torch.empty(shape, device="meta")

    def moved(self, local: Tensor, target: Distribution, context: Context) -> Tensor:
        if isinstance(target, Stripes):
            return Mover(context.cp_group).move(local, self.spread, target.spread)
        return super().moved(local, target, context)


def dim_order(tensor: Tensor) -> list[int]:
    """The dimensions in the order of memory, the outermost first."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
