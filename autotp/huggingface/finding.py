"""Find a transformers model's config, class and weight files, by name or folder. Code in it is never run."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from autotp.checkpoint import files
from autotp.checkpoint.boxes import BLOCK, Box
from autotp.checkpoint.stored import Stored
from autotp.core import transformers_internals
from autotp.core.errors import UsageError, first_line

Name = str | os.PathLike[str]


@contextmanager
def loading(what: str, name: Name) -> Iterator[None]:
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


def model_class(config: Any) -> Any:
    """The class that the checkpoint was saved from, or else the first head that its architecture has."""
    import transformers

    for name in config.architectures or ():
        if transformers_internals.is_model_class(getattr(transformers, name, None)):
            return getattr(transformers, name)
    heads = ("SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ") if config.is_encoder_decoder else ()
    for head in (*heads, "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION"):
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{head}_MAPPING")):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise UsageError(f"transformers has no model with a head for {config.model_type!r}")


def empty_model(config: Any, cls: Any = None) -> Any:
    with torch.device("meta"):
        return (cls or model_class(config))(config)


def weights(name: Name, **hub: Any) -> dict[str, Stored]:
    from transformers.utils import cached_file

    with loading("weights", name):
        for base in ("model.safetensors", "pytorch_model.bin"):
            if path := cached_file(name, base, _raise_exceptions_for_missing_entries=False, **hub):
                return _open(Path(path))
            if path := cached_file(name, f"{base}.index.json", _raise_exceptions_for_missing_entries=False, **hub):
                shards = sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))
                return {
                    k: x for shard in shards for k, x in _open(Path(cached_file(name, shard, **hub) or shard)).items()
                }
        raise FileNotFoundError("it has no model.safetensors or pytorch_model.bin")


def _open(path: Path) -> dict[str, Stored]:
    with files.blaming("read", path):
        if path.suffix == ".bin":
            saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            return {name: Stored.of(tensor) for name, tensor in saved.items()}
        header, size, found = files.read_header(path), path.stat().st_size, {}
        table = json.loads(header[8:])
        table.pop("__metadata__", None)
        for name, entry in table.items():
            dtype, whole = files.TYPES[entry["dtype"]], Box.whole(entry["shape"])
            start, stop = (len(header) + offset for offset in entry["data_offsets"])
            if stop > size or stop - start != whole.numel * dtype.itemsize:
                raise UsageError(f"{path} is cut short or damaged: it does not hold {name}")
            parts = [
                (box, functools.partial(files.read, path, start + span.start * dtype.itemsize, box.shape, dtype))
                for box, span in whole.cover(0, whole.numel, BLOCK // 2)
            ]
            found[name] = Stored(whole.shape, dtype, parts)
        return found
