"""Bring a bucket of tensors from their shards to their owners, and back. Each way is one all-to-all."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core.layout import Layout
from autotp.core.mesh import Axis, Mesh
from autotp.passes import torch_internals as internals


class _Piece(NamedTuple):
    """One tp rank's piece of a tensor that this rank owns. Its shards arrive one above the other, in these columns."""

    tensor: int  # its position among the owned
    layout: Layout  # as that tp rank has it
    columns: slice


class Deal:
    """The tensors have one type, one mesh and one number of shards, and come in the order of their owners.

    Every shard travels padded to its layout's ``stride``. What an owner gets is then a matrix with a row for each
    shard, so that the number of copies does not grow with dp.
    """

    def __init__(self, layouts: Sequence[Layout], owners: Sequence[int]) -> None:
        self._layouts = layouts
        self._mesh = mesh = layouts[0].mesh
        self._shards = layouts[0].shards
        tp, dp = mesh["tp"].size, mesh.dp_cp.size
        self.owned = [index for index, owner in enumerate(owners) if owner == mesh.rank]

        self._pieces: list[_Piece] = []
        widths = [0] * tp
        for tp_rank in range(tp):
            seen_there = Mesh.of(dp=Axis(dp), tp=Axis(tp, tp_rank))
            for position, index in enumerate(self.owned):
                layout = dataclasses.replace(layouts[index], mesh=seen_there)
                start = sum(widths)
                self._pieces.append(_Piece(position, layout, slice(start, start + layout.stride)))
                widths[tp_rank] += layout.stride
        self._width = sum(widths)

        def sends_to(rank: int) -> bool:
            """The ranks that hold one copy between them serve the owners that are among them."""
            return rank // tp // self._shards == mesh.dp_cp.rank // self._shards

        self._held_for = [0] * mesh.size  # the elements that this rank holds of each owner's tensors
        for layout, owner in zip(layouts, owners, strict=True):
            self._held_for[owner] += layout.stride
        self._held_by = widths * dp  # those that each rank holds of this rank's
        self._sent = [index for index, owner in enumerate(owners) if sends_to(owner)]
        self._sent_to = [count if sends_to(rank) else 0 for rank, count in enumerate(self._held_for)]
        self._received_from = [count if sends_to(rank) else 0 for rank, count in enumerate(self._held_by)]

    def collect(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """The whole tensors that this rank owns, given its shards of all. Every rank must call this."""
        like = shards[0]
        sent = like.new_zeros(sum(self._sent_to))
        if self._sent:
            internals.copy_each_(self._places_in(sent, self._sent), [shards[index] for index in self._sent])
        rows = self._exchange(sent, self._sent_to, self._received_from).view(self._shards, self._width)
        wholes = [like.new_empty(self._layouts[index].shape) for index in self.owned]
        for position, layout, columns in self._pieces:
            piece = rows[:, columns].reshape(-1)[: math.prod(layout.piece_shape)].view(layout.piece_shape)
            if layout.placement.cut:
                wholes[position].index_copy_(layout.placement.dim, layout.indices(like.device), piece)
            else:
                wholes[position].copy_(piece)
        return wholes

    def hand_back(self, wholes: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        """Write the owners' whole tensors into every rank's shards. Every rank must call this."""
        rows = shards[0].new_empty(self._mesh.dp_cp.size // self._shards, self._shards, self._width)
        for position, layout, columns in self._pieces:
            piece = wholes[position]
            if layout.placement.cut:
                piece = piece.index_select(layout.placement.dim, layout.indices(piece.device))
            padding = self._shards * layout.stride - piece.numel()
            rows[:, :, columns] = torch.nn.functional.pad(piece.reshape(-1), (0, padding)).view(self._shards, -1)
        received = self._exchange(rows.view(-1), self._held_by, self._held_for)
        internals.copy_each_(list(shards), self._places_in(received, range(len(shards))))

    def _places_in(self, flat: Tensor, indices: Sequence[int]) -> list[Tensor]:
        """Where this rank's shards of these tensors lie in a buffer."""
        layouts = [self._layouts[index] for index in indices]
        padded = flat.split([layout.stride for layout in layouts])
        pairs = zip(padded, layouts, strict=True)
        return [part[: math.prod(layout.local_shape)].view(layout.local_shape) for part, layout in pairs]

    def _exchange(self, sent: Tensor, sent_to: list[int], received_from: list[int]) -> Tensor:
        received = sent.new_empty(sum(received_from))
        dist.all_to_all_single(received, sent, received_from, sent_to, self._mesh.world.group_for(sent))
        return received


class DealOneByOne:
    """As ``Deal``, for weights that ep or pp gives to some ranks only. Each passes through every rank."""

    def __init__(self, layouts: Sequence[Layout], owners: Sequence[int]) -> None:
        self._layouts = layouts
        self._owners = owners
        self._mesh = layouts[0].mesh
        self.owned = [index for index, owner in enumerate(owners) if owner == self._mesh.rank]

    def collect(self, shards: Sequence[Tensor]) -> list[Tensor]:
        wholes = (layout.whole_from(shard) for layout, shard in zip(self._layouts, shards, strict=True))
        return [whole.contiguous() for index, whole in enumerate(wholes) if index in self.owned]

    def hand_back(self, wholes: Sequence[Tensor], shards: Sequence[Tensor]) -> None:
        own = dict(zip(self.owned, wholes, strict=True))
        for index, (layout, shard) in enumerate(zip(self._layouts, shards, strict=True)):
            whole = own[index].contiguous() if index in own else shard.new_empty(layout.shape)
            dist.broadcast(whole, self._owners[index], self._mesh.world.group_for(whole))
            shard.copy_(layout.local_of(whole))
