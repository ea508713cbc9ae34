"""The ways between a tensor's padded form and its compact one. They are plain ops, which autograd and tp know."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .dims import ROWS_FIRST, TokenDims

Places = tuple[Any, ...]  # a ``TokenDims``, which a graph holds as a plain tuple


@dataclass
class Indices:
    """Which positions are computed. Under cp they are those of this rank's stripe."""

    kept: Tensor  # for each computed token, its position among all rows'. The last few only round up their number
    stands_for: Tensor  # of shape (batch, length): for each position, the computed token whose value it gets
    counts: Tensor | None  # under cp, of that shape: false where a stripe goes past the end of the rows


@dataclass
class Sequences:
    """The rows without their padding, as a kernel for attention takes them. A shared beginning has keys only."""

    keys: Tensor  # for each real position in turn, its computed token
    query_ends: Tensor  # zero, and then where each row ends among the computed tokens
    key_ends: Tensor  # likewise among ``keys``


def take(padded: Tensor, kept: Tensor, places: Places) -> Tensor:
    """The compact form. For a tensor without a batch, ``kept`` must hold columns."""
    dims = TokenDims(*places)
    if dims.batch is None or dims.is_flat:
        return padded.index_select(dims.length, kept)
    tokens = _moved(padded, (dims.batch, dims.length), (0, 1)).flatten(0, 1)
    return _moved(tokens.index_select(0, kept).unsqueeze(0), (0, 1), (dims.batch, dims.length))


def spread(
    compact: Tensor, stands_for: Tensor, counts: Tensor | None, places: Places, in_pieces: bool = False
) -> Tensor:
    """The padded form. A skipped position gets the value of some other one.

    Outside a graph, the backward of ``index_select`` would gather a tensor that is ``in_pieces``.
    """
    is_flat = TokenDims(*places).is_flat
    places = places[is_flat:]
    first = tuple(range(len(places)))
    tokens, order = _moved(compact, places, first).flatten(0, first[-1]), stands_for.flatten()
    tokens = tokens[order] if in_pieces else tokens.index_select(0, order)
    if counts is not None:
        tokens = torch.where(counts.view(-1, *[1] * (tokens.ndim - 1)), tokens, tokens.detach())
    return _moved(tokens if is_flat else tokens.unflatten(0, stands_for.shape), first, places)


def _moved(tensor: Tensor, source: Places, destination: Places) -> Tensor:
    return tensor if tuple(source) == tuple(destination) else tensor.movedim(source, destination)


# Dynamo leaves each of the functions below as one node. A graph is right with them, and the pass knows what they mean.


@torch.compiler.allow_in_graph
def enter(compact: Tensor, kept: Tensor, stands_for: Tensor, counts: Tensor | None) -> Tensor:
    """A region's argument."""
    return spread(compact, stands_for, counts, ROWS_FIRST)


@torch.compiler.allow_in_graph
def to_rows(padded: Tensor, kept: Tensor, is_flat: bool) -> Tensor:
    """The computed tokens in one dimension, for a module that treats each by itself in a way that no rule shows."""
    return (padded if is_flat else padded.flatten(0, 1)).index_select(0, kept)


@torch.compiler.allow_in_graph
def from_rows(rows: Tensor, stands_for: Tensor) -> Tensor:
    """The result of such a module, with its rows first."""
    return spread(rows.unsqueeze(0), stands_for, None, ROWS_FIRST)


@torch.compiler.allow_in_graph
def causal_mask(mask: Tensor, keys: Tensor, query_ends: Tensor, key_ends: Tensor) -> Tensor:
    """A mask that is known to hide only padding and later tokens."""
    return mask.view_as(mask)
