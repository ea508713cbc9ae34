"""What must happen before a script reads a gradient, and around its write to a shard."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Iterator

import torch
from torch import Tensor

from autotp.runtime.context import Context
from autotp.runtime.loss.product import products_that_read
from autotp.serving import changes, reads, scope
from autotp.serving.history import GRAD, GRADIENTS
from autotp.serving.memory import Memory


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


@contextlib.contextmanager
def changing_gradients(contexts: Iterable[Context | None]) -> Iterator[None]:
    """Surround a change that every rank makes to its shards of these models' gradients."""
    with contextlib.ExitStack() as stack:
        for context in filter(None, dict.fromkeys(contexts)):
            stack.enter_context(changes.changing(context.history, GRADIENTS))
        yield
