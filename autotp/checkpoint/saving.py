"""``autotp.save``: each rank writes what it owns into a file of its own, and rank 0 then lists the files."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core import values
from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh, for_background, shared_errors
from autotp.core.options import require_count
from autotp.optim.state import settled_state
from autotp.passes.torch_internals import pytree
from autotp.runtime.context import find_context
from autotp.runtime.parameters.access import full_copy
from autotp.runtime.parameters.whole_tensor import WholeTensor
from autotp.serving import scope

from . import background as in_background
from . import files, folder, model_state, optimizer_state, tensor_files
from .rank_file import RankFile
from .runs import Run, run_of


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    scheduler: Any = None,
    extra: Any = None,
    background: bool = False,
    keep: int | None = None,
    frozen: bool = True,
    overwrite: bool = False,
) -> Future[None]:
    """Write a checkpoint folder. Every rank must call this, with the same path on a shared file system.

    Args:
        extra: Numbers, text, tensors and containers of them, which :func:`load` returns.
        background: Return once the state is copied. ``result()`` of the returned future waits, and raises any error.
        keep: Afterwards, remove all but this many of this run's checkpoints that differ only in their last number.
        frozen: Whether to store parameters that do not train. Without them, loading leaves the model's as they are.
        overwrite: Whether to replace a checkpoint of another run. Otherwise this one is put aside, with an error.
    """
    in_background.wait_for_all()
    target = Path(path).absolute()
    model = model_state.unwrapped(model)
    mesh = model_state.mesh_of(model)
    mesh.meet("autotp.save")
    extra = _with_plain_tensors(extra)
    mesh.require_same("the checkpoint's path", {"it": path})
    with shared_errors():
        context = find_context(model)
        if context:
            context.batch_check.finish()
        _require_valid_keep(keep, target)
        own_values = {"extra": extra, "buffers": model_state.saved_buffers(model)}
        digests = {key: _digest(key, value) for key, value in own_values.items()}
    digests_of_first_rank = json.loads(mesh.text_of_rank_0(json.dumps(digests)))
    data_folder = mesh.text_of_rank_0(folder.new_data_folder_name())
    file = RankFile(mesh.rank)
    owned_state = optimizer_state.add_owned(file, optimizer, model, mesh)
    with shared_errors():
        _collect(file, model, optimizer, owned_state, scheduler, frozen)
        if mesh.rank == 0:
            file.add_value("extra", extra)  # its buffers are among the weights
        for key, value in own_values.items():
            if digests[key] != digests_of_first_rank[key]:
                file.add_value(key, value)
    destination = _Destination(target, run_of(model), keep, overwrite)
    if background:
        file.snapshot()
        return in_background.start(functools.partial(_write, file, destination, data_folder, for_background(mesh)))
    _write(file, destination, data_folder, mesh)
    done: Future[None] = Future()
    done.set_result(None)
    return done


def _with_plain_tensors(extra: Any) -> Any:
    """Such as a moving average, which is held in shards."""
    if not pytree.tree_any_only(WholeTensor, lambda _: True, extra):
        return extra
    with scope.together():
        return pytree.tree_map_only(WholeTensor, lambda tensor: full_copy(tensor).cpu(), extra)


def _require_valid_keep(keep: int | None, target: Path) -> None:
    if keep is None:
        return
    require_count("keep", keep)
    if not re.search(r"\d", target.name):
        raise UsageError(f"keep= needs a number in the checkpoint's name, as in step-100, not {target.name}")


def _digest(key: str, value: Any) -> str:
    """A short text by which ranks see whether they have the same value."""

    def digest_of_tensor(tensor: Tensor) -> str:
        return hashlib.sha256(tensor_files.bytes_of(tensor).data).hexdigest()

    encoded = values.encode(value, key, digest_of_tensor)
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()


def _collect(
    file: RankFile, model: nn.Module, optimizer: Optimizer | None, owned: dict[str, Any], scheduler: Any, frozen: bool
) -> None:
    """Add to this rank's file all but the ``extra`` and the buffers that are its own."""
    mesh = model_state.mesh_of(model)
    state = settled_state(optimizer) if optimizer else {}
    tensors = model_state.named_tensors(model)
    left_out = set() if frozen else _never_trained(tensors, state)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in left_out}
    scaler = model_state.scaler_of(model)
    shared = {
        "weights": _add_weights(file, tensors, mesh),
        "left_out": sorted(left_out),
        "modules": {name: module.get_extra_state() for name, module in model_state.modules_with_extra_state(model)},
        "optimizer": None if optimizer is None else optimizer_state.add_to(file, optimizer, model, mesh, owned),
        "scheduler": None if scheduler is None else scheduler.state_dict(),
        "scaler": None if scaler is None else scaler.state_dict(),
        **_description_for_export(model),
    }
    if mesh.rank == 0:
        file.add_value("shared", shared)
    file.add_value("rng", model_state.random_state())


def _never_trained(tensors: dict[str, Tensor], state: Mapping[Tensor, Any]) -> set[str]:
    """The names of the frozen parameters. One that has optimizer state trained earlier, and does not count."""
    return {
        name
        for name, tensor in tensors.items()
        if isinstance(tensor, nn.Parameter) and not tensor.requires_grad and tensor not in state
    }


def _add_weights(file: RankFile, tensors: dict[str, Tensor], mesh: Mesh) -> dict[str, str]:
    """Add each tensor once, and return for each name the one under which it is stored."""
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in first_names:
            first_names[id(tensor)] = name
            file.add_tensor(f"weights/{name}", tensor, model_state.layout_on(mesh, tensor))
    return {name: first_names[id(tensor)] for name, tensor in tensors.items()}


def _description_for_export(model: nn.Module) -> dict[str, Any]:
    """What ``autotp export`` needs to build a transformers model again."""
    description: dict[str, Any] = {"model": type(model).__name__}
    adapted: Any = model
    if hasattr(model, "get_base_model") and len(getattr(model, "peft_config", ())) == 1:
        [settings] = adapted.peft_config.values()
        plain = json.dumps(settings.to_dict(), default=lambda value: sorted(value) if isinstance(value, set) else None)
        description |= {"adapter": json.loads(plain), "base_model": type(adapted.get_base_model()).__name__}
    for key in ("config", "generation_config"):
        config: Any = getattr(model, key, None)
        if hasattr(config, "to_json_string"):
            description[key] = config.to_json_string()
    description["origin"] = str(getattr(model, "name_or_path", ""))
    return description


def require_shared_folder(path: Path, mesh: Mesh) -> None:
    """Before a run: raise unless all ranks can write there and see the same folder. Every rank must call this."""
    probe = path / mesh.text_of_rank_0(f".probe-{secrets.token_hex(8)}")

    def require_probe() -> None:
        if not probe.exists():
            raise UsageError(f"{path} is another folder here than on rank 0. Checkpoints need one that all hosts share")

    with shared_errors(mesh), files.blaming("write to", path):
        path.mkdir(parents=True, exist_ok=True)
        own = probe.with_name(f"{probe.name}-{mesh.rank}")
        own.write_bytes(b"")
        own.unlink()
        if mesh.rank == 0:
            probe.write_bytes(b"")
    try:
        with shared_errors(mesh):
            files.soon(require_probe, path)
    finally:
        if mesh.rank == 0:
            probe.unlink()


def _file_name(data_folder: str, rank: int) -> str:
    return f"{data_folder}/rank-{rank}.safetensors"


class _Destination(NamedTuple):
    path: Path
    run: Run
    keep: int | None
    overwrites: bool

    def is_taken(self) -> bool:
        """Whether another run's checkpoint is there. One with a damaged manifest is lost already."""
        try:
            return not self.overwrites and folder.has_manifest(self.path) and not self.run.owns(self.path)
        except UsageError as error:
            return isinstance(error, folder.NewerFormat)


def _write(file: RankFile, wanted: _Destination, data_folder: str, mesh: Mesh) -> None:
    """If the place is another run's, the work since the last save is not lost either."""
    with shared_errors(mesh), files.blaming("write", wanted.path):
        is_taken = mesh.rank == 0 and wanted.is_taken()
    other_folder = mesh.text_of_rank_0(f"run-{wanted.run.name_at(wanted.path)}" if is_taken else "")
    if not other_folder:
        return _write_files(file, wanted, data_folder, mesh)
    aside = wanted.path.parent / other_folder / wanted.path.name
    try:
        _write_files(file, wanted._replace(path=aside, keep=None), data_folder, mesh)
        outcome = f"so this one was saved as {aside}"
    except UsageError as error:
        outcome = f"and this one could not be put aside ({error})"
    raise UsageError(
        f"{wanted.path} holds a checkpoint of another run, {outcome}. "
        "Save under another name, load that checkpoint to go on with its run, or pass overwrite=True to autotp.save"
    )


def _write_files(file: RankFile, destination: _Destination, data_folder: str, mesh: Mesh) -> None:
    """Write this rank's file. Once every rank has, rank 0 makes them the checkpoint."""
    target, run, keep, _ = destination
    try:
        with shared_errors(mesh), files.blaming("write", target):
            (target / data_folder).mkdir(parents=True, exist_ok=True)
            began_at = folder.begin(target, data_folder) if mesh.rank == 0 else 0
            written = file.write(target, _file_name(data_folder, mesh.rank))
    except UsageError:
        shutil.rmtree(target / data_folder, ignore_errors=True)
        raise
    all_written = mesh.exchange(f"{written.bytes} {written.header_sha256}")
    with shared_errors(mesh), files.blaming("write", target):
        if mesh.rank == 0:
            listed = [
                folder.ListedFile(name=_file_name(data_folder, rank), bytes=int(size), header_sha256=digest)
                for rank, (size, digest) in enumerate(map(str.split, all_written))
            ]
            fields = mesh.sizes | {"run": run.name_at(target)}
            manifest = folder.Manifest.model_validate({"saved_at": time.time_ns(), "files": listed} | fields)
            if destination.is_taken():
                raise UsageError(f"another run has saved {target} meanwhile. Give each run a folder of its own")
            folder.commit(target, manifest)
            folder.clear_killed_saves(target, began_at)
            if keep:
                folder.keep_last(target, keep, run.owns)
