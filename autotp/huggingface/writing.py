"""Write an ordinary transformers folder, a tensor at a time."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import json
import os
import re
import tempfile
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autotp.checkpoint import files
from autotp.checkpoint.boxes import Box, extract, owned_boxes
from autotp.checkpoint.model_state import mesh_of, named_tensors
from autotp.checkpoint.stored import Stored
from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.core.mesh import Mesh, shared_errors
from autotp.zero.offload.swap import unmap_pages

from .lazy import Lazy, stored_of


def write_folder(
    path: Path,
    model: Any,
    weights: Mapping[str, Stored],
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    save_original_format: bool = True,
    dtype: torch.dtype | None = None,
) -> None:
    """``model`` gives the names, ties and config; ``weights`` has every tensor under its first name."""
    from huggingface_hub import split_state_dict_into_shards_factory

    tensors, tied, ignored = (
        named_tensors(model),
        model.all_tied_weights_keys,
        transformers_internals.keys_left_unsaved(model),
    )
    firsts = {id(tensors[name]): name for name in weights}
    lazy: dict[str, Any] = {}
    for name, tensor in tensors.items():
        if name not in ignored and not (name in tied and tensors.get(tied[name]) is tensor):
            lazy[name] = Lazy.of(_remembered(weights[firsts[id(tensor)]]))
            lazy[name] = lazy[name].to(dtype) if dtype and lazy[name].is_floating_point() else lazy[name]
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = max((x for x in lazy.values() if x.is_floating_point()), key=Tensor.numel).dtype
    lazy = transformers_internals.in_saved_form(model, lazy) if save_original_format else lazy
    entries = {name: files.Entry(name, x.shape, x.dtype, stored_of(x).whole) for name, x in lazy.items()}
    suffix = f".{variant}" if variant else ""
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern=f"model{suffix}{{suffix}}.safetensors",
        max_shard_size=max_shard_size,
    )
    index = f"model.safetensors.index{suffix}.json"
    with files.blaming("write", path):
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as draft:  # an earlier export stays whole
            for name, members in split.filename_to_tensors.items():
                files.write(Path(draft, name), [entries[member] for member in members], {"format": "pt"})
            if split.is_sharded:
                listing = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
                Path(draft, index).write_text(json.dumps(listing, indent=2) + "\n", encoding="utf-8")
            config.save_pretrained(draft)
            if model.can_generate():
                model.generation_config.save_pretrained(draft)
            written = os.listdir(draft)
            for name in written:
                os.replace(Path(draft, name), path / name)
        for name in set(os.listdir(path)).difference(written):
            if name == index or re.fullmatch(rf"model{re.escape(suffix)}(-\d{{5}}-of-\d{{5}})?\.safetensors", name):
                (path / name).unlink()
    _last.clear()


def write_state_dict(path: Path, model: nn.Module, weights: Mapping[str, Stored], dtype: torch.dtype | None) -> None:
    kinds = {name: dtype if dtype and x.dtype.is_floating_point else x.dtype for name, x in weights.items()}
    draft, tensors = path.with_name(f".{path.name}.partial"), named_tensors(model)
    if path.suffix == ".safetensors":
        files.write(draft, [files.Entry(n, x.shape, kinds[n], x.whole) for n, x in weights.items()], {"format": "pt"})
    else:
        whole = {id(tensors[name]): x.whole().to("cpu", kinds[name], copy=True) for name, x in weights.items()}
        torch.save({name: whole[id(tensor)] for name, tensor in tensors.items()}, draft)
    os.replace(draft, path)


_last: dict[int, Tensor] = {}


def _remembered(stored: Stored) -> Stored:
    """The last tensor is kept, because a fused one is written as many."""

    def read() -> Tensor:
        if id(stored) not in _last:
            _last.clear()
            _last[id(stored)] = stored.whole()
        return _last[id(stored)]

    return Stored.computed(stored.shape, stored.dtype, read)


@contextlib.contextmanager
def on_first_rank(model: nn.Module, call: str) -> Iterator[dict[str, Stored] | None]:
    """On rank 0, the model's whole tensors, each fetched when it is read. The other ranks serve them, and get None."""
    mesh = mesh_of(model)
    mesh.meet(call)
    unique = list({id(x): (name, x) for name, x in reversed(named_tensors(model).items())}.values())[::-1]

    def ask(number: int) -> int:
        message = torch.tensor(number)
        if mesh.size > 1:
            dist.broadcast(message, 0, mesh.world_host)
        return int(message)

    def fetch(number: int) -> Tensor:
        return _collect(unique[ask(number)][1], mesh)

    if mesh.rank:
        while (number := ask(0)) >= 0:
            _collect(unique[number][1], mesh)
        with shared_errors():
            yield None
        return
    with shared_errors():
        try:
            yield {
                name: Stored.computed(layout.shape, x.dtype, functools.partial(fetch, number))
                if (layout := layout_of(x)) and layout.is_split
                else Stored.of(x)
                for number, (name, x) in enumerate(unique)
            }
        finally:
            ask(-1)


def _collect(local: Tensor, mesh: Mesh) -> Tensor:
    """Each rank sends rank 0 the blocks that it owns."""
    layout = layout_of(local)
    assert layout is not None
    whole = files.scratch(() if mesh.rank else layout.shape, local.dtype)
    for rank in [mesh.rank] if mesh.rank else range(mesh.size):
        theirs = dataclasses.replace(layout, mesh=Mesh.seen_by(rank, **mesh.sizes))
        for owned, held, span in owned_boxes(theirs):
            if rank == mesh.rank:
                block = extract(local, owned, held, span).cpu().contiguous()
            else:
                dist.recv(block := files.scratch(owned.shape, local.dtype), rank, mesh.world_host)
            if mesh.rank:
                dist.send(block, 0, mesh.world_host)
            else:
                whole[Box.whole(layout.shape).selector(owned)] = block
    unmap_pages()
    return whole


def replace_save_pretrained(model: nn.Module) -> None:
    for module in model.modules():
        if transformers_internals.is_model_class(type(module)) and hasattr(type(module), "save_pretrained"):
            transformers_internals.require_supported_models()
            vars(module)["save_pretrained"] = types.MethodType(_save_pretrained, module)


def _save_pretrained(model: Any, save_directory: Any, is_main_process: bool = True, **options: Any) -> None:
    """As transformers'. Where weights are split and no ``state_dict`` is given, every rank must call this."""
    is_split = any(layout and layout.is_split for layout in map(layout_of, model.parameters()))
    stock: Callable[..., None] = type(model).save_pretrained
    if options.get("state_dict") is not None or not is_split or transformers_internals.has_loaded_adapter(model):
        return stock(model, save_directory, is_main_process=is_main_process, **options)
    if options.get("push_to_hub"):
        raise UsageError("a sharded model cannot push to the hub while it saves. Save it, and upload the folder")
    known = {key: options[key] for key in ("max_shard_size", "variant", "save_original_format") if key in options}
    with on_first_rank(model, "save_pretrained") as weights:
        if weights is not None:
            write_folder(Path(save_directory), model, weights, **known)
