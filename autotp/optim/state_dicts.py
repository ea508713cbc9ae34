"""Load an optimizer's ``state_dict``. It is one device's, or it has a mark that says which rank's part it is."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import face_of, layout_of, own_shard
from autotp.core.mesh import shared_errors
from autotp.passes.torch_internals import pytree
from autotp.runtime.context import Context, context_of
from autotp.runtime.parameters.whole_tensor import WholeTensor, plain, shard_from
from autotp.serving import changes

from .owners import assign, layout_in
from .state import LocalState, is_elementwise, local_state, on_shards, parameters_of
from .trial import Need, has_split_parameter, need_of

StateDict = dict[str, Any]
MARK = "autotp"
_REMEDY = "Load it on the rank and the topology that saved it, and save it again with state_dict() or autotp.save"


def needs_owners(optimizer: Optimizer) -> bool:
    return has_split_parameter(optimizer) and need_of(optimizer) is Need.WHOLE_TENSORS


def contexts_of(optimizer: Optimizer) -> list[Context]:
    return list(filter(None, dict.fromkeys(map(context_of, parameters_of(optimizer)))))


@contextlib.contextmanager
def loading(optimizer: Optimizer, saved: StateDict) -> Iterator[StateDict]:
    """Gives this rank's part of ``saved``, for the code inside to load into the optimizer's shards."""
    mark, contexts = saved.get(MARK), contexts_of(optimizer)
    is_owned = needs_owners(optimizer)
    if mark and mark["place"] is not None:
        _require_own(optimizer, mark["place"], is_owned)
    if not contexts or (mark and mark["place"] is None):
        yield saved
        return
    state = local_state(optimizer)
    state.settle()
    shards = list(map(own_shard, parameters_of(optimizer)))
    numbers = itertools.chain.from_iterable(group["params"] for group in saved["param_groups"])
    pairs = zip(numbers, shards, strict=False)  # torch refuses groups that differ
    stateful = {number: shard for number, shard in pairs if number in saved["state"] and layout_of(shard)}
    entries = dict(saved["state"])
    owners = LocalState()
    if mark:
        owners.owners = {
            shard: owner for shard, owner in zip(shards, mark["owners"], strict=False) if owner is not None
        }
    elif is_owned:
        assign(owners, stateful.values())
        for number, shard in stateful.items():
            entry = pytree.tree_map_only(WholeTensor, plain, dict(entries[number]))
            entries[number] = entry if owners.is_mine(shard) else {}
    else:
        entries |= {number: _cut(entries[number], shard) for number, shard in stateful.items()}
    with contextlib.ExitStack() as stack:
        for context in contexts:
            context.optimizers.add(optimizer)
            if (place := state.place_in(context.history)) and has_split_parameter(optimizer):
                stack.enter_context(
                    changes.writing(context.history, place, "an optimizer's state", must_be_on_all=True)
                )
        with on_shards(optimizer):
            yield as_own(saved | {"state": entries})
        state.owners = owners.owners


def as_own(saved: StateDict) -> StateDict:
    """Mark state that is known to be this rank's part, for an optimizer that is on its shards."""
    return saved | {MARK: {"place": None}}


def _place(optimizer: Optimizer, is_owned: bool) -> str:
    """Ranks with the same place hold the same part."""
    layouts = list(filter(None, map(layout_of, parameters_of(optimizer))))
    mesh = layouts[0].mesh
    axes = {}
    if is_owned or any(layout.shards > 1 for layout in layouts):
        axes["dp"] = mesh.dp_cp
    if is_owned or any(layout.placement.cut for layout in layouts):
        axes["tp"] = mesh["tp"]
    if mesh["pp"].size > 1:
        axes["pp"] = mesh["pp"]
    if mesh.ep.size > 1:
        axes["ep"] = mesh.ep
    places = [f"{name} rank {axis.rank} of {axis.size}" for name, axis in axes.items()]
    if mesh.across_groups.size > 1:
        places.append(f"in groups of {mesh.sharding.size}")
    return ", ".join(places)


def _require_own(optimizer: Optimizer, place: str, is_owned: bool) -> None:
    is_split = has_split_parameter(optimizer)
    own = _place(optimizer, is_owned) if is_split else "an optimizer whose parameters are whole"
    mismatch = UsageError(f"this state_dict holds only the part of {place}, and is loaded by {own}. {_REMEDY}")
    if not is_split:
        raise mismatch
    mesh = contexts_of(optimizer)[0].mesh
    mesh.meet("an optimizer's load_state_dict")
    with shared_errors(mesh):
        if place != own:
            raise mismatch


def _cut(entry: StateDict, shard: Tensor) -> StateDict:
    layout, own = layout_in(shard), dict(entry)
    for key, value in own.items():
        if layout.is_split and is_elementwise(key, value, layout.shape):
            local = shard_from(value, face_of(shard).memory)
            own[key] = local.clone() if isinstance(value, WholeTensor) else local
        elif isinstance(value, WholeTensor):
            own[key] = plain(value).detach().clone()
        elif layout.is_split and isinstance(value, Tensor) and value.numel() != 1:
            raise UsageError(
                f"the saved {key} of {layout.name} is {tuple(value.shape)}, not {layout.shape}. If it is one rank's "
                f"part, load the whole state_dict that the rank saved, with its key {MARK!r}"
            )
    return own
