"""Name a part of a tensor by its indices in the whole, so that ranks of any two meshes can find what they share."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from autotp.core.layout import Layout
from autotp.passes.placement import owners
from autotp.passes.spans import Spans

MAX_ELEMENTS = 2**21  # in a box that is read, written or sent in one go


@dataclass(frozen=True)
class Box:
    """A part of a whole tensor, given by a set of indices for each dimension.

    Its elements, packed in order, make a smaller tensor, so a box has a shape.
    """

    indices: tuple[Spans, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box(tuple(Spans.span(0, size) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(spans.count for spans in self.indices)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __and__(self, other: Box) -> Box:
        return Box(tuple(ours & theirs for ours, theirs in zip(self.indices, other.indices, strict=True)))

    def along(self, dim: int, spans: Spans) -> Box:
        """This box with other indices in one dimension."""
        return Box((*self.indices[:dim], spans, *self.indices[dim + 1 :]))

    def cover(self, start: int, stop: int, limit: float = math.inf) -> Iterator[tuple[Box, slice]]:
        """Divide a span of the packed elements into boxes of at most ``limit`` elements, each with its place in it."""
        position = start
        while position < stop:
            box = self._largest_from(position, int(min(stop - position, limit)))
            end = position + box.numel
            yield box, slice(position - start, end - start)
            position = end

    def _largest_from(self, position: int, room: int) -> Box:
        """The largest box that holds consecutive packed elements from ``position`` on, and at most ``room`` of them."""
        shape = self.shape
        indices = list(self.indices)
        for dim, size in enumerate(shape):
            stride = math.prod(shape[dim + 1 :])
            index = position // stride % size
            takes_whole_rows = position % stride == 0 and stride <= room
            count = min(room // stride, size - index) if takes_whole_rows else 1
            indices[dim] = indices[dim].take(index, index + count)
            if takes_whole_rows:
                break
        return Box(tuple(indices))

    def selector(self, part: Box) -> tuple[slice | Tensor, ...]:
        """The index that finds ``part`` in this box's packed tensor. It may have gaps in one dimension."""
        return tuple(_selector(held, wanted) for held, wanted in zip(self.indices, part.indices, strict=True))


def _selector(held: Spans, wanted: Spans) -> slice | Tensor:
    start = held.position(wanted.spans[0][0])
    stop = held.position(wanted.spans[-1][1])
    if stop - start == wanted.count:
        return slice(start, stop)
    return torch.searchsorted(_members(held), _members(wanted))


def _members(spans: Spans) -> Tensor:
    members: list[int] = []
    for start, stop in spans:
        members.extend(range(start, stop))
    return torch.tensor(members)


class OwnedBox(NamedTuple):
    """Elements that a rank answers for, and how to find them in its local tensor."""

    box: Box
    held: Box  # around it; larger where another rank answers for shared elements
    span: slice  # where ``held`` lies in the flattened local tensor

    def extract(self, local: Tensor) -> Tensor:
        held_values = local.detach().reshape(-1)[self.span].view(self.held.shape)
        return held_values[self.held.selector(self.box)]


def piece_box(layout: Layout) -> Box:
    """A tp rank's piece."""
    piece = Box.whole(layout.shape)
    placement = layout.placement
    if placement.cut:
        spans_by_rank = placement.cut.over(layout.shape[placement.dim])
        piece = piece.along(placement.dim, spans_by_rank[layout.mesh["tp"].rank])
    return piece


def held_boxes(layout: Layout, limit: float = math.inf) -> Iterator[tuple[Box, slice]]:
    """The boxes that a rank holds, each with its place in the flattened local tensor."""
    shard = layout.span()
    return piece_box(layout).cover(shard.start, shard.stop, limit)


def owned_boxes(layout: Layout, limit: float = MAX_ELEMENTS) -> Iterator[OwnedBox]:
    """The boxes that a rank answers for. Over all ranks, each element comes once."""
    cut = layout.placement.cut
    dim = layout.placement.dim
    tp_rank = layout.mesh["tp"].rank
    is_tp_replica = cut is None and tp_rank > 0
    if layout.is_replica or is_tp_replica:
        return
    owned_spans = owners(cut.over(layout.shape[dim]))[tp_rank] if cut else None
    for held, span in held_boxes(layout, limit):
        owned = held if owned_spans is None else held.along(dim, held.indices[dim] & owned_spans)
        if owned.numel:
            yield OwnedBox(owned, held, span)


def boxes_of_whole(shape: Sequence[int]) -> Iterator[OwnedBox]:
    """The boxes of a tensor that one rank holds whole, and alone answers for."""
    whole = Box.whole(shape)
    for box, span in whole.cover(0, whole.numel, MAX_ELEMENTS):
        yield OwnedBox(box, box, span)
