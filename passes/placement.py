"""Which elements of a tensor each rank holds, and how they combine into the whole."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from .extents import Extent, Shape, product, quotient, ratio
from .spans import Spans

Pieces = tuple[Spans, ...]  # one set of indices for each rank


@dataclass(frozen=True)
class Cut:
    """How one dimension is dealt to the ranks.

    The dimension reads as ``(outer, size, inner)``, and rank ``r`` holds ``pieces[r]`` of the middle factor.
    ``outer`` is whatever remains, so one cut serves ``heads`` and ``batch * heads`` alike. Pieces may be uneven,
    have several segments and overlap. Build cuts with :func:`cut`, which makes equal ones compare equal.
    """

    size: int
    inner: Extent
    pieces: Pieces

    @functools.cached_property
    def covers(self) -> bool:
        """Every index is held by some rank, and every rank holds something."""
        return all(self.pieces) and Spans.union(self.pieces).count == self.size

    @functools.cached_property
    def disjoint(self) -> bool:
        return sum(piece.count for piece in self.pieces) == Spans.union(self.pieces).count

    def over(self, length: int) -> Pieces:
        """Each rank's indices in a dimension of a known length."""
        period = self.size * self.inner
        return tuple(piece.scale(self.inner).tile(period, length // period) for piece in self.pieces)

    def local_length(self, length: Extent, rank: int) -> Extent:
        return length // self.size * self.pieces[rank].count

    def whole_length(self, local_length: Extent, rank: int) -> Extent:
        return local_length // self.pieces[rank].count * self.size


@functools.lru_cache(maxsize=4096)
def cut(size: int, pieces: Pieces, inner: Extent = 1) -> Cut | None:
    """The cut with the shortest period and the largest unit; ``None`` if every rank holds everything."""
    if all(piece.count == size for piece in pieces):
        return None
    for times in range(max(len(piece.spans) for piece in pieces), 1, -1):
        if size % times == 0:
            first = tuple(piece & Spans.span(0, size // times) for piece in pieces)
            if all(a.tile(size // times, times) == b for a, b in zip(first, pieces, strict=True)):
                size, pieces = size // times, first
                break
    unit = math.gcd(size, *(edge for piece in pieces for span in piece for edge in span))
    return Cut(size // unit, inner * unit, tuple(piece.coarsen(unit) for piece in pieces))


def deal(length: int, ranks: int, units: int | None = None, groups: int = 1) -> Cut | None:
    """Deal ``length`` indices in ``units`` equal blocks, as evenly as that allows.

    No rank takes blocks from two of the ``groups``. Where ranks outnumber blocks, a block goes to several.
    """
    units = units or length
    pieces = []
    for group in range(groups):
        members, blocks = (ranks + groups - 1 - group) // groups, units // groups
        for member in range(members):
            if members > blocks:
                start = member * blocks // members
                stop = start + 1
            else:
                start, stop = (k * (blocks // members) + min(k, blocks % members) for k in (member, member + 1))
            pieces.append(Spans.span(start, stop).shift(group * blocks))
    return cut(units, tuple(pieces), length // units)


def owners(pieces: Sequence[Spans]) -> Pieces:
    """The pieces made disjoint: an index that several ranks hold goes to the first of them."""
    taken, owned = Spans(), []
    for piece in pieces:
        owned.append(piece - taken)
        taken |= piece
    return tuple(owned)


@functools.lru_cache(maxsize=4096)
def align(a: Cut, b: Cut) -> tuple[Cut, Cut] | None:
    """The two cuts of one dimension, restated with the same size and unit."""
    step = ratio(a.inner, b.inner)
    if not step.is_Rational:
        return None
    size = math.lcm(a.size * step.p, b.size * step.q)

    def restate(old: Cut, factor: int) -> Cut:
        period = old.size * factor
        pieces = tuple(piece.scale(factor).tile(period, size // period) for piece in old.pieces)
        return Cut(size, quotient(a.inner, step.p), pieces)

    return restate(a, step.p), restate(b, step.q)


@dataclass(frozen=True)
class Placement:
    """How a tensor lives on the ranks. Build it with :func:`place`.

    An element that several ranks hold is the sum of their values if ``partial``, and otherwise the same on each.
    """

    cut: Cut | None = None
    dim: int = 0
    partial: bool = False

    def __str__(self) -> str:
        if self.cut is None:
            return "partial" if self.partial else "whole"
        pieces = "|".join(map(str, self.cut.pieces))
        return f"{'partial' if self.partial else 'split'}(dim {self.dim}: {pieces} of {self.cut.size})"

    def local_shape(self, shape: Sequence[Extent], rank: int) -> list[Extent]:
        local = list(shape)
        if self.cut:
            local[self.dim] = self.cut.local_length(shape[self.dim], rank)
        return local

    def whole_shape(self, local_shape: Sequence[Extent], rank: int) -> list[Extent]:
        shape = list(local_shape)
        if self.cut:
            shape[self.dim] = self.cut.whole_length(shape[self.dim], rank)
        return shape


WHOLE = Placement()
PARTIAL = Placement(partial=True)


def place(along: Cut | None, dim: int = 0, partial: bool = False) -> Placement:
    """Disjoint pieces are copies and sums at once, so they are never marked partial."""
    if along is None:
        return PARTIAL if partial else WHOLE
    return Placement(along, dim, partial and not along.disjoint)


@functools.lru_cache(maxsize=4096)
def reshaped(placement: Placement, old: Shape, new: Shape) -> Placement | None:
    """The placement after a reshape, or ``None`` if no single dimension can carry it.

    Where pieces end inside a row of the new shape, they grow to whole rows.
    """
    if placement.cut is None:
        return placement
    before = placement.cut
    unit = before.inner * product(old[placement.dim + 1 :])
    for dim in reversed(range(len(new))):
        row = product(new[dim + 1 :])
        if quotient(row * new[dim], unit * before.size) is None:
            continue
        if (inner := quotient(unit, row)) is not None:
            return Placement(Cut(before.size, inner, before.pieces), dim)
        step = ratio(unit, row)
        if not step.is_Rational:
            return None
        period = before.size * step.p
        size = math.lcm(period, step.q)
        rows = tuple(piece.scale(step.p).tile(period, size // period).coarsen(step.q) for piece in before.pieces)
        after = cut(size // step.q, rows)
        return Placement(after, dim) if after else None
    return None
