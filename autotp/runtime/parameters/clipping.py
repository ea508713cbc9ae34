"""Gradient norms over the whole model, in which shards and replicas each count once."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core import patches
from autotp.core.layout import Layout, layout_of, own_shard
from autotp.passes import torch_internals as internals
from autotp.runtime.context import context_of, coordinator_of
from autotp.serving import scope

from .gradients import changing_gradients
from .reads_and_writes import finish_gradient
from .whole_tensor import WholeTensor, plain

Shards = Sequence[tuple[Tensor, Layout | None]]  # a tensor without a layout is taken to be the same on every rank


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As torch's, by the norm of the whole model's gradient, which it returns. Every rank must call this."""
    parameters = _shards_of(parameters)
    with changing_gradients(map(context_of, parameters)), internals.named_range("autotp::clip"):
        for coordinator in filter(None, dict.fromkeys(map(coordinator_of, parameters))):
            coordinator.reducer.flush()
        grads = [(parameter.grad, layout_of(parameter)) for parameter in parameters if parameter.grad is not None]
        total = _total_norm(grads, float(norm_type), error_if_nonfinite, foreach)
        torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total


def _shards_of(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return list(map(own_shard, [parameters] if isinstance(parameters, Tensor) else parameters))


def _is_spread(shards: Shards) -> bool:
    """Whether other ranks hold parts or replicas of these tensors."""
    return any(layout and layout.mesh.size > 1 for _, layout in shards)


def owned_parts(shards: Shards) -> list[Tensor]:
    """The elements that this rank adds to a norm. Of several replicas, only one counts."""
    is_first_rank = not _is_spread(shards) or dist.get_rank() == 0
    parts: list[Tensor] = []
    for tensor, layout in shards:
        if layout:
            parts += layout.owned(tensor)
        elif is_first_rank:
            parts.append(tensor)
    return [part for part in parts if part.numel()]


def over_all_ranks(own_norm: Tensor, shards: Shards, order: float) -> Tensor:
    """The norm of the ranks' norms, the same on each to the last bit."""
    if not _is_spread(shards):
        return own_norm
    norms = own_norm.new_zeros(dist.get_world_size())  # a place for each rank, so that the sum rounds nothing
    norms[dist.get_rank()].copy_(own_norm)
    mesh = next(layout.mesh for _, layout in shards if layout)
    dist.all_reduce(norms, group=mesh.world.group_for(own_norm))
    return torch.linalg.vector_norm(norms, order)


@torch.no_grad()
def _total_norm(shards: Shards, order: float, error_if_nonfinite: bool, foreach: bool | None) -> Tensor:
    tensors = [tensor for tensor, _ in shards]
    if not _is_spread(shards):
        return internals.stock_total_norm(tensors, order, error_if_nonfinite, foreach)
    if not order > 0:
        raise ValueError(f"the norm of a sharded model needs a positive norm_type, not {order}")
    device = tensors[0].device
    dtype = functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
    norms = [torch.zeros((), dtype=dtype, device=device)]  # a rank may own nothing
    if owned := owned_parts(shards):
        norms += [norm.to(device) for norm in internals.norm_of_each(owned, order, dtype=dtype)]
    own_norm = torch.linalg.vector_norm(torch.stack(norms), order)
    total = over_all_ranks(own_norm, shards, order)
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(f"The total norm of order {order} of the gradients is non-finite, so it cannot be clipped")
    return total


def keep_stock_clipping_on_the_device() -> None:
    """Every rank calls torch's ``clip_grad_norm_``, so its two halves may work on all the shards at once."""
    patches.wrap("torch.nn.utils.clip_grad._get_total_norm", _over_all_shards)
    patches.wrap("torch.nn.utils.clip_grad._clip_grads_with_norm_", _scaling_shards)


def _over_all_shards(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(stock)
    def total_norm(
        tensors: Any, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: Any = None, dtype: Any = None
    ) -> Tensor:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        if dtype is not None:  # clipping gives none
            return stock(tensors, norm_type, error_if_nonfinite, foreach, dtype)
        if not any(isinstance(tensor, WholeTensor) for tensor in tensors):
            return stock(tensors, norm_type, error_if_nonfinite, foreach)
        with scope.together(), internals.named_range("autotp::clip"):
            return _total_norm(list(map(_with_layout, tensors)), float(norm_type), error_if_nonfinite, foreach)

    return total_norm


def _with_layout(tensor: Tensor) -> tuple[Tensor, Layout | None]:
    """What this rank holds of a tensor, and how that is a part of it."""
    if not isinstance(tensor, WholeTensor) or not tensor.is_all or tensor.memory.is_own:
        return plain(tensor), None
    finish_gradient(tensor.memory)
    return tensor.memory.local, tensor.memory.layout


def _scaling_shards(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def clip(parameters: Any, *args: Any, **kwargs: Any) -> None:
        shards = _shards_of(parameters)
        with changing_gradients(map(context_of, shards)):
            stock(shards, *args, **kwargs)

    return clip
