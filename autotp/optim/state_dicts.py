"""An optimizer's ``state_dict`` holds one rank's part. It says whose, and no other rank takes it."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.mesh import shared_errors
from autotp.passes import torch_internals as internals
from autotp.runtime.access import is_elementwise
from autotp.runtime.context import Context, context_of
from autotp.runtime.outside import scope, warning
from autotp.runtime.outside.parts import part_of
from autotp.runtime.outside.shard import track
from autotp.runtime.outside.whole_tensor import WholeTensor, as_whole, plain, shard_from

from .owners import OwnedState, layout_in, owned_state
from .stand_in import parameters_of
from .trial import Need, has_split_parameter, need_of
from .whole_matrix import forget_buckets

StateDict = dict[str, Any]
MARK = "autotp"
_REMEDY = "Use autotp.save and autotp.load, or call state_dict() inside `with autotp.whole(model):`, on every rank"


def needs_owners(optimizer: Optimizer) -> bool:
    return has_split_parameter(optimizer) and need_of(optimizer) is Need.WHOLE_TENSORS


def contexts_of(optimizer: Optimizer) -> list[Context]:
    return list(filter(None, dict.fromkeys(map(context_of, parameters_of(optimizer)))))


def watch_state(optimizer: Optimizer) -> None:
    """Make elementwise state a ``Shard``, as its parameter is."""
    for context in contexts_of(optimizer):
        context.optimizers.add(optimizer)
    if isinstance(optimizer.state, OwnedState):
        return
    with internals.without_subclass_functions():
        for parameter, state in optimizer.state.items():
            part = part_of(parameter)
            if part is None or not part.layout.is_split:
                continue
            for key, value in state.items():
                if isinstance(value, WholeTensor) and value.shape == part.layout.shape:
                    value = state[key] = shard_from(value, part)
                if is_elementwise(key, value, parameter):
                    track(value, part.of_copy())


def _place(optimizer: Optimizer) -> str:
    """Ranks with the same place hold the same part."""
    layouts = list(filter(None, map(layout_of, parameters_of(optimizer))))
    mesh = layouts[0].mesh
    is_owned = isinstance(optimizer.state, OwnedState)
    axes = {}
    if is_owned or any(layout.shards > 1 for layout in layouts):
        axes["dp"] = mesh.dp_cp
    if is_owned or any(layout.placement.cut for layout in layouts):
        axes["tp"] = mesh["tp"]
    if mesh.ep.size > 1:
        axes["ep"] = mesh.ep
    places = [f"{name} rank {axis.rank} of {axis.size}" for name, axis in axes.items()]
    if mesh.across_groups.size > 1:
        places.append(f"in groups of {mesh.sharding.size}")
    return ", ".join(places)


def marked(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """``saved`` with the name of its rank. Under ``autotp.whole`` it is that of one device instead."""
    if not has_split_parameter(optimizer):
        return saved
    parameters = parameters_of(optimizer)
    is_whole = all(map(scope.is_entered, contexts_of(optimizer)))
    owners = optimizer.state.owners if isinstance(optimizer.state, OwnedState) else {}
    watch_state(optimizer)

    def for_saving(value: Any) -> Any:
        part = part_of(value)
        if part is None:
            return value
        return plain(as_whole(value)) if is_whole else track(value.detach(), replace(part, is_labelled=True))

    states = dict(saved["state"])
    for number, parameter in enumerate(parameters):
        if is_whole and parameter in owners:
            states[number] = owned_state(optimizer).from_owner(parameter)
        elif number in states:
            states[number] = {key: for_saving(value) for key, value in states[number].items()}
    if is_whole:
        return saved | {"state": states}
    mark = {"place": _place(optimizer), "owners": [owners.get(parameter) for parameter in parameters]}
    return saved | {"state": states, MARK: mark}


def as_own(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """Mark state that is known to be this rank's part, for the owners that the optimizer has now."""
    owners = optimizer.state.owners if isinstance(optimizer.state, OwnedState) else {}
    return saved | {MARK: {"place": None, "owners": [owners.get(each) for each in parameters_of(optimizer)]}}


def own_part(optimizer: Optimizer, saved: StateDict) -> StateDict:
    """This rank's part of a ``state_dict``, which may be one device's. Raises on all ranks if one has another's."""
    mark = saved.get(MARK)
    if mark and mark["place"] is not None:
        _require_own(optimizer, mark["place"])
        return saved | {MARK: mark | {"place": None}}
    if mark or not has_split_parameter(optimizer):
        return saved
    numbers = itertools.chain.from_iterable(group["params"] for group in saved["param_groups"])
    pairs = zip(numbers, parameters_of(optimizer), strict=False)  # torch refuses groups that differ
    stateful = {number: parameter for number, parameter in pairs if number in saved["state"] and layout_of(parameter)}
    states = dict(saved["state"])
    if needs_owners(optimizer):
        owned = reassign(optimizer, list(stateful.values()))
        states |= {number: {} for number, parameter in stateful.items() if not owned.is_mine(parameter)}
    else:
        states |= {number: _cut(states[number], parameter) for number, parameter in stateful.items()}
    return as_own(optimizer, saved | {"state": states})


def reassign(optimizer: Optimizer, parameters: list[Tensor]) -> OwnedState:
    """Choose the owners anew, for state that is about to be loaded."""
    state = owned_state(optimizer)
    state.owners.clear()
    state.assign(parameters)
    return state


def _require_own(optimizer: Optimizer, place: str) -> None:
    if needs_owners(optimizer):
        owned_state(optimizer)
    own = _place(optimizer) if has_split_parameter(optimizer) else "an optimizer whose parameters are whole"
    mismatch = UsageError(f"this state_dict holds only the part of {place}, and is loaded by {own}. {_REMEDY}")
    if not has_split_parameter(optimizer):
        raise mismatch
    mesh = contexts_of(optimizer)[0].mesh
    mesh.meet("an optimizer's load_state_dict")
    with shared_errors(mesh):
        if place != own:
            raise mismatch


def _cut(state: StateDict, parameter: Tensor) -> StateDict:
    layout, context = layout_in(parameter), context_of(parameter)
    own = dict(state)
    for key, value in state.items():
        if not (context and layout.is_split and isinstance(value, Tensor)):
            continue
        if value.shape == layout.shape and (value.ndim or is_elementwise(key, value, value)):
            own[key] = layout.local_of(plain(value)).clone()
        elif value.ndim:
            problem = f"a state_dict has shards of {layout.name}, and does not say of which rank"
            warning.warn(context, problem, f"That is right only if this rank saved it. {_REMEDY}")
    return own


def after_loading(optimizer: Optimizer, loaded: StateDict) -> None:
    """torch has made ``state`` anew."""
    numbered = zip(parameters_of(optimizer), loaded[MARK]["owners"], strict=True) if MARK in loaded else ()
    owners = {parameter: owner for parameter, owner in numbered if owner is not None}
    if owners:
        state = owned_state(optimizer)
        state.owners = owners
        forget_buckets(optimizer)
    watch_state(optimizer)
