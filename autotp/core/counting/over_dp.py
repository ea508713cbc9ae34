"""A ``torch.distributed`` for other libraries, in whose world each group of ranks that takes one batch is one rank.

A group gives the values of its first rank. So its ranks get the same results even from values that differ, such as
times, and go on to take the same branches.
"""

from __future__ import annotations

import types
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn
from torch import Tensor

from autotp.core.mesh import Mesh, arrange, local_device
from autotp.passes.torch_internals import all_gather_flat


@dataclass
class _Groups:
    tp: int = 1
    cp: int = 1
    pp: int = 1
    is_fixed: bool = False

    @property
    def size(self) -> int:
        """1 unless the present process group can be divided so."""
        size = self.tp * self.cp * self.pp
        return size if dist.is_initialized() and dist.get_world_size() % size == 0 else 1

    @property
    def mesh(self) -> Mesh:
        return arrange(local_device(), tp=self.tp, cp=self.cp, pp=self.pp)

    def number_of(self, rank: int) -> int:
        """That of a rank's group."""
        return rank if self.size == 1 else rank // (self.tp * self.cp) % (dist.get_world_size() // self.size)

    def first_rank(self, number: int) -> int:
        return number if self.size == 1 else number * self.tp * self.cp

    def is_first(self, rank: int) -> bool:
        return rank == self.first_rank(self.number_of(rank))


groups = _Groups()


def _is_left_alone(group: Any) -> bool:
    return groups.size == 1 or group not in (None, dist.group.WORLD)


def _of_first_rank(tensor: Tensor) -> Tensor:
    first = tensor.detach().clone(memory_format=torch.contiguous_format)
    dist.broadcast(first, group=groups.mesh.same_batch.group_for(first), group_src=0)
    return first


def _dp_group(tensor: Tensor) -> dist.ProcessGroup | None:
    return groups.mesh["dp"].group_for(tensor)


class _GatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.dp = groups.mesh["dp"]
        gathered = tensor.new_empty(ctx.dp.size, *tensor.shape)
        all_gather_flat(gathered.view(-1), _of_first_rank(tensor).view(-1), _dp_group(tensor))
        return gathered

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=ctx.dp.group_for(total))
        return total[ctx.dp.rank]


def _all_gather_with_gradient(tensor: Tensor, group: Any = None) -> tuple[Tensor, ...]:
    if _is_left_alone(group):
        return torch.distributed.nn.all_gather(tensor, group or dist.group.WORLD)
    return _GatherWithGradient.apply(tensor).unbind()


class _OverDp:
    """The collectives that those libraries use. A group that they name is left alone."""

    nn = types.SimpleNamespace(all_gather=_all_gather_with_gradient)

    def __getattr__(self, name: str) -> Any:
        return getattr(dist, name)

    def get_world_size(self, group: Any = None) -> int:
        return dist.get_world_size(group) // (1 if _is_left_alone(group) else groups.size)

    def get_rank(self, group: Any = None) -> int:
        return dist.get_rank(group) if _is_left_alone(group) else groups.number_of(dist.get_rank())

    def all_gather(self, results: list[Tensor], tensor: Tensor, group: Any = None) -> None:
        if not _is_left_alone(group):
            tensor, group = _of_first_rank(tensor), _dp_group(tensor)
        dist.all_gather(results, tensor, group)

    def all_gather_single(self, result: Tensor, tensor: Tensor, group: Any = None) -> None:
        if not _is_left_alone(group):
            tensor, group = _of_first_rank(tensor), _dp_group(tensor)
        all_gather_flat(result.view(-1), tensor.view(-1), group)

    all_gather_into_tensor = all_gather_single

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None) -> None:
        if not _is_left_alone(group):
            tensor.detach().copy_(_of_first_rank(tensor))
            group = _dp_group(tensor)
        dist.all_reduce(tensor, op, group)

    def all_gather_object(self, results: list[Any], given: Any, group: Any = None) -> None:
        if _is_left_alone(group):
            dist.all_gather_object(results, given, group)
            return
        of_all = [None] * dist.get_world_size()
        dist.all_gather_object(of_all, given if groups.is_first(dist.get_rank()) else None)
        results[:] = of_all[: len(of_all) // groups.pp : groups.first_rank(1)]

    def broadcast(self, tensor: Tensor, src: int) -> None:
        dist.broadcast(tensor, groups.first_rank(src))

    def broadcast_object_list(self, objects: list[Any], src: int) -> None:
        dist.broadcast_object_list(objects, groups.first_rank(src))


OVER_DP = _OverDp()


class _Torch:
    distributed = OVER_DP

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


def with_collectives_over_dp(_: Any) -> Any:
    """What stands for ``torch`` in a module of a library. Scripts may already hold that module's functions."""
    return _Torch()
