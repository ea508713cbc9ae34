"""``unshard`` and ``shard``: where a rank's piece enters a graph traced at whole shapes, and where one leaves it.

Each is the other's backward. The tensor-parallel pass removes both; any other backend runs them as written.
"""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch import Tensor

from .placement import WHOLE, Cut, Placement
from .redistribute import Group, redistribute
from .spans import Spans


@functools.lru_cache(maxsize=4096)
def encode(placement: Placement, group: Group) -> str:
    """A cut placement as text, which graphs can hold and Dynamo can guard on."""
    along = placement.cut
    assert along is not None and not placement.partial
    pieces = [piece.spans for piece in along.pieces]
    return json.dumps([group.name, group.rank, placement.dim, along.size, along.inner, pieces])


@functools.lru_cache(maxsize=4096)
def decode(text: str) -> tuple[Placement, Group]:
    """The inverse of :func:`encode`."""
    name, rank, dim, size, inner, pieces = json.loads(text)
    along = Cut(size, inner, tuple(Spans.of(map(tuple, piece)) for piece in pieces))
    return Placement(along, dim), Group(name, rank, len(pieces))


@torch.library.custom_op("autotp_graph::unshard", mutates_args=())
def unshard(local: Tensor, where: str) -> Tensor:
    """The whole tensor. Backward: ``shard``."""
    placement, group = decode(where)
    return redistribute(local, placement, WHOLE, group).clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("autotp_graph::shard", mutates_args=())
def shard(whole: Tensor, where: str) -> Tensor:
    """This rank's piece. Backward: ``unshard``."""
    placement, group = decode(where)
    return redistribute(whole, WHOLE, placement, group).clone(memory_format=torch.contiguous_format)


@unshard.register_fake
def _(local: Tensor, where: str) -> Tensor:
    placement, group = decode(where)
    return local.new_empty(placement.whole_shape(local.shape, group.rank))


@shard.register_fake
def _(whole: Tensor, where: str) -> Tensor:
    placement, group = decode(where)
    return whole.new_empty(placement.local_shape(whole.shape, group.rank))


def _remember(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.where = inputs[1]


unshard.register_autograd(lambda ctx, grad: (shard(grad, ctx.where), None), setup_context=_remember)
shard.register_autograd(lambda ctx, grad: (unshard(grad, ctx.where), None), setup_context=_remember)

UNSHARD = torch.ops.autotp_graph.unshard.default
SHARD = torch.ops.autotp_graph.shard.default
