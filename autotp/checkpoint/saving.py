"""``autotp.save``."""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import shutil
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import Layout, layout_of
from autotp.core.mesh import Mesh, for_background, shared_errors
from autotp.core.options import require_count
from autotp.passes.placement import WHOLE
from autotp.runtime.access import is_elementwise, settled_state
from autotp.runtime.context import find_context

from . import files, folder, model_state, values
from .rank_file import RankFile

_writer = ThreadPoolExecutor(1)  # Python waits for it before it exits
_running: list[Future[None]] = []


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
) -> Future[None]:
    """Write a checkpoint folder. Every rank must call this, with the same path on a shared file system.

    Args:
        extra: Numbers, text, tensors and containers of them, which :func:`load` returns.
        background: Return once the state is copied. ``result()`` of the returned future waits, and raises any error.
        keep: Afterwards, remove all but this many of the checkpoints whose names differ only in their last number.
        frozen: Whether to store parameters that do not train. Without them, loading leaves the model's as they are.
    """
    wait_for_background()
    target, model = Path(path).absolute(), model_state.unwrapped(model)
    mesh = model_state.mesh_of(model)
    mesh.meet("autotp.save")
    mesh.require_same("the checkpoint's path", {"it": path})
    with shared_errors():
        if context := find_context(model):
            context.batch_check.finish()
        if keep is not None:
            require_count("keep", keep)
            if not re.search(r"\d", target.name):
                raise UsageError(f"keep= needs a number in the checkpoint's name, as in step-100, not {target.name}")
        own = {"extra": extra, "buffers": _buffers(model)}
        digests = json.dumps([_digest(key, value) for key, value in own.items()])
    first = json.loads(mesh.exchange(digests)[0])
    data = mesh.exchange(f"data-{secrets.token_hex(8)}")[0]
    with shared_errors():
        file = _collect(model, optimizer, scheduler, mesh, frozen)
        for (key, value), mine, theirs in zip(own.items(), json.loads(digests), first, strict=True):
            if mine != theirs or (mesh.rank == 0 and key == "extra"):
                file.add_value(key, value)
    if not background:
        _write(file, target, data, keep, mesh)
        done: Future[None] = Future()
        done.set_result(None)
        return done
    file.snapshot()
    _running.append(_writer.submit(_write, file, target, data, keep, for_background(mesh)))
    _running[-1].add_done_callback(_report)
    return _running[-1]


def wait_for_background() -> None:
    """Raises the error of a save that failed in the background."""
    while _running:
        _running.pop().result()


def _report(finished: Future[None]) -> None:
    if finished.exception():
        print(f"autotp: a save in the background failed: {finished.exception()}", file=sys.stderr, flush=True)


def _buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: x for name, x in model_state.named_tensors(model).items() if not isinstance(x, nn.Parameter)}


def _digest(key: str, value: Any) -> str:
    encoded = values.encode(value, key, lambda x: hashlib.sha256(files.raw(x)).hexdigest())
    return hashlib.sha256(json.dumps(encoded).encode()).hexdigest()


def _collect(model: nn.Module, optimizer: Optimizer | None, scheduler: Any, mesh: Mesh, frozen: bool) -> RankFile:
    file, firsts = RankFile(mesh.rank), {}

    def layout(tensor: Tensor) -> Layout:
        return layout_of(tensor) or Layout("", tuple(tensor.shape), WHOLE, mesh)

    state = settled_state(optimizer) if optimizer else {}
    tensors = model_state.named_tensors(model)
    idle = {name for name, x in tensors.items() if isinstance(x, nn.Parameter) and not (x.requires_grad or x in state)}
    left_out = set() if frozen else idle
    tensors = {name: x for name, x in tensors.items() if name not in left_out}
    for name, tensor in tensors.items():
        if id(tensor) not in firsts:
            firsts[id(tensor)] = name
            file.add_tensor(f"weights/{name}", tensor, layout(tensor))
    scaler = model_state.scaler_of(model)
    shared: dict[str, Any] = {
        "weights": {name: firsts[id(tensor)] for name, tensor in tensors.items()},
        "left_out": sorted(left_out),
        "modules": {name: module.get_extra_state() for name, module in model_state.with_extra_state(model)},
        "optimizer": None,
        "scheduler": None if scheduler is None else scheduler.state_dict(),
        "scaler": scaler and scaler.state_dict(),
        "model": type(model).__name__,
    }
    for key in ("config", "generation_config"):
        if hasattr(config := getattr(model, key, None), "to_json_string"):
            shared[key] = config.to_json_string()  # type: ignore[union-attr]
    shared["origin"] = str(getattr(model, "name_or_path", ""))
    if optimizer is not None:
        groups, plain, elementwise = model_state.group_names(optimizer, model), {}, {}
        for name, parameter in (item for group in groups for item in group.items() if state.get(item[1])):
            own = state[parameter]
            elementwise[name] = [key for key, value in own.items() if is_elementwise(key, value, parameter)]
            plain[name] = {key: _small(value) for key, value in own.items() if key not in elementwise[name]}
            for key in elementwise[name]:
                file.add_tensor(f"state/{key}/{name}", own[key], layout(parameter))
        shared["optimizer"] = {
            "class": type(optimizer).__name__,
            "groups": [
                group | {"params": list(names)} for group, names in zip(optimizer.param_groups, groups, strict=True)
            ],
            "state": plain,
            "elementwise": elementwise,
        }
    if mesh.rank == 0:
        file.add_value("shared", shared)
    file.add_value("rng", model_state.random_state())
    return file


def _small(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value


def _write(file: RankFile, target: Path, data: str, keep: int | None, mesh: Mesh) -> None:
    try:
        with shared_errors(mesh), files.blaming("write", target):
            (target / data).mkdir(parents=True, exist_ok=True)
            written = file.write(target, f"{data}/rank-{mesh.rank}.safetensors")
    except UsageError:
        shutil.rmtree(target / data, ignore_errors=True)
        raise
    listed = [folder.File.model_validate_json(text) for text in mesh.exchange(written.model_dump_json())]
    with shared_errors(mesh), files.blaming("write", target):
        if mesh.rank == 0:
            topology = mesh.topology
            folder.commit(
                target, folder.Manifest(saved_at=time.time_ns(), tp=topology.tp, dp=topology.dp, files=listed)
            )
            if keep:
                folder.keep_last(target, keep)
