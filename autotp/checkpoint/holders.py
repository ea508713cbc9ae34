"""Which ranks saved a part of a tensor. It follows from the tensor's layout, so no other rank's file need be opened."""

from __future__ import annotations

import bisect
import functools
import math
from typing import NamedTuple

from autotp.core.layout import ExpertLayout, Layout
from autotp.core.mesh import Axis, Mesh
from autotp.passes.boundary import decode, encode
from autotp.passes.placement import WHOLE
from autotp.passes.redistribute import Group

from .boxes import Box, piece_box


class SavedLayout(NamedTuple):
    """A layout as rank 0's header has it."""

    placement: str  # empty for a tensor that tp does not split
    shards: int
    ep: int

    @staticmethod
    def of(layout: Layout) -> SavedLayout:
        placement = encode(layout.placement, Group("", 0, 1)) if layout.placement.cut else ""
        return SavedLayout(placement, layout.shards, layout.mesh.ep.size if isinstance(layout, ExpertLayout) else 1)


@functools.lru_cache(maxsize=1024)  # blocks repeat their shapes
def ranks_with(wanted: Box, shape: tuple[int, ...], saved: SavedLayout, tp: int, ranks: int) -> list[int]:
    """Those among so many ``ranks`` that may have written elements of this box."""
    placement = decode(saved.placement)[0] if saved.placement else WHOLE
    kind = ExpertLayout if saved.ep > 1 else Layout

    def layout_of(tp_rank: int, shard: int) -> Layout:
        """Shards are numbered in the order of their elements."""
        ep_rank, holder = divmod(shard, saved.shards // saved.ep)
        mesh = Mesh.of(saved.ep, dp=Axis(ranks // tp, holder * saved.ep + ep_rank), tp=Axis(tp, tp_rank))
        return kind("", shape, placement, mesh, saved.shards)

    found = []
    for tp_rank in range(tp if placement.cut else 1):
        piece = piece_box(layout_of(tp_rank, 0))
        common = piece & wanted
        if not common.numel:
            continue
        first, last = _ends_in(piece, common)
        stop_of = functools.partial(lambda tp_rank, shard: layout_of(tp_rank, shard).span().stop, tp_rank)
        shards = range(saved.shards)
        for shard in shards[bisect.bisect(shards, first, key=stop_of) : bisect.bisect(shards, last, key=stop_of) + 1]:
            found.append(layout_of(tp_rank, shard).mesh.rank)
    return found


def _ends_in(piece: Box, part: Box) -> tuple[int, int]:
    """Where a part's first and last element lie in the flattened piece."""
    first = last = 0
    for dim, (held, wanted) in enumerate(zip(piece.indices, part.indices, strict=True)):
        stride = math.prod(piece.shape[dim + 1 :])
        first += stride * held.position(wanted.spans[0][0])
        last += stride * held.position(wanted.spans[-1][1] - 1)
    return first, last
