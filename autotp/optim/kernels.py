"""Choose the kernels by device."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from .. import native
from ..errors import SlowPathWarning, UsageError
from . import cpu, gpu, plain
from .update import Update


def kernels_for(device: torch.device) -> ModuleType:
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"autotp's optimizers run on CPUs and on CUDA or ROCm devices, not on {device.type}")
    if device.type == "cpu" and native.library() is None:
        message = "it was installed without a C++ compiler, so its optimizers use slower torch ops on CPUs"
        warnings.warn(f"autotp: {message}", SlowPathWarning, stacklevel=1)
        return plain
    return cpu if device.type == "cpu" else gpu


def apply(updates: Sequence[Update], scale: Tensor | None) -> None:
    """Multiply the gradients by ``scale`` and step. A scale that is not finite skips the step."""
    for device in dict.fromkeys(update.master.device for update in updates):
        kernels_for(device).apply([update for update in updates if update.master.device == device], scale)


def norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The 2-norm of dense tensors, in float64 on ``device``. It is not finite if an element is not."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for where in dict.fromkeys(tensor.device for tensor in tensors):
        total += kernels_for(where).sum_of_squares([x for x in tensors if x.device == where]).to(device)
    return total.sqrt()
