"""Find a checkpoint, and restore a model and its optimizer from it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.mesh import shared_errors
from autotp.optim.optimizers import FusedOptimizer
from autotp.optim.zenflow import ZenFlow
from autotp.runtime.access import settled_state
from autotp.runtime.context import runtime_of

from . import files, folder, model_state, rank_file
from .deepspeed import reading as deepspeed
from .saving import wait_for_background
from .stored import Contents, Stored

_ADAMS = {"Adam", "AdamW", "ZenFlow"}  # their moments mean the same
_OF_THE_MACHINE = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
_OF_SCHEDULERS = ("initial_lr", "max_lr", "min_lr", "max_momentum", "base_momentum", "swa_lr")


def find(path: Path) -> Path:
    """The checkpoint that a path means: itself, the one that its ``latest`` file names, or the newest one in it."""
    with files.blaming("read", path):
        names = os.listdir(path)
        if folder.MANIFEST in names or deepspeed.is_checkpoint(path):
            return path
        for pointer in (name for name in ("latest", "latest_universal") if name in names):
            with (path / pointer).open(encoding="utf-8-sig") as file:
                tagged = path / file.read(4096).strip()
            if tagged.is_dir() or (pointer == "latest") != ("latest_universal" in names):
                return tagged
        return [path, *folder.checkpoints_in(path)][-1]


def is_checkpoint(path: Path) -> bool:
    return (path / folder.MANIFEST).exists() or deepspeed.is_checkpoint(path)


def open_checkpoint(path: Path) -> Contents:
    path = find(path)
    if (path / folder.MANIFEST).exists():
        return rank_file.read(path)
    with files.blaming("read", path):
        if deepspeed.is_checkpoint(path):
            return deepspeed.read(path)
    raise UsageError(f"{path} holds no complete checkpoint: it has no {folder.MANIFEST}, and none of DeepSpeed's files")


def restore(
    path: str | os.PathLike[str],
    open_contents: Callable[[Path, nn.Module], Contents],
    model: nn.Module,
    optimizer: Optimizer | None,
    scheduler: Any,
    strict: bool,
) -> Any:
    """Do the work of ``autotp.load``. ``open_contents`` is called once earlier saves have ended on all ranks."""
    wait_for_background()
    model = model_state.unwrapped(model)
    mesh = model_state.mesh_of(model)
    mesh.meet("autotp.load")
    with shared_errors():
        contents = open_contents(Path(path), model)
        try:
            weights = match_weights(contents.weights, model, strict, contents.values.get("left_out", ()))
            groups = _match_groups(contents, optimizer, model) if optimizer else []
            if scheduler is not None and contents.values.get("scheduler") is None:
                raise UsageError("it was saved without a scheduler")
        except UsageError as error:
            raise UsageError(f"cannot load {path}: {error}") from None
        own = contents.of_rank(mesh.topology)
    with shared_errors(), torch.no_grad():
        if optimizer is not None:
            settled_state(optimizer)
        _load_weights(contents, weights, model, own.get("buffers", {}))
        if optimizer is not None:
            _load_optimizer(contents, groups, optimizer, model)
            if (scaler := model_state.scaler_of(model)) and contents.values.get("scaler"):
                scaler.load_state_dict(contents.values["scaler"])
            if "rng" in own:
                model_state.set_random_state(own["rng"])
        if scheduler is not None:
            scheduler.load_state_dict(contents.values["scheduler"])
    return own.get("extra")


def _whole_shape(tensor: Tensor) -> tuple[int, ...]:
    layout = layout_of(tensor)
    return layout.shape if layout else tuple(tensor.shape)


def match_weights(
    saved: Mapping[str, Stored], model: nn.Module, strict: bool, left_out: Collection[str] = ()
) -> dict[str, Stored]:
    """What to read into each of the model's tensors, under its first name."""
    tensors, names = model_state.named_tensors(model), dict[int, list[str]]()
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    if strict and (others := saved.keys() - tensors.keys() - dict(model.named_buffers()).keys()):
        raise UsageError(f"it was saved from another model: this one has no {min(others)}")
    matched = {}
    for first, *aliases in names.values():
        found = [name for name in (first, *aliases) if name in saved]
        if found:
            matched[first] = saved[found[0]].fitted(first, _whole_shape(tensors[first]))
        elif strict and first not in left_out:
            raise UsageError(f"it was saved from another model: it has no {first}")
        for name in (name for name in found if saved[name] is not saved[found[0]]):
            if not saved[name].whole().equal(saved[found[0]].whole()):
                raise UsageError(f"{found[0]} and {name} differ in it, and are tied in this model")
    return matched


def _load_weights(contents: Contents, weights: Mapping[str, Stored], model: Any, buffers: Mapping[str, Tensor]) -> None:
    tensors = model_state.named_tensors(model)
    for name, stored in weights.items():
        tensor, state = tensors[name], contents.state.get(name, {})
        if tensor.is_meta:
            raise UsageError(f"{name} is on the meta device. Call autotp.compile first")
        if state and (runtime := runtime_of(tensor)) and runtime.precision.is_mixed and tensor.itemsize == 2:
            tensor.data = tensor.data.float()  # it was frozen after it had trained, and keeps its master
        if tensor.dtype == torch.float32:
            stored = state.get("master", stored)
        (Stored.of(buffers[name]) if name in buffers else stored).read_into(tensor, layout_of(tensor))
    for name, module in model_state.with_extra_state(model):
        if name in contents.values.get("modules", {}):
            module.set_extra_state(contents.values["modules"][name])


def _match_groups(contents: Contents, optimizer: Optimizer, model: nn.Module) -> list[dict[str, Any]]:
    """The saved settings for each of the optimizer's groups. Groups are recognised by their parameters."""
    ours, theirs = type(optimizer).__name__, contents.optimizer
    if theirs is None:
        raise UsageError("it holds no optimizer state. Leave the optimizer out to load the weights alone")
    if ours != theirs and not (theirs in _ADAMS and _ADAMS & {cls.__name__ for cls in type(optimizer).__mro__}):
        raise UsageError(f"it holds the state of {theirs}, not of {ours}")
    home = {name: number for number, group in enumerate(contents.groups) for name in group["params"]}
    matched: list[dict[str, Any]] = []
    for group, names in zip(optimizer.param_groups, model_state.group_names(optimizer, model), strict=True):
        sources = {home[name]: name for name in names if name in home}
        if not names and len(matched) < len(contents.groups):  # an empty group goes by its position
            sources = {len(matched): ""}
        found = [
            {key: x for key, x in saved.items() if key not in _OF_THE_MACHINE and (ours == theirs or key in known)}
            for saved, known in ((contents.groups[number], {*group, *_OF_SCHEDULERS}) for number in sources)
        ]
        if len(set(map(repr, found))) > 1:
            raise UsageError(f"{' and '.join(sources.values())} share a group here, and have different settings in it")
        matched.append(found[0] if found else {})
    return matched


def _load_optimizer(contents: Contents, settings: list[dict[str, Any]], optimizer: Optimizer, model: nn.Module) -> None:
    for group, saved in zip(optimizer.param_groups, settings, strict=True):
        group.update(saved | ({"betas": tuple(saved["betas"])} if "betas" in saved else {}))
    fused, states = optimizer if isinstance(optimizer, FusedOptimizer) else None, {}
    parameters = [item for group in model_state.group_names(optimizer, model) for item in group.items()]
    for number, (name, parameter) in enumerate(parameters):
        old, saved = optimizer.state.pop(parameter, {}), dict(contents.state.get(name, {}))
        if contents.optimizer == "ZenFlow" and not isinstance(optimizer, ZenFlow):
            if saved.keys() & {"pending", "change"}:
                warnings.warn("autotp: ZenFlow's unfinished window is dropped by this optimizer", stacklevel=3)
            saved = {key: saved[key] for key in ("step", "exp_avg", "exp_avg_sq") if key in saved}
        master = saved.pop("master", contents.weights.get(name))
        if saved and fused and parameter.dtype != torch.float32:
            saved["master"] = master
        for key, value in saved.items():
            if isinstance(value, Stored):
                local = old.pop(key, None)
                if local is None:
                    local = fused.new_state(parameter, key) if fused else torch.empty_like(parameter)
                saved[key] = value.fitted(name, _whole_shape(parameter)).read_into(local, layout_of(parameter))
            elif key == "step" and (fused or contents.optimizer in _ADAMS):
                saved[key] = torch.tensor(float(value), dtype=torch.float32, device=parameter.device if fused else None)
        if saved and fused:
            optimizer.state[parameter] = saved
        elif saved:
            states[number] = saved
    if not fused:  # its own loading puts each step count where its kernel wants it
        optimizer.load_state_dict({"state": states, "param_groups": optimizer.state_dict()["param_groups"]})
