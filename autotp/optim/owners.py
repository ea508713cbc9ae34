"""Which rank owns each parameter of an optimizer that needs whole tensors, and so holds its state."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import Tensor

from autotp.core.layout import Layout, face_of, layout_of
from autotp.passes.torch_internals import pytree
from autotp.runtime.parameters.access import full_copy
from autotp.runtime.parameters.whole_tensor import WholeTensor
from autotp.serving import scope

from .state import LocalState, State


def layout_in(parameter: Tensor) -> Layout:
    layout = layout_of(parameter)
    assert layout is not None
    return layout


def size_of(parameter: Tensor) -> int:
    return math.prod(layout_in(parameter).shape)


def assign(state: LocalState, shards: Iterable[Tensor]) -> None:
    """Give each of these an owner: the largest first, to the rank that owns the fewest elements."""
    shards = sorted(shards, key=size_of, reverse=True)
    loads = [0] * layout_in(shards[0]).mesh.size if shards else []
    for shard, owner in state.owners.items() if shards else ():
        loads[owner] += size_of(shard)
    for shard in shards:
        owner = state.owners[shard] = loads.index(min(loads))
        loads[owner] += size_of(shard)


def hand_to_owners(state: LocalState, shards: list[Tensor], owners: dict[Tensor, int] | None = None) -> None:
    """Give owners to those that have none, and bring them what state there is. Every rank must call this."""
    new = [shard for shard in shards if shard not in state.owners]
    entries = [dict(State(state)[face_of(shard)]) for shard in new]
    if owners is None:
        assign(state, new)
    else:
        state.owners |= {shard: owners[shard] for shard in new}
    for shard, entry in zip(new, entries, strict=True):
        with scope.together():
            whole = pytree.tree_map_only(WholeTensor, full_copy, entry)
        state.flags[shard] = {key: x for key, x in entry.items() if not pytree.tree_any_only(Tensor, lambda _: True, x)}
        state[shard] = whole if state.is_mine(shard) else {}
