"""Write an ordinary transformers folder, a tensor at a time. transformers' own saver needs all of them in memory."""

from __future__ import annotations

import copy
import json
import os
import re
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from autotp.checkpoint import files, tensor_files
from autotp.checkpoint.model_state import mesh_of, named_tensors
from autotp.checkpoint.stored import Stored
from autotp.checkpoint.tensor_files import TensorToWrite
from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.ops.quantized.linear import require_unquantized
from autotp.runtime.parameters.whole_tensor import WholeTensor

from .gathering import whole_tensors, write_once
from .lazy import Lazy, stored_of

_METADATA = {"format": "pt"}
_FOLDER_OPTIONS = ("max_shard_size", "variant", "save_original_format")  # those of save_pretrained that have an effect


def write_folder(
    path: Path,
    model: Any,
    weights: Mapping[str, Stored],
    max_shard_size: int | str = "50GB",
    variant: str | None = None,
    save_original_format: bool = True,
    dtype: torch.dtype | None = None,
) -> None:
    """Write weights and configs. ``model`` gives names, ties and configs; ``weights`` has each tensor's first name."""
    last_read = _LastRead()
    remembered = {name: last_read.remembering(stored) for name, stored in weights.items()}
    tensors = _tensors_to_save(model, remembered, dtype)
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    floating = [tensor for tensor in tensors.values() if tensor.is_floating_point()]
    config.dtype = max(floating, key=Tensor.numel).dtype
    if save_original_format:
        tensors = transformers_internals.in_saved_form(model, tensors)
    entries = {
        name: TensorToWrite(name, each.shape, each.dtype, stored_of(each).whole) for name, each in tensors.items()
    }
    infix = f".{variant}" if variant else ""
    with files.blaming("write", path):
        with files.drafting(path) as draft:
            _write_weight_files(draft, entries, infix, max_shard_size)
            config.save_pretrained(draft)
            if model.can_generate():
                model.generation_config.save_pretrained(draft)
            written = os.listdir(draft)
        _remove_earlier_weight_files(path, infix, but=written)
    last_read.forget()


def _tensors_to_save(model: Any, weights: Mapping[str, Stored], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Lazy tensors under the names that transformers would save: a weight that it ties again is left out."""
    tensors = named_tensors(model)
    tied_to = model.all_tied_weights_keys
    unsaved = transformers_internals.keys_left_unsaved(model)
    stored_by_id = {id(tensors[name]): stored for name, stored in weights.items()}
    to_save: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
        is_tied = name in tied_to and tensors.get(tied_to[name]) is tensor
        if is_tied or name in unsaved:
            continue
        lazy = Lazy.of(stored_by_id[id(tensor)])
        to_save[name] = lazy.to(dtype) if dtype and lazy.is_floating_point() else lazy
    return to_save


class _LastRead:
    """Keeps the last tensor that was read, because a fused one is written as many."""

    def __init__(self) -> None:
        self._whole_by_id: dict[int, Tensor] = {}

    def remembering(self, stored: Stored) -> Stored:
        def read() -> Tensor:
            if id(stored) not in self._whole_by_id:
                self._whole_by_id.clear()  # first, so that two are never held
                self._whole_by_id[id(stored)] = stored.whole()
            return self._whole_by_id[id(stored)]

        return Stored.computed(stored.shape, stored.dtype, read)

    def forget(self) -> None:
        self._whole_by_id.clear()


def _index_name(infix: str) -> str:
    return f"model.safetensors.index{infix}.json"


def _write_weight_files(folder: Path, entries: dict[str, TensorToWrite], infix: str, max_shard_size: int | str) -> None:
    from huggingface_hub import split_state_dict_into_shards_factory  # as late as transformers, which brings it

    division = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern=f"model{infix}{{suffix}}.safetensors",
        max_shard_size=max_shard_size,
    )
    for file_name, names in division.filename_to_tensors.items():
        tensor_files.write(folder / file_name, [entries[name] for name in names], _METADATA)
    if division.is_sharded:
        index = {"metadata": division.metadata, "weight_map": division.tensor_to_filename}
        (folder / _index_name(infix)).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _remove_earlier_weight_files(folder: Path, infix: str, but: list[str]) -> None:
    weight_file = re.compile(rf"model{re.escape(infix)}(-\d{{5}}-of-\d{{5}})?\.safetensors")
    for name in set(os.listdir(folder)).difference(but):
        if name == _index_name(infix) or weight_file.fullmatch(name):
            (folder / name).unlink()


def write_state_dict(path: Path, model: nn.Module, weights: Mapping[str, Stored], dtype: torch.dtype | None) -> None:
    """Write the weights into one file: safetensors if it is so named, and otherwise as ``torch.save`` does."""
    entries = []
    for name, stored in weights.items():
        saved_type = dtype if dtype and stored.dtype.is_floating_point else stored.dtype
        entries.append(TensorToWrite(name, stored.shape, saved_type, stored.whole))
    draft = files.draft_of(path)
    if path.suffix == ".safetensors":
        tensor_files.write(draft, entries, _METADATA)
    else:
        tensors = named_tensors(model)
        whole_by_id = {id(tensors[entry.name]): entry.make().to("cpu", entry.dtype, copy=True) for entry in entries}
        torch.save({name: whole_by_id[id(tensor)] for name, tensor in tensors.items()}, draft)
    files.move(draft, path)


def replace_save_pretrained(model: nn.Module) -> None:
    """Give each transformers model inside ``model`` a ``save_pretrained`` that knows of shards."""
    for module in model.modules():
        if transformers_internals.is_model_class(type(module)) and hasattr(type(module), "save_pretrained"):
            transformers_internals.require_supported_models()
            vars(module)["save_pretrained"] = types.MethodType(_save_pretrained, module)


def _save_pretrained(model: Any, save_directory: Any, is_main_process: bool = True, **options: Any) -> None:
    """As transformers'. All ranks may call it, or any one alone."""
    if not transformers_internals.has_loaded_adapter(model):
        require_unquantized(model, "save_pretrained of the base model")
    is_split = any(layout and layout.is_split for layout in map(layout_of, model.parameters()))
    stock: Callable[..., None] = type(model).save_pretrained
    if mesh_of(model).size == 1 and not is_split:
        return stock(model, save_directory, is_main_process=is_main_process, **options)

    def write() -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)  # transformers would only log that it is a file
        needs_stock = transformers_internals.has_loaded_adapter(model) or (options.get("push_to_hub") and not is_split)
        if needs_stock or not _is_own_state(model, options.get("state_dict")):
            stock(model, save_directory, **options)
        elif options.get("push_to_hub"):
            raise UsageError("a sharded model cannot push to the hub while it saves. Save it, and upload the folder")
        else:
            folder_options = {key: options[key] for key in _FOLDER_OPTIONS if key in options}
            write_folder(Path(save_directory), model, whole_tensors(model), **folder_options)

    write_once(model, save_directory, write, is_main_process)


def _is_own_state(model: nn.Module, given: Mapping[str, Any] | None) -> bool:
    """Scripts for Accelerate pass the model's own ``state_dict``, which transformers would hold whole."""
    if given is None:
        return True
    own = model.state_dict()

    def is_same(first: Any, second: Any) -> bool:
        if isinstance(first, WholeTensor) or isinstance(second, WholeTensor):
            return getattr(first, "memory", 0) is getattr(second, "memory", 1) and first.is_all and second.is_all
        return isinstance(first, Tensor) and isinstance(second, Tensor) and first.is_set_to(second)

    return given.keys() == own.keys() and all(is_same(given[name], own[name]) for name in own)
