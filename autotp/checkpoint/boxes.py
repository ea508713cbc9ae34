"""Parts of a tensor in the coordinates of the whole, and copies between them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core.layout import Layout
from autotp.passes.placement import owners
from autotp.passes.spans import Spans

BLOCK = 2**21  # the most elements that are read or written at a time


@dataclass(frozen=True)
class Box:
    """For each dimension, a set of indices. Its elements are packed in order, so it has a shape."""

    axes: tuple[Spans, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box(tuple(Spans.span(0, size) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.count for axis in self.axes)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __and__(self, other: Box) -> Box:
        return Box(tuple(a & b for a, b in zip(self.axes, other.axes, strict=True)))

    def along(self, dim: int, axis: Spans) -> Box:
        return Box((*self.axes[:dim], axis, *self.axes[dim + 1 :]))

    def cover(self, start: int, stop: int, limit: float = math.inf) -> Iterator[tuple[Box, slice]]:
        """Boxes of at most ``limit`` elements that hold a run of the packed elements, each with its place in it."""
        shape, at = self.shape, start
        steps = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        while at < stop:
            room, axes, size = int(min(stop - at, limit)), list(self.axes), 1
            for dim, step in enumerate(steps):
                index, fits = at // step % shape[dim], at % step == 0 and step <= room
                count = min(room // step, shape[dim] - index) if fits else 1
                axes[dim], size = self.axes[dim].take(index, index + count), count * step
                if fits:
                    break
            yield Box(tuple(axes)), slice(at - start, at - start + size)
            at += size

    def selector(self, part: Box) -> tuple[Any, ...]:
        """The index that finds ``part`` in this box's packed tensor. It may have gaps in one dimension."""
        return tuple(_selector(held, wanted) for held, wanted in zip(self.axes, part.axes, strict=True))


def _selector(held: Spans, wanted: Spans) -> slice | Tensor:
    start, stop = held.position(wanted.spans[0][0]), held.position(wanted.spans[-1][1])
    if stop - start == wanted.count:
        return slice(start, stop)
    return torch.searchsorted(*(torch.tensor([k for a, b in runs for k in range(a, b)]) for runs in (held, wanted)))


def held_boxes(layout: Layout, limit: float = math.inf) -> Iterator[tuple[Box, slice]]:
    """What a rank holds, each box with its place in the flattened local tensor."""
    piece, along, dim = Box.whole(layout.shape), layout.placement.cut, layout.placement.dim
    if along:
        piece = piece.along(dim, along.over(layout.shape[dim])[layout.mesh["tp"].rank])
    return piece.cover(layout.span().start, layout.span().stop, limit)


def owned_boxes(layout: Layout, limit: float = BLOCK) -> Iterator[tuple[Box, Box, slice]]:
    """What a rank answers for, each box with the held one that it lies in. Over all ranks, each element comes once."""
    along, dim, topology = layout.placement.cut, layout.placement.dim, layout.mesh.topology
    if (layout.shards == 1 and topology.dp_rank > 0) or (along is None and topology.tp_rank > 0):
        return
    mine = owners(along.over(layout.shape[dim]))[topology.tp_rank] if along else None
    for held, span in held_boxes(layout, limit):
        owned = held if mine is None else held.along(dim, held.axes[dim] & mine)
        if owned.numel:
            yield owned, held, span


def extract(local: Tensor, owned: Box, held: Box, span: slice) -> Tensor:
    return local.detach().reshape(-1)[span].view(held.shape)[held.selector(owned)]
