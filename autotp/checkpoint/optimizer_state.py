"""Save and load an optimizer's groups and state, by the names of their parameters."""

from __future__ import annotations

import contextlib
import itertools
import json
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core import values
from autotp.core.errors import UsageError
from autotp.core.layout import layout_of, own_shard
from autotp.core.mesh import Mesh, shared_errors
from autotp.core.ranks import agreement
from autotp.optim import state_dicts
from autotp.optim.optimizers import FusedOptimizer
from autotp.optim.owners import assign
from autotp.optim.state import State, innermost, is_elementwise, local_state, on_shards, settled_state
from autotp.optim.zenflow import ZenFlow
from autotp.passes.torch_internals import pytree

from .model_state import layout_on, mesh_of, whole_shape
from .rank_file import RankFile
from .stored import Contents, Stored

Settings = dict[str, Any]  # of a parameter group

_ADAMS = {"Adam", "AdamW", "ZenFlow"}  # their moments mean the same
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
_ZENFLOW_WINDOW_STATE = {"pending", "change"}
# These describe the process that saved, and not the training run.
_NEVER_LOADED = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_ADDED_BY_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def _named_groups(optimizer: Optimizer, model: nn.Module) -> list[dict[str, Tensor]]:
    """The parameters' shards of each group, by their names in the model. A loss's own parameter goes by its place."""
    names = {id(own_shard(parameter)): name for name, parameter in model.named_parameters()}
    is_anothers = not any(id(own_shard(each)) in names for group in optimizer.param_groups for each in group["params"])
    groups = []
    for number, group in enumerate(optimizer.param_groups):
        shards = list(map(own_shard, group["params"]))
        if any(id(shard) not in names and (is_anothers or layout_of(shard)) for shard in shards):
            raise UsageError(f"the optimizer's group {number} has a parameter that is not in the model")
        groups.append({names.get(id(shard), f"({number}.{place})"): shard for place, shard in enumerate(shards)})
    return groups


def _named_parameters(groups: list[dict[str, Tensor]]) -> list[tuple[str, Tensor]]:
    """All parameters, in the order in which an optimizer's ``state_dict`` numbers them."""
    parameters: list[tuple[str, Tensor]] = []
    for group in groups:
        parameters += group.items()
    return parameters


def add_owned(file: RankFile, optimizer: Optimizer | None, model: nn.Module, mesh: Mesh) -> dict[str, Any]:
    """Where each parameter's state is on its owner, add this rank's to the file. Every rank must call this.

    Returns the state of all owners by parameter, with the names of its tensors in place of them.
    """
    if optimizer is None or not isinstance(optimizer.state, State) or not optimizer.state.shards.owners:
        return {}
    with shared_errors():
        parameters = _named_parameters(_named_groups(optimizer, model))
        state = local_state(optimizer)
        mine = {name: state[parameter] for name, parameter in parameters if state.is_mine(parameter)}
        encoded = file.encode("the optimizer's state", mine)
    assert mesh.world.host_group is not None
    owned: dict[str, Any] = {}
    for each in agreement.gather_json(encoded, mesh.world.host_group):
        owned |= values.decode(json.loads(each), _refuse_array, values.Elsewhere)
    return owned


def _refuse_array(name: str) -> Tensor:
    raise UsageError("cannot save an optimizer that needs whole tensors and keeps NumPy arrays in its state")


def add_to(file: RankFile, optimizer: Optimizer, model: nn.Module, mesh: Mesh, owned: dict[str, Any]) -> dict[str, Any]:
    """Add the elementwise state to the file, and return the rest as plain data. ``owned`` is from ``add_owned``."""
    groups = _named_groups(optimizer, model)
    table = settled_state(optimizer)
    other_state: dict[str, dict[str, Any]] = {}
    elementwise_keys: dict[str, list[str]] = {}
    for name, parameter in _named_parameters(groups):
        state = table.get(parameter)
        if name in owned:
            other_state[name] = owned[name]
        if name in owned or not state:
            continue
        other_state[name] = {}
        elementwise_keys[name] = []
        for key, value in state.items():
            if is_elementwise(key, value, parameter.shape):
                elementwise_keys[name].append(key)
                dense = value.to_dense() if value.is_sparse else value  # as SGD's momentum for a sparse gradient
                file.add_tensor(f"state/{key}/{name}", dense, layout_on(mesh, parameter))
            elif isinstance(value, Tensor):
                other_state[name][key] = value.detach().to("cpu", copy=True)
            else:
                other_state[name][key] = value
    settings = [group | {"params": list(names)} for group, names in zip(optimizer.param_groups, groups, strict=True)]
    return {
        "class": type(optimizer).__name__,
        "groups": settings,
        "state": other_state,
        "elementwise": elementwise_keys,
        "common": {key: value for key, value in table.items() if not isinstance(key, Tensor)},
    }


def match_groups(contents: Contents, optimizer: Optimizer, model: nn.Module) -> list[Settings]:
    """The saved settings for each of the optimizer's groups. Groups are recognised by their parameters."""
    _require_same_kind(contents.optimizer, optimizer)
    is_same_class = contents.optimizer == type(optimizer).__name__
    saved_group_of: dict[str, int] = {}
    for number, saved in enumerate(contents.groups):
        saved_group_of |= dict.fromkeys(saved["params"], number)
    matched = []
    for position, names in enumerate(_named_groups(optimizer, model)):
        member_by_saved_group = {saved_group_of[name]: name for name in names if name in saved_group_of}
        if not names and position < len(contents.groups):  # an empty group goes by its position
            member_by_saved_group = {position: ""}
        group = optimizer.param_groups[position]
        found = [_loadable(contents.groups[number], group, is_same_class) for number in member_by_saved_group]
        if len({repr(settings) for settings in found}) > 1:
            members = " and ".join(member_by_saved_group.values())
            raise UsageError(f"{members} share a group here, and have different settings in it")
        matched.append(found[0] if found else {})
    return matched


def _require_same_kind(saved_class: str | None, optimizer: Optimizer) -> None:
    if saved_class is None:
        raise UsageError("it holds no optimizer state. Leave the optimizer out to load the weights alone")
    own_class = type(optimizer).__name__
    both_are_adams = saved_class in _ADAMS and any(cls.__name__ in _ADAMS for cls in type(optimizer).__mro__)
    if saved_class != own_class and not both_are_adams:
        raise UsageError(f"it holds the state of {saved_class}, not of {own_class}")


def _loadable(saved: Settings, group: Settings, is_same_class: bool) -> Settings:
    """The saved settings that a group takes. From an optimizer of another class, it takes only those that it knows."""
    settings = {key: value for key, value in saved.items() if key not in _NEVER_LOADED}
    if is_same_class:
        return settings
    return {key: value for key, value in settings.items() if key in group or key in _ADDED_BY_SCHEDULERS}


def verify(contents: Contents, optimizer: Optimizer, model: nn.Module) -> None:
    """Read what :func:`load` would, and change nothing. The ranks share out the state that has owners."""
    mesh, is_owned = mesh_of(model), state_dicts.needs_owners(innermost(optimizer))
    for number, (name, parameter) in enumerate(_named_parameters(_named_groups(optimizer, model))):
        is_whole = is_owned and layout_of(parameter) is not None
        if is_whole and number % mesh.size != mesh.rank:
            continue
        for key, value in contents.state.get(name, {}).items():
            if key == "master":  # it goes with the weights
                continue
            if not is_whole and isinstance(value, Stored) and _is_elementwise(value, parameter):
                value.fitted(name, whole_shape(parameter)).verify(layout_of(parameter))
            else:
                pytree.tree_map_only(Stored, lambda stored: stored.verify(None), value)


def load(contents: Contents, settings: list[Settings], optimizer: Optimizer, model: nn.Module) -> None:
    """Give the optimizer the ``settings`` from :func:`match_groups`, and this rank's shards of the saved state."""
    contexts, is_owned = state_dicts.contexts_of(optimizer), state_dicts.needs_owners(innermost(optimizer))
    for context in contexts:
        context.optimizers.add(innermost(optimizer))
    with on_shards(optimizer) if contexts else contextlib.nullcontext():
        _load_into_shards(contents, settings, optimizer, model, is_owned)


def _load_into_shards(
    contents: Contents, settings: list[Settings], optimizer: Optimizer, model: nn.Module, is_owned: bool
) -> None:
    for group, saved in zip(optimizer.param_groups, settings, strict=True):
        group.update(saved)
        if "betas" in saved:
            group["betas"] = tuple(saved["betas"])
    is_fused = isinstance(optimizer, FusedOptimizer)
    numbered_states: dict[Any, Any] = dict(contents.common_state)
    parameters = _named_parameters(_named_groups(optimizer, model))
    owned = None
    if is_owned:
        stateful = [parameter for name, parameter in parameters if contents.state.get(name) and layout_of(parameter)]
        owned = local_state(optimizer)
        owned.owners = {}
        assign(owned, stateful)
    for number, (name, parameter) in enumerate(parameters):
        if owned is not None and parameter in owned.owners:
            owned.pop(parameter, None)
            numbered_states[number] = _read_whole(contents.state[name]) if owned.is_mine(parameter) else {}
            continue
        state = _read_state(contents, optimizer, name, parameter)
        if not state:
            continue
        if is_fused:
            optimizer.state[parameter] = state
        else:
            numbered_states[number] = state
    if not is_fused:  # its own loading puts each step count where its kernel wants it
        saved = {"state": numbered_states, "param_groups": _numbered_groups(optimizer)}
        optimizer.load_state_dict(state_dicts.as_own(saved))


def _numbered_groups(optimizer: Optimizer) -> list[Settings]:
    """The groups as ``state_dict`` gives them."""
    numbers = itertools.count()
    return [group | {"params": [next(numbers) for _ in group["params"]]} for group in optimizer.param_groups]


def _read_whole(value: Any) -> Any:
    return pytree.tree_map_only(Stored, lambda stored: stored.whole().clone(), value)  # it may be mapped from the file


def _read_state(contents: Contents, optimizer: Optimizer, name: str, parameter: Tensor) -> dict[str, Any]:
    """Take a parameter's state out of the optimizer, and return the saved one, which reuses its memory."""
    old_state = optimizer.state.pop(parameter, {})
    fused = optimizer if isinstance(optimizer, FusedOptimizer) else None
    state = _state_to_read(contents, optimizer, name, parameter)
    for key, value in state.items():
        if isinstance(value, Stored) and _is_elementwise(value, parameter):
            local = old_state.pop(key, None)
            if local is None:
                local = fused.new_state(parameter, key) if fused else torch.empty_like(parameter)
            state[key] = value.fitted(name, whole_shape(parameter)).read_into(local, layout_of(parameter))
        elif key == "step" and (fused or contents.optimizer in _ADAMS):
            device = parameter.device if fused else None
            state[key] = torch.tensor(float(_read_whole(value)), dtype=torch.float32, device=device)
        else:
            state[key] = _read_whole(value)
    return state


def _is_elementwise(stored: Stored, parameter: Tensor) -> bool:
    return stored.is_flat or stored.is_vocabulary or stored.shape == whole_shape(parameter)


def _state_to_read(contents: Contents, optimizer: Optimizer, name: str, parameter: Tensor) -> dict[str, Any]:
    """The part of a parameter's saved state that this optimizer has a use for."""
    state = dict(contents.state.get(name, {}))
    if contents.optimizer == "ZenFlow" and not isinstance(optimizer, ZenFlow):
        if state.keys() & _ZENFLOW_WINDOW_STATE:
            warnings.warn("autotp: ZenFlow's unfinished window is dropped by this optimizer", stacklevel=6)
        state = {key: state[key] for key in _ADAM_STATE if key in state}
    master = state.pop("master", contents.weights.get(name))
    keeps_master_in_state = isinstance(optimizer, FusedOptimizer) and parameter.dtype != torch.float32
    if state and keeps_master_in_state:
        state["master"] = master
    return state
