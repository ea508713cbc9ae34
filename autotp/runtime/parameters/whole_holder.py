"""A tensor of whole shape over this rank's shard, and the counting of writes to it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.runtime.loss.product import products_that_read
from autotp.serving import changes, reads, scope
from autotp.serving.history import GRAD, GRADIENTS
from autotp.serving.memory import Memory

View = Callable[[Tensor], Tensor]


class WholeHolder(Tensor):
    """``WholeTensor`` adds the running of ops."""

    memory: Memory
    views: tuple[View, ...] = ()  # the steps from all of the memory to this tensor
    is_all = True  # it has all of the memory, in the memory's own shape
    is_data = False  # it comes from ``.data``, so a write to it must not trouble a backward that has saved the weight

    @classmethod
    def of(cls, memory: Memory, like: Tensor | None = None, views: tuple[View, ...] = ()) -> Any:
        """Wrap a shard, without autograd. ``like`` has the shape, the strides and the type of a view."""
        layout, dtype = memory.layout, memory.dtype
        on: Any = memory  # it has the device
        if like is None:
            tensor = internals.wrapper_tensor(cls, layout.shape, layout.strides, 0, on, dtype)
        else:
            tensor = internals.wrapper_tensor(
                cls, like.shape, like.stride(), int(like.storage_offset()), on, like.dtype
            )
            if not (like.shape == layout.shape and like.is_contiguous() and like.dtype == dtype):
                tensor.views, tensor.is_all = views, False
        tensor.memory = memory
        internals.refuse_pointer(tensor)
        return tensor

    def view_in(self, whole: Tensor) -> Tensor:
        """This tensor, given all the elements of its memory."""
        for view in self.views:
            whole = view(whole)
        return whole

    def read(self, expects_all: bool = False) -> Tensor:
        """A plain tensor with this one's elements."""
        finish_gradient(self.memory)
        return self.view_in(reads.gather(self.memory, expects_all))

    def lines_up_with(self, memory: Memory) -> bool:
        """Whether each rank holds the same elements of both."""
        return self.is_all and not self.memory.is_own and self.memory.layout.matches(memory.layout)

    def local_as(self, memory: Memory) -> Tensor:
        """This rank's shard, for a tensor that is split as ``memory`` is."""
        if self.lines_up_with(memory):
            finish_gradient(self.memory)
            return self.memory.local
        return memory.layout.local_of(self.read().expand(memory.layout.shape))


def finish_gradient(memory: Memory) -> None:
    """A gradient that ``no_sync`` has held back is reduced before it is used."""
    if memory.place and memory.place.detail == GRAD:
        reduce_held_gradients(memory)


def reduce_held_gradients(memory: Memory) -> None:
    """Those of the whole model. That takes every rank."""
    coordinator = memory.context.coordinator
    if coordinator and coordinator.reducer.has_held_back:
        with changes.changing(memory.history, GRADIENTS):
            coordinator.reducer.flush(functools.partial(_require_all_ranks, memory))


def _require_all_ranks(memory: Memory) -> None:
    """Alone, a rank would reduce its gradients with those of the others' next backward."""
    reads.require_all_ranks(memory, "reading a gradient that no_sync has held back")


@contextlib.contextmanager
def writing(memory: Memory, communicates: bool = False, operands: Collection[Memory] = ()) -> Iterator[None]:
    """Surround a script's write. With ``communicates``, the code inside may use collectives."""
    place, coordinator = memory.present_place(), memory.context.coordinator
    if memory.is_weight:
        for product in products_that_read(memory.parameter):
            product.keep_weights()
        if coordinator:
            coordinator.note_write(memory.parameter)
    elif coordinator and place and place.detail == GRAD:
        coordinator.verdict.reopen()
    memory.moved_from = memory.host_copy = None
    if place:
        how = {"must_be_on_all": memory.is_of_model, "communicates": communicates, "operands": operands}
        with changes.writing(memory.history, place, memory.layout.name, **how):  # type: ignore[arg-type]
            yield
        return
    if communicates and memory.layout.is_split:
        reads.require_all_ranks(memory, f"a write to a tensor that was computed from {memory.layout.name}")
    with scope.together(scope.is_together() or (communicates and memory.layout.is_split)):
        yield


def from_first_rank(tensor: Tensor, memory: Memory) -> Tensor:
    """Rank 0's values. Ranks may have drawn different ones, and the copies of a weight must stay equal."""
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    memory.layout.mesh.take_from_first(copy)
    return copy
