"""Turn what a rank holds of a tensor into another part of it, with at most one collective where that can be."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..extents import Extent
from ..placement import PARTIAL, WHOLE
from ..redistribute import Group
from .ops import OVER_CP, as_collective
from .stripes import Spread, Stripe, positions, slots


@dataclass(frozen=True)
class Mover:
    """One rank of a cp group. ``evaluate`` gives the traced value of a symbolic size."""

    group: Group
    evaluate: Callable[[Extent], Any] = int

    def move(self, x: Tensor, source: Spread, target: Spread) -> Tensor:
        if source == target:
            return x
        if target == PARTIAL:
            return self.move(x, source, WHOLE) / self.group.size
        if source == PARTIAL:
            return self._sum(x, target)
        if not isinstance(source, Stripe):
            assert isinstance(target, Stripe)
            return self._own(x, target)
        if isinstance(target, Stripe) and target.dim != source.dim:
            return self._joined(self._exchange(self._dealt(x, target), "all_to_all"), source)
        return self.move(self._joined(self._exchange(x, "all_gather"), source), WHOLE, target)

    def tokens(self, stripe: Stripe, device: torch.device) -> Tensor:
        """The number of each of this rank's tokens. Those of its padding lie past the end."""
        rows = self.evaluate(stripe.rows)
        return positions(torch.arange(rows, device=device) + self.group.rank * rows, rows, self.group.size)

    def without_padding(self, x: Tensor, stripe: Stripe, filler: int = 0) -> Tensor:
        """The stripe with ``filler`` in its padding, which must not count in a sum over the tokens."""
        if not stripe.may_be_padded(self.group.size):
            return x
        is_real = self.tokens(stripe, x.device) < self.evaluate(stripe.length)
        outer, rows, inner = self._factors(x.shape[stripe.dim], stripe.rows, stripe)
        is_real = is_real[None, :, None].expand(outer, rows, inner).reshape(-1, *[1] * (x.ndim - stripe.dim - 1))
        return torch.where(is_real, x, torch.full((), filler, dtype=x.dtype, device=x.device))

    def largest(self, x: Tensor) -> Tensor:
        """Each element's maximum over the ranks. An all-reduce may drop NaN."""
        return self._exchange(x, "all_gather").amax(0)

    def _sum(self, x: Tensor, target: Spread) -> Tensor:
        if isinstance(target, Stripe):
            return self._exchange(self._dealt(x, target), "all_to_all").sum(0)
        return self._exchange(x.to(torch.promote_types(x.dtype, torch.float32)), "all_reduce").to(x.dtype)

    def _exchange(self, x: Tensor, kind: str) -> Tensor:
        meets_tp_later = internals.is_tracing() or not internals.has_own_memory(x)
        return (OVER_CP if meets_tp_later else as_collective)(x, kind, self.group.name, self.group.size)

    def _factors(self, size: Any, middle: Extent, stripe: Stripe) -> tuple[Any, Any, Any]:
        count, inner = self.evaluate(middle), self.evaluate(stripe.inner)
        return size // (count * inner), count, inner

    def _unflattened(self, x: Tensor, dim: int, middle: Extent, stripe: Stripe) -> Tensor:
        return x.reshape(*x.shape[:dim], *self._factors(x.shape[dim], middle, stripe), *x.shape[dim + 1 :])

    def _own(self, whole: Tensor, stripe: Stripe) -> Tensor:
        """This rank's stripe of a whole tensor. Along a dimension that is only expanded, it stays so."""
        dim = stripe.dim
        is_expanded = [isinstance(stride, int) and stride == 0 for stride in whole.stride()]
        shape = list(whole.shape)
        shape[dim] = shape[dim] // self.evaluate(stripe.length) * self.evaluate(stripe.rows)
        if any(is_expanded):
            whole = whole[tuple(slice(1) if expanded else slice(None) for expanded in is_expanded)]
        if not is_expanded[dim]:
            x = self._unflattened(whole, dim, stripe.length, stripe)
            if stripe.of_tokens:
                x = x.index_select(dim + 1, self.tokens(stripe, x.device).clamp(max=x.shape[dim + 1] - 1))
            else:
                x = x.narrow(dim + 1, self.group.rank, 1)
            whole = x.flatten(dim, dim + 2)
        return whole.expand(shape) if any(is_expanded) else whole

    def _dealt(self, whole: Tensor, stripe: Stripe) -> Tensor:
        """Every rank's stripe, stacked along a new first dimension."""
        dim, ranks, rows = stripe.dim, self.group.size, self.evaluate(stripe.rows)
        x = self._unflattened(whole, dim, stripe.length, stripe)
        if stripe.of_tokens:
            order = positions(torch.arange(ranks * rows, device=x.device), rows, ranks)
            x = x.index_select(dim + 1, order.clamp(max=x.shape[dim + 1] - 1))
        return x.unflatten(dim + 1, (ranks, rows)).movedim(dim + 1, 0).flatten(dim + 1, dim + 3)

    def _joined(self, stacked: Tensor, stripe: Stripe) -> Tensor:
        """The inverse of ``_dealt``."""
        dim = stripe.dim
        x = self._unflattened(stacked, dim + 1, stripe.rows, stripe).movedim(0, dim + 1).flatten(dim + 1, dim + 2)
        if stripe.of_tokens:
            tokens = torch.arange(self.evaluate(stripe.length), device=x.device)
            x = x.index_select(dim + 1, slots(tokens, self.evaluate(stripe.rows), self.group.size))
        return x.flatten(dim, dim + 2)
