"""Find a checkpoint, and restore a model and its optimizer from it."""

from __future__ import annotations

import contextlib
import os
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import face_of, layout_of
from autotp.core.mesh import Mesh, shared_errors
from autotp.optim.state import settled_state
from autotp.runtime.context import context_of, coordinator_of
from autotp.runtime.parameters.whole_parameter import follow_shard
from autotp.serving import changes
from autotp.serving.history import UPDATES

from . import background, files, folder, model_state, optimizer_state, rank_file
from .deepspeed import reading as deepspeed
from .runs import run_of
from .stored import Contents, Stored

_POINTERS = ("latest", "latest_universal")  # files that name a checkpoint beside them, as DeepSpeed's do
_MAX_POINTER_LENGTH = 4096


def find(path: Path) -> Path:
    """The checkpoint that a path means: itself, the one that its ``latest`` file names, or the newest one in it.

    A ``latest`` file is out of date once a checkpoint has been saved after it.
    """
    with files.blaming("read", path):
        names = os.listdir(path)
        if is_checkpoint(path):
            return path
        pointers = [name for name in _POINTERS if name in names]
        for pointer in pointers:
            with (path / pointer).open(encoding="utf-8-sig") as file:
                target = path / file.read(_MAX_POINTER_LENGTH).strip()
            is_stale = folder.last_save_in(path) > (path / pointer).stat().st_mtime_ns
            if not is_stale and (target.is_dir() or pointer == pointers[-1]):
                return target
        inside = folder.checkpoints_in(path)
        return inside[-1] if inside else path


def is_checkpoint(path: Path) -> bool:
    return folder.has_manifest(path) or deepspeed.is_checkpoint(path)


def open_checkpoint(path: Path) -> Contents:
    """Open the checkpoint, autotp's or DeepSpeed's, that a path means."""
    return open_found(find(path))


def open_found(path: Path, mesh: Mesh | None = None, checks_all: bool = True) -> Contents:
    """Open a folder that :func:`find` returned. The ranks of a ``mesh`` share the work of checking all its files."""
    if folder.has_manifest(path):
        return rank_file.read(path, mesh, checks_all)
    with files.blaming("read", path):
        if deepspeed.is_checkpoint(path):
            return deepspeed.read(path)
    raise UsageError(f"{path} holds no complete checkpoint: it has no {folder.MANIFEST}, and none of DeepSpeed's files")


def wait_until_visible(path: Path, mesh: Mesh) -> None:
    """Wait until this rank finds the same one of autotp's checkpoints as rank 0 does. Every rank must call this."""

    def saved_at() -> str:
        with contextlib.suppress(UsageError), warnings.catch_warnings(action="ignore"):  # opening it says them
            return str(folder.read_manifest(find(path)).saved_at)
        return ""

    def require_same() -> None:
        if saved_at() != expected:
            raise UsageError(f"{path} does not hold the checkpoint here that it holds for rank 0. Do hosts share it?")

    if mesh.size > 1:
        expected = mesh.text_of_rank_0(saved_at() if mesh.rank == 0 else "")
        with shared_errors(mesh):
            if expected and mesh.rank > 0:
                files.soon(require_same, path)


def restore(
    path: str | os.PathLike[str],
    open_contents: Callable[[Path, nn.Module], Contents],
    model: nn.Module,
    optimizer: Optimizer | None,
    scheduler: Any,
    strict: bool,
) -> Any:
    """Do the work of ``autotp.load``. ``open_contents`` is called once earlier saves have ended on all ranks.

    Every rank first checks that the contents fit and reads what it needs. Only then does any of them change something.
    """
    background.wait_for_all()
    model = model_state.unwrapped(model)
    mesh = model_state.mesh_of(model)
    mesh.meet("autotp.load")
    wait_until_visible(Path(path), mesh)
    with shared_errors():
        contents = open_contents(Path(path), model)
        try:
            weights = match_weights(contents.weights, model, strict, contents.values.get("left_out", ()))
            settings = optimizer_state.match_groups(contents, optimizer, model) if optimizer else []
            if scheduler is not None and contents.values.get("scheduler") is None:
                raise UsageError("it was saved without a scheduler")
            _verify_weights(contents, weights, model)
            if optimizer:
                optimizer_state.verify(contents, optimizer, model)
        except UsageError as error:
            raise UsageError(f"cannot load {path}: {error}") from None
        own_values = contents.of_rank(mesh.topology)
    with shared_errors(), torch.no_grad(), contextlib.ExitStack() as updates:
        for context in filter(None, dict.fromkeys(map(context_of, model.modules()))):
            updates.enter_context(changes.changing(context.history, UPDATES, waits=True))
        if optimizer is not None:
            settled_state(optimizer)  # its work in the background would overwrite what is loaded
        _load_weights(contents, weights, model, own_values.get("buffers", {}))
        _load_extra_states(contents.values.get("modules", {}), model)
        if optimizer is not None:
            optimizer_state.load(contents, settings, optimizer, model)
            scaler = model_state.scaler_of(model)
            if scaler and contents.values.get("scaler"):
                scaler.load_state_dict(contents.values["scaler"])
            if "rng" in own_values:
                model_state.set_random_state(own_values["rng"])
        if scheduler is not None:
            scheduler.load_state_dict(contents.values["scheduler"])
        is_whole_run = optimizer is not None or contents.optimizer is None  # or its weights begin another
        if contents.path and is_whole_run:
            run_of(model).resume(contents.path)
    return own_values.get("extra")


def match_weights(
    saved: Mapping[str, Stored], model: nn.Module, strict: bool, left_out: Collection[str] = ()
) -> dict[str, Stored]:
    """What to read into each of the model's tensors, under its first name."""
    tensors = model_state.named_tensors(model)
    unknown = saved.keys() - tensors.keys() - dict(model.named_buffers()).keys()
    if strict and unknown:
        raise UsageError(f"it was saved from another model: this one has no {min(unknown)}")
    matched = {}
    for first, names in model_state.names_by_first_name(tensors).items():
        saved_names = [name for name in names if name in saved]
        if saved_names:
            matched[first] = saved[saved_names[0]].fitted(first, model_state.whole_shape(tensors[first]))
            _require_tied(saved, saved_names)
        elif strict and first not in left_out:
            raise UsageError(f"it was saved from another model: it has no {first}")
    return matched


def _require_tied(saved: Mapping[str, Stored], names: list[str]) -> None:
    """These names are one tensor in the model, so what was saved under them must be equal."""
    first, *others = names
    for name in others:
        if saved[name] is not saved[first] and not saved[name].whole().equal(saved[first].whole()):
            raise UsageError(f"{first} and {name} differ in it, and are tied in this model")


def _verify_weights(contents: Contents, weights: Mapping[str, Stored], model: nn.Module) -> None:
    tensors = model_state.named_tensors(model)
    for name, stored in weights.items():
        if tensors[name].is_meta:
            raise UsageError(f"{name} is on the meta device. Call autotp.compile first")
        if not contents.is_verified:
            for each in filter(None, (stored, contents.state.get(name, {}).get("master"))):
                each.fitted(name, stored.shape).verify(layout_of(tensors[name]))


def _load_weights(
    contents: Contents, weights: Mapping[str, Stored], model: nn.Module, own_buffers: Mapping[str, Tensor]
) -> None:
    tensors = model_state.named_tensors(model)
    for name, stored in weights.items():
        tensor = tensors[name]
        state = contents.state.get(name, {})
        if state and _lacks_master(tensor):
            tensor.data = tensor.data.float()  # it was frozen after it had trained, and keeps its master
            follow_shard(face_of(tensor))
        if name in own_buffers:
            stored = Stored.of(own_buffers[name])
        elif tensor.dtype == torch.float32:
            stored = state.get("master", stored)
        stored.read_into(tensor, layout_of(tensor))


def _lacks_master(tensor: Tensor) -> bool:
    """In mixed precision, a frozen parameter is kept only in the 16-bit compute type."""
    coordinator = coordinator_of(tensor)
    return coordinator is not None and coordinator.precision.is_mixed and tensor.itemsize == 2


def _load_extra_states(saved: Mapping[str, Any], model: nn.Module) -> None:
    for name, module in model_state.modules_with_extra_state(model):
        if name in saved:
            module.set_extra_state(saved[name])
