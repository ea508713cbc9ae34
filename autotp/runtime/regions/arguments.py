"""How split tensors and caches get into a region's graph.

Dynamo cannot trace a split tensor. So ``pack`` takes each apart before the call, and ``unpack``, which is traced, makes
a tensor of whole shape from the parts, with an op that the passes know.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from autotp.passes import torch_internals as internals
from autotp.passes.boundary import SHARD, UNSHARD, encode
from autotp.passes.compact.ops import Indices, Sequences, causal_mask, enter
from autotp.passes.context.ops import UNSTRIPE
from autotp.passes.context.stripes import Stripe
from autotp.runtime.generation import kv_cache
from autotp.runtime.regions.slices import TokenSlice
from autotp.runtime.tensors.compaction import Compact, Compaction
from autotp.runtime.tensors.distributions import Stripes
from autotp.runtime.tensors.split_tensor import SplitTensor, is_made_as, own_part, stripe_of, unwrap


@dataclass
class _PackedPiece:
    """A split argument as Dynamo sees it."""

    piece: Tensor
    where: str  # its placement, encoded


@dataclass
class _PackedStripe:
    """A striped argument as Dynamo sees it. Tokens that share their dimension have been given one of their own."""

    local: Any  # packed in turn, since tp may split it
    ruler: Tensor  # of shape (length, rows, 0). It carries those sizes into the graph, where they may be symbolic
    dim: int
    shares_dim: bool

    @staticmethod
    def of(tensor: SplitTensor, stripe: Stripe, pack_local: Callable[[Tensor], Any]) -> _PackedStripe:
        local = own_part(tensor, Stripes(stripe), tensor.context)
        shares_dim = local.shape[stripe.dim] != stripe.rows
        if shares_dim:
            local = local.unflatten(stripe.dim, (-1, stripe.rows, stripe.inner))
        ruler = torch.empty(stripe.length, stripe.rows, 0, device=local.device)
        return _PackedStripe(pack_local(local), ruler, stripe.dim + shares_dim, shares_dim)

    def whole(self, local: Tensor) -> Tensor:
        internals.assume(local.shape[self.dim] == self.ruler.shape[1])
        whole = UNSTRIPE(local, self.ruler, self.dim, 1)
        return whole.flatten(self.dim - 1, self.dim + 1) if self.shares_dim else whole


@dataclass
class _PackedTokens:
    """An argument of which only the computed tokens enter the graph."""

    local: Any  # packed in turn
    indices: Indices
    is_flat: bool

    def whole(self, local: Tensor) -> Tensor:
        indices = self.indices
        internals.assume(local.shape[1] == indices.kept.shape[0])
        if indices.counts is not None:
            for dim in range(2):
                internals.assume(indices.counts.shape[dim] == indices.stands_for.shape[dim])
        padded = enter(local, indices.kept, indices.stands_for, indices.counts)
        return padded.flatten(0, 1) if self.is_flat else padded


@dataclass
class _PlainMask:
    mask: Tensor
    rows: Sequences


@dataclass
class _Layer:
    """A layer of a key-value cache as Dynamo sees it."""

    states: tuple[Any, ...]
    grows: bool
    room: int | None


@dataclass
class _StaticLayer:
    """A static layer that has been allocated. The block's graph writes to this rank's pieces of it, in place."""

    keys: Tensor | _PackedPiece
    values: Tensor | _PackedPiece
    length: Tensor

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        positions = torch.arange(keys.shape[-2], device=keys.device) + self.length
        self.length.add_(keys.shape[-2])
        return _write(self.keys, positions, keys), _write(self.values, positions, values)


def _write(states: Tensor | _PackedPiece, positions: Tensor, new: Tensor) -> Tensor:
    if not isinstance(states, _PackedPiece):
        return states.index_copy_(2, positions, new)
    written = states.piece.index_copy(2, positions, SHARD(new, states.where))
    states.piece.copy_(written)
    return UNSHARD(written, states.where)


def pack(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(pack, value))
    if not isinstance(value, SplitTensor):
        return value
    if stripe := stripe_of(value):
        return _PackedStripe.of(value, stripe, pack)
    if token_slice := TokenSlice.of(value):
        return token_slice
    piece = unwrap(value)
    if not value.placement.cut:
        return piece
    return _PackedPiece(piece, encode(value.placement, value.context.tp_group))


def pack_compact(value: Any, module: nn.Module, first: Tensor, compaction: Compaction) -> Any:
    """As ``pack``, for a module whose ``first`` tensor holds the tokens. Other arguments stay as they come."""
    if compaction.is_plain_mask(module, value):
        assert compaction.sequences is not None
        return _PlainMask(value, compaction.sequences)
    if not (value is first or is_made_as(value, Compact)) or compaction.flatness(value) is None:
        return pack(value)

    def pack_tokens(tensor: Tensor) -> _PackedTokens:
        is_flat = tensor.shape[:2] != compaction.is_skipped.shape
        local = own_part(tensor, Compact(compaction, is_flat), compaction.context)
        return _PackedTokens(pack(local), compaction.indices, is_flat)

    stripe = stripe_of(value)
    return _PackedStripe.of(value, stripe, pack_tokens) if stripe else pack_tokens(value)


def expect_any_batch(value: Any, compaction: Compaction) -> None:
    """Before a capture. The pass tells the tokens by their sizes, which is safest if those are symbols."""
    if isinstance(value, Tensor):
        sizes = {*compaction.is_skipped.shape, compaction.stripe and compaction.stripe.length}
        for dim, size in enumerate(value.shape):
            is_width = dim == 2 == value.ndim - 1
            if (size in sizes and not is_width) or (value.ndim == 1 and not value.is_floating_point()):
                internals.expect_any_size(value, dim)
    elif isinstance(value, _PackedTokens):
        local = value.local.piece if isinstance(value.local, (_PackedPiece, TokenSlice)) else value.local
        internals.expect_any_size(local, 0 if isinstance(value.local, TokenSlice) else 1)
        if isinstance(value.local, TokenSlice):
            internals.expect_any_size(value.local.ruler, 1)
        expect_any_batch(value.indices, compaction)
    elif isinstance(value, (tuple, dict)) or dataclasses.is_dataclass(value):
        for member in value if isinstance(value, tuple) else (value if type(value) is dict else vars(value)).values():
            expect_any_batch(member, compaction)


def pack_cache_layer(layer: Any) -> Any:
    is_static = kv_cache.is_static(layer)
    if is_static and not kv_cache.is_empty(layer):
        return _StaticLayer(pack(layer.keys), pack(layer.values), layer.cumulative_length)
    states = () if kv_cache.is_empty(layer) else (layer.keys.contiguous(), layer.values.contiguous())
    return _Layer(pack(states), kv_cache.grows(layer), layer.max_cache_len if is_static else None)


def unpack(value: Any, caches: list[kv_cache.LayerCache]) -> Any:
    """What the module gets for a packed argument. Each cache that is made on the way is added to ``caches``."""
    if type(value) is tuple:
        return tuple([unpack(item, caches) for item in value])
    if isinstance(value, _Layer):
        caches.append(kv_cache.LayerCache(unpack(value.states, caches), value.grows, value.room))
        return caches[-1]
    if isinstance(value, _PlainMask):
        return causal_mask(value.mask, value.rows.keys, value.rows.query_ends, value.rows.key_ends)
    if isinstance(value, (_PackedStripe, _PackedTokens)):
        return value.whole(unpack(value.local, caches))
    if isinstance(value, TokenSlice):
        return value.gathered()
    if isinstance(value, _PackedPiece):
        return UNSHARD(value.piece, value.where)
    return value
