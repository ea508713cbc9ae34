"""Which part of a tensor each rank of a cp group holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..extents import Extent, Shape, divide_rounding_up, product, quotient
from ..placement import Placement


@dataclass(frozen=True)
class Stripe:
    """A dimension reads as ``(outer, length, inner)``, and each rank holds ``rows`` indices of the middle factor.

    Tokens are cut into two chunks for each rank, which takes an early one and a late one, so that causal attention
    gives all ranks the same work. Chunks are equal, and what lies past the end is padding, which repeats the last
    token. Any other factor, such as the heads, has one index for each rank.
    """

    dim: int
    length: Extent
    rows: Extent
    inner: Extent = 1
    of_tokens: bool = True

    @staticmethod
    def for_tokens(dim: int, length: int, ranks: int) -> Stripe:
        return Stripe(dim, length, 2 * divide_rounding_up(length, 2 * ranks))

    @staticmethod
    def even(dim: int, ranks: int, inner: Extent = 1) -> Stripe:
        return Stripe(dim, ranks, 1, inner, of_tokens=False)

    def at(self, dim: int) -> Stripe:
        return replace(self, dim=dim)

    def fits(self, size: Extent) -> bool:
        """Whether a dimension of this size can be read that way."""
        return size != 0 and quotient(size, self.length * self.inner) is not None

    def may_be_padded(self, ranks: int) -> bool:
        return bool(self.rows * ranks != self.length)

    def local_shape(self, shape: Sequence[Extent]) -> list[Extent]:
        local = list(shape)
        local[self.dim] = quotient(shape[self.dim], self.length) * self.rows
        return local

    def reshaped(self, old: Shape, new: Shape) -> Stripe | None:
        """The stripe after a reshape, or ``None`` if no single dimension can carry it."""
        unit = self.inner * product(old[self.dim + 1 :])  # elements in memory for each index of the middle factor
        for dim, size in enumerate(new):
            inner = quotient(unit, product(new[dim + 1 :]))
            if inner is not None:
                moved = replace(self, dim=dim, inner=inner)
                return moved if moved.fits(size) else None
        return None


Spread = Stripe | Placement  # a tensor that is not striped is ``WHOLE``, or a ``PARTIAL`` sum over the ranks


def is_worth_striping(length: int, ranks: int) -> bool:
    """A chunk then has at least two tokens, as some attention kernels need."""
    return ranks > 1 and length > 2 * ranks


def positions(slots: Tensor, rows: Any, ranks: int) -> Tensor:
    """The token in each slot, where rank ``r`` has the slots from ``r * rows`` on. Padding lies past the end."""
    chunk = rows // 2
    rank, row = slots // rows, slots % rows
    return torch.where(row < chunk, rank * chunk + row, (2 * ranks - 2 - rank) * chunk + row)


def slots(tokens: Tensor, rows: Any, ranks: int) -> Tensor:
    """The inverse of ``positions``."""
    chunk = rows // 2
    number, row = tokens // chunk, tokens % chunk
    return torch.where(number < ranks, number * rows + row, (2 * ranks - 1 - number) * rows + chunk + row)
