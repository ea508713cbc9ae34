"""Find a transformers model's config, class and weight files, by name or folder. Code in it is never run.

transformers is imported at its first use, for the reasons given in core/transformers_internals.py.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from autotp.checkpoint import files, tensor_files
from autotp.checkpoint.boxes import Box
from autotp.checkpoint.stored import Stored
from autotp.core import transformers_internals
from autotp.core.errors import UsageError, first_line

Name = str | os.PathLike[str]  # of a model on the hub, or of a folder
_PART_ELEMENTS = 2**20  # a rank reads all of each part that reaches into its shard
_MOST_SAMPLED, _SAMPLE = 256, 2**16  # tensors, and elements of each
_WEIGHT_FILES = {True: "model.safetensors", False: "pytorch_model.bin"}  # by whether they are safetensors
_SEQUENCE_TO_SEQUENCE_HEADS = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ")
_HEADS = ("MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")


@contextmanager
def loading(what: str, name: Name) -> Iterator[None]:
    """Turn any error into one that names the model."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # the hub, JSON, safetensors and config validation each raise their own kinds
        raise UsageError(f"cannot load the {what} of {os.fspath(name)!r}: {first_line(error)}") from error


def load_config(name: Name, **options: Any) -> Any:
    import transformers

    with loading("config", name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)


def class_named(name: str | None) -> Any:
    """One of transformers' model classes, or ``None``."""
    import transformers

    cls = getattr(transformers, name or "", None)
    return cls if transformers_internals.is_model_class(cls) else None


def model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the first head that its architecture has."""
    import transformers

    for name in config.architectures or ():
        if cls := class_named(name):
            return cls
    heads = _SEQUENCE_TO_SEQUENCE_HEADS + _HEADS if config.is_encoder_decoder else _HEADS
    for head in heads:
        classes = getattr(transformers, f"MODEL_FOR_{head}_MAPPING")
        if type(config) in classes:
            found = classes[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"transformers has no model with a head for {config.model_type!r}")


def empty_model(config: Any, cls: Any = None) -> Any:
    """The model on the meta device."""
    cls = cls or model_class(config)
    with torch.device("meta"):
        return cls(config)


def weights(
    name: Name, variant: str | None = None, use_safetensors: bool | None = None, **hub_options: Any
) -> dict[str, Stored]:
    """The tensors in a model's files, under their saved names. The files are downloaded if need be, but not read."""
    tensors: dict[str, Stored] = {}
    with loading("weights", name):
        for path in _weight_files(name, variant, use_safetensors, hub_options):
            with files.blaming("read", path):
                tensors |= _open_pickle(path) if path.suffix == ".bin" else _open_safetensors(path)
    return tensors


def lasting_name(name: str) -> str:
    """The name, such that it means the same in another working directory."""
    return os.path.abspath(name) if os.path.isdir(name) else name


def fingerprint(name: Name) -> str:
    """A digest of the first values of a spread of a model's tensors. A copy of the model has the same."""
    return fingerprint_of(weights(name))


def fingerprint_of(saved: dict[str, Stored]) -> str:
    tensors = sorted(saved.items())
    digest = hashlib.sha256()
    for key, stored in tensors[:: len(tensors) // _MOST_SAMPLED + 1]:
        digest.update(f"{key} {stored.shape}".encode())
        for _, read in stored.all_parts[:1]:
            digest.update(read().reshape(-1)[:_SAMPLE].float().numpy().tobytes())
    return digest.hexdigest()


def _weight_files(
    name: Name, variant: str | None, use_safetensors: bool | None, hub_options: dict[str, Any]
) -> list[Path]:
    from transformers.utils import cached_file

    def of_variant(file_name: str) -> str:
        stem, _, suffix = file_name.rpartition(".")
        return f"{stem}.{variant}.{suffix}" if variant else file_name

    file_names = [each for is_safe, each in _WEIGHT_FILES.items() if use_safetensors in (None, is_safe)]
    for file_name in file_names:
        only_file = transformers_internals.file_if_present(name, of_variant(file_name), **hub_options)
        if only_file:
            return [Path(only_file)]
        index = transformers_internals.file_if_present(name, of_variant(f"{file_name}.index.json"), **hub_options)
        if index:
            listed = set(json.loads(Path(index).read_bytes())["weight_map"].values())
            return [Path(cached_file(name, each, **hub_options) or each) for each in sorted(listed)]
    raise FileNotFoundError(f"it has no {' or '.join(map(of_variant, file_names))}")


def _open_pickle(path: Path) -> dict[str, Stored]:
    saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {name: Stored.of(tensor) for name, tensor in saved.items()}


def _open_safetensors(path: Path) -> dict[str, Stored]:
    tensors = {}
    for name, location in tensor_files.locate_tensors(path).items():
        whole = Box.whole(location.shape)
        parts = []
        for box, span in whole.cover(0, whole.numel, _PART_ELEMENTS):
            offset = location.offset + span.start * location.dtype.itemsize
            parts.append((box, functools.partial(tensor_files.read, path, offset, box.shape, location.dtype)))
        tensors[name] = Stored(location.shape, location.dtype, parts)
    return tensors
