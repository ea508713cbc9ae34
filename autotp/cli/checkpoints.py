"""``autotp export`` and ``autotp inspect``."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path

import torch
import transformers

from autotp.checkpoint.boxes import Box
from autotp.checkpoint.loading import find, match_weights, open_checkpoint
from autotp.checkpoint.stored import Stored
from autotp.core.errors import UsageError
from autotp.huggingface import finding
from autotp.huggingface.writing import write_folder
from autotp.planner.plans import table

from . import models


def export(checkpoint: Path, out: Path, model: str | None, dtype: torch.dtype | None) -> None:
    contents, folder = open_checkpoint(checkpoint), find(checkpoint).absolute()
    beside = (str(each) for each in (folder, *folder.parents[:2]) if (each / "config.json").exists())
    origin = model or (contents.values.get("origin") if "config" in contents.values else next(beside, None))
    if "config" in contents.values and model is None:
        with finding.loading("config", checkpoint):
            fields = json.loads(contents.values["config"]) | {"architectures": [contents.values["model"]]}
            config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    elif origin:
        config = finding.load_config(origin)
    else:
        raise UsageError(f"{checkpoint} holds no transformers config. Name the model with --model")
    empty = finding.empty_model(config)
    if "generation_config" in contents.values:
        empty.generation_config = transformers.GenerationConfig.from_dict(
            json.loads(contents.values["generation_config"])
        )
    write_folder(out, empty, match_weights(contents.weights, empty, strict=True), dtype=dtype)
    tokenizer = None
    with contextlib.suppress(UsageError):
        tokenizer = models.load_tokenizer(origin) if origin else None
    if tokenizer is not None:
        tokenizer.save_pretrained(out)
    print(f"wrote {out}, {'without a' if tokenizer is None else 'with its'} tokenizer")


def inspect(checkpoint: Path) -> None:
    contents = open_checkpoint(checkpoint)
    print(f"{find(checkpoint)}: {contents.kind}")
    rows = [
        (name, "x".join(map(str, x.shape)), str(x.dtype).removeprefix("torch."), " ".join(contents.state.get(name, ())))
        for name, x in contents.weights.items()
    ]
    print(*table(rows), sep="\n")
    weights = list({id(x): x for x in contents.weights.values()}.values())
    states = [x for own in contents.state.values() for x in own.values() if isinstance(x, Stored)]
    steps = max((int(own.get("step", 0)) for own in contents.state.values()), default=0)
    print(f"{sum(Box.whole(x.shape).numel for x in weights):,} elements in {len(weights)} tensors")
    print(f"optimizer: {contents.optimizer}, after {steps} steps" if contents.optimizer else "no optimizer")
    for tensor in contents.all_tensors or [*weights, *states]:
        for _, read in tensor.parts:
            read()
    print(
        "OK: every checksum matches" if contents.all_tensors else "OK: every tensor reads; this format has no checksums"
    )
