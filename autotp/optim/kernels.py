"""Choose the kernels by device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TypeVar

import torch
from torch import Tensor

from autotp.core import native
from autotp.core.errors import SlowPathWarning, UsageError

from . import cpu, gpu, plain
from .update import Update

Item = TypeVar("Item")


def kernels_for(device: torch.device) -> ModuleType:
    """The module whose ``apply`` and ``sum_of_squares`` serve this device."""
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"autotp's optimizers run on CPUs and on CUDA or ROCm devices, not on {device.type}")
    if device.type == "cpu" and native.library() is None:
        message = "it was installed without a C++ compiler, so its optimizers use slower torch ops on CPUs"
        warnings.warn(f"autotp: {message}", SlowPathWarning, stacklevel=1)
        return plain
    return cpu if device.type == "cpu" else gpu


def apply(updates: Sequence[Update], scale: Tensor | None, threads: int | None = None) -> None:
    """Multiply the gradients by ``scale`` and step. A scale that is not finite skips the step.

    The updates must have passed their ``check``. ``threads`` is for the C++ kernels, which otherwise follow torch.
    """
    for device, on_device in _by_device(updates, lambda update: update.master).items():
        kernels_for(device).apply(on_device, scale, threads)


def norm(tensors: Sequence[Tensor], device: torch.device, threads: int | None = None) -> Tensor:
    """The 2-norm of dense tensors, in float64 on ``device``. It is not finite if an element is not."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    for where, on_device in _by_device(tensors, lambda tensor: tensor).items():
        total += kernels_for(where).sum_of_squares(on_device, threads).to(device)
    return total.sqrt()


def _by_device(items: Sequence[Item], tensor_of: Callable[[Item], Tensor]) -> dict[torch.device, list[Item]]:
    found: dict[torch.device, list[Item]] = {}
    for item in items:
        found.setdefault(tensor_of(item).device, []).append(item)
    return found
