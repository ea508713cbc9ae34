"""Run lookups and deposits on one rank's rows of a table, which needs indices into those rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call import AVERAGED, SUMMED, UNREDUCED, Arguments
from ..spans import Spans
from .local_statistics import widened
from .site import Site, lowering

_IGNORED = -100


def localize(index: Tensor, piece: Spans, length: int, elsewhere: int) -> tuple[Tensor, Tensor]:
    """Indices into this rank's piece, and which of them it holds. Others become ``elsewhere``.

    An index outside the table stays outside, so the op refuses it on every rank as it would on one.
    """
    local = torch.where((index < 0) | (index >= length), length + 1, elsewhere)
    held = None
    for start, stop in piece:
        inside = (index >= start) & (index < stop)
        local = torch.where(inside, index + (piece.position(start) - start), local)
        held = inside if held is None else held | inside
    assert held is not None
    return local, held


@lowering("embedding", "index_select", "gather", "index_add", "scatter_add")
def _with_one_index(site: Site, args: Arguments) -> Tensor:
    if site.strategy.factor != "v":
        return site.run(args)
    dim = args.get("dim", 0) % site.call.first.ndim
    length = site.call.first.shape[dim]
    name = "index" if "index" in args else "indices"
    local, held = localize(args[name], site.piece(length), length, 0)
    if site.call.name not in ("gather", "scatter_add"):  # their index already has the shape of the rows
        held = _for_each_row(held, site, dim)
    return _run_on_held(site, args | {name: local}, held)


@lowering("index", "index_put", "_index_put_impl")
def _with_listed_index(site: Site, args: Arguments) -> Tensor:
    """These take a list with ``None`` for the dimensions before the indexed one, and allow negative indices."""
    if site.strategy.factor != "v":
        return site.run(args)
    dim = next(dim for dim, index in enumerate(args["indices"]) if index is not None)
    length = site.call.first.shape[dim]
    index = args["indices"][dim]
    local, held = localize(torch.where(index < 0, index + length, index), site.piece(length), length, 0)
    indices = [None] * dim + [local]
    return _run_on_held(site, args | {"indices": indices}, _for_each_row(held, site, dim))


def _for_each_row(held: Tensor, site: Site, dim: int) -> Tensor:
    """``held``, shaped to broadcast over the table's dimensions after ``dim``."""
    trailing = [1] * (site.call.first.ndim - dim - 1)
    return held.reshape(*held.shape, *trailing)


def _run_on_held(site: Site, args: Arguments, held: Tensor) -> Tensor:
    """A lookup gives zeros for the rows of other ranks, and a deposit adds zeros in their place."""
    for name in ("source", "src", "values"):
        if name in args:
            deposit = args[name]
            return site.run(args, **{name: torch.where(held, deposit, deposit.new_zeros(()))})
    if "padding_idx" in args:
        args = args | {"padding_idx": -1}
    return torch.where(held, site.run(args), 0)


@lowering("embedding_dense_backward")
def _embedding_backward(site: Site, args: Arguments) -> Tensor:
    if site.strategy.factor != "v":
        return site.run(args)
    length = site.call.result.shape[0]
    piece = site.piece(length)
    spare_row = piece.count  # one more row, which gets no gradient
    local, _ = localize(args["indices"], piece, length, spare_row)
    local = torch.where(args["indices"] == args["padding_idx"], spare_row, local)
    return site.run(args, indices=local, num_weights=spare_row + 1, padding_idx=spare_row)[:spare_row]


@lowering("nll_loss_forward", "nll_loss2d_forward", "nll_loss_backward", "nll_loss2d_backward")
def _nll_loss(site: Site, args: Arguments) -> Any:
    """Each rank ignores the targets that lie in other ranks' classes."""
    classes = site.call["self"].shape[site.strategy.operands["self"].dim]
    target, _ = localize(args["target"], site.piece(classes), classes, _IGNORED)
    target = torch.where(args["target"] == args["ignore_index"], _IGNORED, target)
    args = args | {"target": target, "ignore_index": _IGNORED}
    if site.call.is_backward:
        return site.run(args)
    if args["reduction"] == UNREDUCED:
        losses, weight = site.run(args)
        return site.group.all_reduce(losses), weight
    total, weight = site.group.all_reduce(widened(torch.stack(site.run(args, reduction=SUMMED))))
    loss = total / weight if args["reduction"] == AVERAGED else total
    dtype = args["self"].dtype
    return loss.to(dtype, copy=True), weight.to(dtype, copy=True)
