"""``autotp export`` and ``autotp inspect``."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from autotp.checkpoint import files
from autotp.checkpoint.boxes import Box
from autotp.checkpoint.loading import find, match_weights, open_checkpoint
from autotp.checkpoint.stored import Contents, Stored
from autotp.core.errors import UsageError
from autotp.huggingface import finding
from autotp.huggingface.merging import merged
from autotp.huggingface.writing import write_folder
from autotp.planner.plans import table

from . import models
from .recipe import lora_settings
from .resuming import Past


def export(checkpoint: Path, out: Path, model: str | None, dtype: torch.dtype | None) -> None:
    contents = open_checkpoint(checkpoint)
    past = Past.of(find(checkpoint))
    origin = model or past.run.get("model") or _origin(checkpoint, contents)
    adapter = contents.values.get("adapter") or _adapter_of_train(contents, past)
    if adapter and origin:
        past.require_same_model(origin)
        empty, weights = merged(contents, origin, adapter)
    else:
        empty = finding.empty_model(_config(checkpoint, contents, model, origin))
        weights = match_weights(contents.weights, empty, strict=True)
    if "generation_config" in contents.values:
        fields = json.loads(contents.values["generation_config"])
        empty.generation_config = transformers.GenerationConfig.from_dict(fields)
    write_folder(out, empty, weights, dtype=dtype)
    tokenizer = None
    with contextlib.suppress(UsageError):
        tokenizer = models.load_tokenizer(origin) if origin else None
    if tokenizer is None:
        print(f"wrote {out}, without a tokenizer")
    else:
        with files.blaming("write", out):
            tokenizer.save_pretrained(out)
        print(f"wrote {out}, with its tokenizer")


def _config(checkpoint: Path, contents: Contents, model: str | None, origin: str | None) -> Any:
    if "adapter" in contents.values:
        raise UsageError(f"{checkpoint} holds an adapter, and does not name its base. Name that with --model")
    if "config" in contents.values and model is None:
        with finding.loading("config", checkpoint):
            fields = json.loads(contents.values["config"]) | {"architectures": [contents.values["model"]]}
            return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    if origin is None:
        raise UsageError(f"{checkpoint} holds no transformers config. Name the model with --model")
    return finding.load_config(origin)


def _adapter_of_train(contents: Contents, past: Past) -> dict[str, Any] | None:
    """Earlier releases did not record an adapter's settings. Those of ``autotp train`` follow from its rank."""
    ranks = [weight.shape[0] for name, weight in contents.weights.items() if ".lora_A." in name]
    if ranks and past.position is None:
        raise UsageError(f"{past.path} does not record its adapter's settings. Load it, and save it again")
    return lora_settings(min(ranks)) | {"peft_type": "LORA"} if ranks else None


def _origin(checkpoint: Path, contents: Contents) -> str | None:
    """The model that was trained: as the checkpoint names it, or a folder with a config around the checkpoint."""
    if "config" in contents.values:
        return contents.values.get("origin")
    folder = find(checkpoint).absolute()
    for candidate in (folder, *folder.parents[:2]):
        if (candidate / "config.json").exists():
            return str(candidate)
    return None


def inspect(checkpoint: Path) -> None:
    contents = open_checkpoint(checkpoint)
    print(f"{find(checkpoint)}: {contents.kind}")
    rows, states = [], []
    for name, weight in contents.weights.items():
        shape = "x".join(map(str, weight.shape))
        rows.append((name, shape, str(weight.dtype).removeprefix("torch."), " ".join(contents.state.get(name, ()))))
    print(*table(rows), sep="\n")
    weights = list({id(weight): weight for weight in contents.weights.values()}.values())  # a tied one counts once
    for state in contents.state.values():
        states += [value for value in state.values() if isinstance(value, Stored)]
    steps = max((int(own.get("step", 0)) for own in contents.state.values()), default=0)
    print(f"{sum(Box.whole(x.shape).numel for x in weights):,} elements in {len(weights)} tensors")
    print(f"optimizer: {contents.optimizer}, after {steps} steps" if contents.optimizer else "no optimizer")
    for tensor in contents.all_tensors() if contents.all_tensors else [*weights, *states]:
        for _, read in tensor.all_parts:
            read()
    print(
        "OK: every checksum matches" if contents.all_tensors else "OK: every tensor reads; this format has no checksums"
    )
