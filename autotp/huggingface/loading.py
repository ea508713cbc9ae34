"""``autotp.load``. It is in this layer because it opens transformers folders as well as checkpoints."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autotp.checkpoint import files
from autotp.checkpoint.loading import find, is_checkpoint, open_found, restore
from autotp.checkpoint.model_state import mesh_of
from autotp.checkpoint.stored import Contents

from .reading import read_folder


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    scheduler: Any = None,
    strict: bool = True,
) -> Any:
    """Read a checkpoint of autotp or DeepSpeed, or a transformers folder, and return its ``extra``.

    Every rank must call this. Without an optimizer, the loss scale and the random state stay as they are.
    With ``strict=False``, tensors that only the model or only the checkpoint has are passed over.
    """
    return restore(path, _open_checkpoint_or_folder, model, optimizer, scheduler, strict)


def _open_checkpoint_or_folder(path: Path, model: nn.Module) -> Contents:
    found = find(path)
    with files.blaming("read", found):
        is_model_folder = not is_checkpoint(found) and (found / "config.json").exists()
        if is_model_folder and hasattr(model, "from_pretrained"):
            return read_folder(found, model)
    return open_found(found, mesh_of(model))
