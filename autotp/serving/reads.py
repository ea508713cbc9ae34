"""Get all the elements of a split tensor: by a collective if every rank is here, and otherwise by asking."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core import values
from autotp.core.errors import UsageError
from autotp.core.layout import Layout
from autotp.core.places import users_line
from autotp.core.ranks import agreement
from autotp.passes import torch_internals as internals
from autotp.zero.offload.swap import unmap_pages

from . import recipes, scope
from .desk import Desk, Refused, answers
from .history import UPDATES, Place, Stamp, history_named
from .memory import Memory
from .recipes import Recipe

LARGE = 2**20  # elements
REMEDY = (
    "One rank alone can read between the optimizer's step and the next backward. Anywhere else, read on every rank, "
    "and print or save on one"
)


def gather(memory: Memory, expects_all: bool = False) -> Tensor:
    """All the elements, on the tensor's device. ``expects_all`` waits a moment for the other ranks, even if small."""
    layout = memory.layout
    if not layout.is_split:
        return memory.local.to(memory.device).contiguous()
    recipe = recipe_to_ask_with(memory)
    is_worth_waiting = expects_all or torch.Size(layout.shape).numel() >= LARGE
    if recipe is None or (is_worth_waiting and _all_come(memory, recipe)):
        return layout.whole_from(memory.local).contiguous()
    return fetch(memory, recipe).to(memory.device)


def on_host(memory: Memory) -> Tensor:
    """All the elements, in the host's memory. A GPU holds them meanwhile only if every rank is known to be here."""
    if not memory.layout.is_split:
        return memory.local.cpu().contiguous()
    recipe = recipe_to_ask_with(memory)
    return memory.layout.whole_from(memory.local).cpu().contiguous() if recipe is None else fetch(memory, recipe)


def recipe_to_ask_with(memory: Memory) -> Recipe | None:
    """``None`` if all ranks are here, for a collective."""
    if memory.loss:
        raise UsageError(f"{memory.loss}. {REMEDY}")
    recipe = memory.recipe()
    if memory.history.desk is None or (scope.is_together() and not (recipe and recipes.has_numbers(recipe))):
        return None
    if recipe is None:
        require_all_ranks(memory, f"reading a tensor that was computed from {memory.layout.name}")
    return recipe


def require_all_ranks(memory: Memory, call: str) -> None:
    if not scope.is_together() and internals.current_backward() == -1:
        try:
            memory.layout.mesh.meet(call)
        except UsageError as error:
            raise UsageError(f"{error}\nSeen at {users_line(sys._getframe())}") from None


def _all_come(memory: Memory, recipe: Recipe) -> bool:
    """A place counts without its stamp, since ``set_local_param`` may have been called on some ranks only."""
    desk, history = memory.history.desk, memory.history
    assert desk is not None
    description = recipes.to_json([recipe.get("place", recipe), history.mark(UPDATES)])
    return desk.tickets.all_come(description, f"a read of {memory.layout.name}")


@contextlib.contextmanager
def asking(memory: Memory, recipe: Recipe) -> Iterator[Desk]:
    for place in recipes.places_in(recipe):
        history_named(place.model).note_read()
    assert memory.history.desk is not None
    try:
        yield memory.history.desk
    except Refused as refusal:
        line = users_line(sys._getframe())
        raise UsageError(f"cannot read {memory.layout.name} at {line}: {refusal}. {REMEDY}") from None


def fetch(memory: Memory, recipe: Recipe) -> Tensor:
    """Ask the nearest ranks that together have one copy, and join their shards on the host."""
    layout, mesh = memory.layout, memory.layout.mesh
    tp = mesh["tp"]
    pp_rank = layout.holders[0] if layout.is_elsewhere else mesh["pp"].rank
    first = pp_rank * mesh.dp_cp.size + mesh.dp_cp.rank - mesh.dp_cp.rank % layout.shards
    tp_ranks = range(tp.size) if layout.placement.cut else [tp.rank]
    holders = [[(first + shard) * tp.size + tp_rank for shard in range(layout.shards)] for tp_rank in tp_ranks]
    others = [rank for ranks in holders for rank in ranks if rank != mesh.rank]
    with asking(memory, recipe) as desk:
        replies = desk.ask(others, f"a read of {layout.name}", shard_of_recipe, recipes.to_json(recipe))
    shards = dict(zip(others, replies, strict=True)) | {mesh.rank: memory.local.cpu()}
    del replies
    pieces = (torch.cat([shards.pop(rank).reshape(-1) for rank in ranks]) for ranks in holders)
    whole = _joined(layout, pieces) if layout.placement.cut else next(pieces).view(layout.shape)
    unmap_pages()
    return whole


def _joined(layout: Layout, pieces: Iterator[Tensor]) -> Tensor:
    assert layout.placement.cut is not None
    dim, whole = layout.placement.dim, None
    for tp_rank, spans in enumerate(layout.placement.cut.over(layout.shape[dim])):
        piece = next(pieces).view(dataclasses.replace(layout, mesh=layout.mesh.at(tp_rank)).piece_shape)
        whole = piece.new_empty(layout.shape) if whole is None else whole
        for start, stop in spans:
            whole.narrow(dim, start, stop - start).copy_(piece.narrow(dim, spans.position(start), stop - start))
    assert whole is not None
    return whole


def from_rank(owner: int, own: Any, place: Place, memory: Memory, on_host: bool) -> Any:
    """Plain data with tensors, which one rank alone has under this place. That rank gets ``own`` back."""
    mesh, history = memory.layout.mesh, memory.history
    recipe = recipes.leaf(place, history.stamp(place))
    if history.desk is None or scope.is_together() or (not on_host and _all_come(memory, recipe)):
        return _broadcast(owner, own, memory, on_host)
    with asking(memory, recipe) as desk:
        if mesh.rank == owner:
            return own
        (found,) = desk.ask([owner], f"a read of {memory.layout.name}", shard_of_recipe, recipes.to_json(recipe))
    return (
        found
        if on_host
        else internals.pytree.tree_map_only(Tensor, lambda x: x.to(memory.device) if x.ndim else x, found)
    )


def _broadcast(owner: int, own: Any, memory: Memory, on_host: bool) -> Any:
    mesh = memory.layout.mesh
    assert mesh.world.host_group is not None
    tensors: list[Tensor] = []

    def describe(tensor: Tensor) -> str:
        tensors.append(tensor.cpu() if on_host else tensor)
        return json.dumps([tensor.shape, values.encode(tensor.dtype, "", str), tensors[-1].is_cpu])

    def make(description: str) -> Tensor:
        shape, dtype, is_cpu = json.loads(description)
        tensors.append(torch.empty(shape, dtype=values.decode(dtype, make), device="cpu" if is_cpu else memory.device))
        return tensors[-1]

    encoded = values.encode(own if mesh.rank == owner else None, "the optimizer's state", describe)
    text = agreement.gather_json(encoded, mesh.world.host_group)[owner]
    found = own if mesh.rank == owner else values.decode(json.loads(text), make)
    for tensor in tensors:
        dist.broadcast(tensor.contiguous(), owner, mesh.world.group_for(tensor))
    return found


def copy_of_leaf(place: Place, stamp: Stamp) -> Any:
    """On the answering rank."""
    value, _ = history_named(place.model).copy_for_others(place, stamp)
    unmap_pages()
    return value.to_dense() if isinstance(value, Tensor) and value.is_sparse else value


@answers
def shard_of_recipe(text: str) -> Any:
    """It is computed on the CPU. A kernel's first launch may wait for one of NCCL's, which waits for the asker."""
    return recipes.evaluate(recipes.from_json(text), copy_of_leaf)
