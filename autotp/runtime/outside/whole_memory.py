"""The memory behind a whole tensor: this rank's shard, and the ways between the shard and the whole."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core.layout import Layout
from autotp.passes import torch_internals as internals
from autotp.passes.placement import WHOLE

from . import scope
from .parts import Part

View = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Memory:
    """What a whole tensor shares with its views."""

    local: Tensor
    part: Part
    is_result: bool = False  # of an op on whole tensors. Every rank has all of it, and a script gets it plain

    @staticmethod
    def of_result(value: Tensor, source: Part) -> Memory:
        layout = Layout(source.layout.name, tuple(value.shape), WHOLE, source.layout.mesh)
        return Memory(value.contiguous(), Part(layout, source.context), is_result=True)

    def gather(self) -> Tensor:
        """All the elements. Every rank must call this."""
        if self.part.layout.is_split:
            scope.meet_once(self.part.context)
        return self.part.layout.whole_from(self.local).contiguous()

    def spread(self) -> Tensor:
        """This rank's elements in their places, and zeros for the others. A write needs no more than that."""
        layout = self.part.layout
        piece = self.local.new_zeros(layout.piece_shape)
        layout.shard_of(piece).copy_(self.local)
        if layout.placement.cut is None:
            return piece
        indices = layout.indices(piece.device)
        return piece.new_zeros(layout.shape).index_copy_(layout.placement.dim, indices, piece)

    def store(self, whole: Tensor) -> None:
        """Keep this rank's part of ``whole``."""
        if whole is not self.local:
            self.local.copy_(self.part.layout.local_of(whole))
        self.note_write()

    def note_write(self) -> None:
        torch.autograd.graph.increment_version(self.local)
        self.part.note_write()

    def from_all_ranks(self, value: Tensor) -> Tensor:
        """Each rank's scalar, as one vector."""
        mesh = self.part.layout.mesh
        scope.meet_once(self.part.context)
        values = value.new_zeros(mesh.size)
        values[mesh.rank].copy_(value)
        dist.all_reduce(values, group=mesh.world_host if value.is_cpu else None)
        return values


def from_first_rank(tensor: Tensor, part: Part) -> Tensor:
    """Rank 0's values. Ranks may have drawn different ones, and the copies of a weight must stay equal."""
    scope.meet_once(part.context)
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    part.layout.mesh.take_from_first(copy)
    return copy


class WholeHolder(Tensor):
    """A tensor of whole shape that holds only this rank's shard. ``WholeTensor`` adds the running of ops."""

    memory: Memory
    views: tuple[View, ...]  # the steps from all of the memory to this tensor
    is_all: bool  # it has all of the memory, in the memory's own shape

    @classmethod
    def of(cls, memory: Memory, like: Tensor | None = None, views: tuple[View, ...] = ()) -> Any:
        """Wrap a shard, without autograd. ``like`` has the shape, the strides and the type of a view."""
        local, shape = memory.local, memory.part.layout.shape
        if like is None:
            like = torch.empty(shape, dtype=local.dtype, device="meta")
        offset = int(like.storage_offset())
        tensor = internals.wrapper_tensor(cls, like.shape, like.stride(), offset, local, like.dtype)
        tensor.memory = memory
        tensor.is_all = like.shape == shape and like.is_contiguous() and like.dtype == local.dtype
        tensor.views = () if tensor.is_all else views
        internals.refuse_pointer(tensor)
        return tensor

    def view_in(self, whole: Tensor) -> Tensor:
        """This tensor, given all the elements of its memory."""
        for view in self.views:
            whole = view(whole)
        return whole

    def read(self) -> Tensor:
        """A plain tensor with this one's elements. Every rank must call this."""
        return self.view_in(self.memory.gather())

    def local_as(self, part: Part) -> Tensor:
        """This rank's shard, for a tensor that is split as ``part`` says."""
        if self.is_all and self.memory.part.matches(part):
            return self.memory.local
        return part.layout.local_of(self.read().expand(part.layout.shape))
