"""Gradient norms over the whole model, in which shards and replicas each count once."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core import patches
from autotp.core.layout import Layout, layout_of
from autotp.passes import torch_internals as internals

from .access import finish_reductions

_parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As torch's, by the norm of the whole model's gradient, which it returns. Every rank must call this."""
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for parameter in parameters:
        finish_reductions(parameter)
    with internals.named_range("autotp::clip"):
        pieces = [(p.grad, layout_of(p)) for p in parameters if p.grad is not None]
        total = total_norm(pieces, float(norm_type), error_if_nonfinite, foreach)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total


Pieces = Sequence[tuple[Tensor, Layout | None]]  # a tensor without a layout is taken to be the same on every rank


def _is_spread(pieces: Pieces) -> bool:
    return any(layout and layout.mesh.size > 1 for _, layout in pieces)


def owned_parts(pieces: Pieces) -> list[Tensor]:
    """What this rank adds to a norm."""
    first = not _is_spread(pieces) or dist.get_rank() == 0
    return [part for x, layout in pieces for part in (layout.owned(x) if layout else [x] * first) if part.numel()]


def over_all_ranks(mine: Tensor, pieces: Pieces, order: float) -> Tensor:
    """The norm of the ranks' norms, the same on each to the last bit."""
    if not _is_spread(pieces):
        return mine
    everyone = mine.new_zeros(dist.get_world_size())  # a place for each rank, so that the sum rounds nothing
    everyone[dist.get_rank()].copy_(mine)
    host = next(layout.mesh.world_host for _, layout in pieces if layout)
    dist.all_reduce(everyone, group=host if mine.is_cpu else None)
    return torch.linalg.vector_norm(everyone, order)


@torch.no_grad()
def total_norm(pieces: Pieces, order: float, error_if_nonfinite: bool, foreach: bool | None) -> Tensor:
    if not _is_spread(pieces):
        return internals.stock_total_norm([piece for piece, _ in pieces], order, error_if_nonfinite, foreach)
    if not order > 0:
        raise ValueError(f"the norm of a sharded model needs a positive norm_type, not {order}")
    device, owned = pieces[0][0].device, owned_parts(pieces)
    dtype = functools.reduce(torch.promote_types, (piece.dtype for piece, _ in pieces), torch.float32)
    norms = [norm.to(device) for norm in internals.norm_of_each(owned, order, dtype=dtype)] if owned else []
    mine = torch.linalg.vector_norm(torch.stack([torch.zeros((), dtype=dtype, device=device), *norms]), order)
    total = over_all_ranks(mine, pieces, order)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"The total norm of order {order} of the gradients is non-finite, so it cannot be clipped")
    return total


def make_stock_clipping_global(parameters: Iterable[Tensor]) -> None:
    """Have torch's ``clip_grad_norm_`` and ``get_total_norm`` count these parameters' pieces over all ranks.

    They see only plain local tensors, so the function behind both is replaced.
    That changes nothing for other tensors.
    """
    _parameters.update({id(parameter): parameter for parameter in parameters})
    patches.replace("torch.nn.utils.clip_grad._get_total_norm", _global_total_norm)
    patches.replace("torch.nn.utils.get_total_norm", _global_total_norm)


@functools.wraps(internals.stock_total_norm)
def _global_total_norm(
    tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
) -> Tensor:
    known = {id(tensor): p for p in _parameters.values() for tensor in (p, p.grad) if tensor is not None}
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for tensor in tensors:
        if id(tensor) in known:
            finish_reductions(known[id(tensor)])
    pieces = [(t, layout_of(known[id(t)]) if id(t) in known else None) for t in tensors]
    with internals.named_range("autotp::clip"):
        return total_norm(pieces, float(norm_type), error_if_nonfinite, foreach)
