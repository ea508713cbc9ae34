"""Which elements of a tensor each rank holds, and how they combine into the whole."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from .extents import Extent, Shape, divide_rounding_up, product, quotient, ratio
from .spans import Spans

Pieces = tuple[Spans, ...]  # one set of indices for each rank


@dataclass(frozen=True)
class Cut:
    """How one dimension is dealt to the ranks.

    The dimension reads as ``(outer, size, inner)``, and rank ``r`` holds ``pieces[r]`` of the middle factor.
    ``outer`` is whatever remains, so one cut serves ``heads`` and ``batch * heads`` alike. Pieces may be uneven,
    have several spans and overlap. Build cuts with :func:`cut`, which makes equal ones compare equal.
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
        """No index is held by two ranks."""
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
    size, pieces = _shortest_period(size, pieces)
    unit = size
    for piece in pieces:
        for start, stop in piece:
            unit = math.gcd(unit, start, stop)
    return Cut(size // unit, inner * unit, tuple(piece.coarsen(unit) for piece in pieces))


def _shortest_period(size: int, pieces: Pieces) -> tuple[int, Pieces]:
    """The least length after which all pieces repeat, and the pieces within it."""
    most_spans = max(len(piece.spans) for piece in pieces)
    for times in range(most_spans, 1, -1):
        if size % times == 0:
            period = size // times
            first = tuple(piece & Spans.span(0, period) for piece in pieces)
            if tuple(piece.tile(period, times) for piece in first) == pieces:
                return period, first
    return size, pieces


def deal(length: int, ranks: int, units: int | None = None, groups: int = 1) -> Cut | None:
    """Deal ``length`` indices in ``units`` equal blocks, as evenly as that allows.

    No rank takes blocks from two of the ``groups``. Where ranks outnumber blocks, a block goes to several.
    """
    units = units or length
    blocks = units // groups
    pieces = []
    for group in range(groups):
        members = divide_rounding_up(ranks - group, groups)
        pieces += [_share(member, members, blocks).shift(group * blocks) for member in range(members)]
    return cut(units, tuple(pieces), length // units)


def _share(member: int, members: int, blocks: int) -> Spans:
    """The blocks of one of ``members`` ranks. The first ranks take those that are left over."""
    if members > blocks:
        start = member * blocks // members
        return Spans.span(start, start + 1)
    each, left_over = divmod(blocks, members)
    start = member * each + min(member, left_over)
    count = each + 1 if member < left_over else each
    return Spans.span(start, start + count)


def owners(pieces: Sequence[Spans]) -> Pieces:
    """The pieces made disjoint: an index that several ranks hold goes to the first of them."""
    taken = Spans()
    owned = []
    for piece in pieces:
        owned.append(piece - taken)
        taken |= piece
    return tuple(owned)


@functools.lru_cache(maxsize=4096)
def align(first: Cut, second: Cut) -> tuple[Cut, Cut] | None:
    """The two cuts of one dimension, restated with the same size and unit."""
    step = ratio(first.inner, second.inner)
    if not step.is_Rational:
        return None
    size = math.lcm(first.size * step.p, second.size * step.q)

    def restate(old: Cut, factor: int) -> Cut:
        period = old.size * factor
        pieces = tuple(piece.scale(factor).tile(period, size // period) for piece in old.pieces)
        return Cut(size, quotient(first.inner, step.p), pieces)

    return restate(first, step.p), restate(second, step.q)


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
        kind = "partial" if self.partial else "split"
        return f"{kind}(dim {self.dim}: {pieces} of {self.cut.size})"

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
    """The placement with this cut. Disjoint pieces are copies and sums at once, so they are never marked partial."""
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
    unit = before.inner * product(old[placement.dim + 1 :])  # elements in memory for each index of the cut
    for dim in reversed(range(len(new))):
        row = product(new[dim + 1 :])
        holds_whole_periods = quotient(row * new[dim], unit * before.size) is not None
        if holds_whole_periods:
            after = _in_rows(before, unit, row)
            return Placement(after, dim) if after else None
    return None


def _in_rows(before: Cut, unit: Extent, row: Extent) -> Cut | None:
    """A cut whose indices have ``unit`` elements each, restated for a dimension whose indices have ``row``."""
    inner = quotient(unit, row)
    if inner is not None:
        return Cut(before.size, inner, before.pieces)
    step = ratio(unit, row)
    if not step.is_Rational:
        return None
    period = before.size * step.p
    size = math.lcm(period, step.q)
    rows = tuple(piece.scale(step.p).tile(period, size // period).coarsen(step.q) for piece in before.pieces)
    return cut(size // step.q, rows)
