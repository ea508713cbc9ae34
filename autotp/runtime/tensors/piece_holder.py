"""The memory behind a split tensor: this rank's piece, or the whole tensor once that has been needed."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.places import users_line
from autotp.ops.kernels.operands import SplitOperand
from autotp.passes import torch_internals as internals
from autotp.passes.placement import WHOLE, Placement
from autotp.passes.redistribute import redistribute
from autotp.runtime.context import Context


@dataclass
class Memory:
    """What a tensor shares with its views. Once ``whole`` is set, every one of them reads and writes that."""

    piece: Tensor
    placement: Placement
    shape: torch.Size
    strides: tuple[int, ...]
    weight: Tensor | None = None  # the parameter or the compute copy that ``piece`` is of, if it is one
    has_views: bool = False
    whole: Tensor | None = None


class PieceHolder(SplitOperand):
    """A tensor of whole shape that holds only this rank's piece. ``SplitTensor`` adds the running of ops."""

    context: Context
    is_weight = False  # a module's attribute gave this very tensor, of which others are views
    _memory: Memory
    _piece: Tensor
    _placement: Placement

    @classmethod
    def of(cls, piece: Tensor, placement: Placement, context: Context, like: Tensor | None = None) -> Any:
        """Wrap a piece, without autograd. ``like`` gives the whole's strides, which otherwise follow the piece's."""
        if like is None:
            shape = placement.whole_shape(piece.shape, context.mesh["tp"].rank)
            order = list(range(piece.ndim)) if piece.is_contiguous() else dim_order(piece)
            like = torch.empty_permuted(shape, order, device="meta")
        tensor = internals.wrapper_tensor(cls, like.shape, like.stride(), int(like.storage_offset()), piece)
        tensor.context = context
        tensor._piece = piece
        tensor._placement = placement
        tensor._memory = Memory(piece, placement, like.shape, like.stride())
        internals.refuse_pointer(tensor)
        return tensor

    @property
    def placement(self) -> Placement:
        return self._placement if self._memory.whole is None else WHOLE

    @property
    def piece(self) -> Tensor:
        """What this rank holds, as a plain tensor. After ``gather_memory`` that is everything."""
        whole = self._memory.whole
        if whole is None:
            return self._piece
        if whole.dtype != self.dtype:  # as a complex view of real numbers
            whole = whole.new_empty(0, dtype=self.dtype).set_(whole.untyped_storage())
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def placed(self, placement: Placement) -> Tensor:
        """This rank's piece under another placement. It may take a collective."""
        return redistribute(self.piece, self.placement, placement, self.context.tp_group)

    def take_data_of(self, value: Tensor) -> None:
        """``self.data = value``. Views keep the old memory, and a weight's parameter gets the new."""
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise UsageError(
                f"forward assigns a {value.dtype} {tuple(value.shape)} to .data of a split {self.dtype} "
                f"{tuple(self.shape)}. Use the new tensor itself. Seen at {users_line(sys._getframe())}"
            )
        weight = self._memory.weight if self.is_weight else None
        with torch.no_grad():
            piece = piece_of(value, self._placement, self.context).detach()
        if weight is not None:
            piece = piece.contiguous()
            weight.data = piece
        elif piece.stride() != self._piece.stride():
            piece = torch.empty_like(self._piece).copy_(piece)
        self._piece = piece
        self._memory = Memory(piece, self._placement, self.shape, self.stride(), weight)

    def hide_writes(self) -> None:
        """For ``.data`` of a weight. As on one device, a write to it must not trouble a backward that has saved it."""
        if self._memory.weight is not None:
            self._piece = self._piece.data

    def gather_memory(self) -> None:
        """Make this tensor and its views whole from now on, for a view or a write that pieces cannot express."""
        memory = self._memory
        if memory.whole is None:
            whole = redistribute(memory.piece, memory.placement, WHOLE, self.context.tp_group)
            memory.whole = whole.new_empty_strided(memory.shape, memory.strides).copy_(whole)


def piece_of(tensor: Tensor, placement: Placement, context: Context) -> Tensor:
    """This rank's piece of a split or a plain tensor."""
    if isinstance(tensor, PieceHolder):
        return tensor.placed(placement)
    return redistribute(tensor, WHOLE, placement, context.tp_group)


def dim_order(tensor: Tensor) -> list[int]:
    """The dimensions in the order of memory, the outermost first."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda dim: -strides[dim])
