"""The updates in torch ops, for an installation that has no C++ kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals

from .update import Update


def sum_of_squares(tensors: Sequence[Tensor], threads: int | None) -> Tensor:
    return torch.stack(internals.norm_of_each(list(tensors), 2, dtype=torch.float64)).square().sum()


def apply(updates: Sequence[Update], scale: Tensor | None, threads: int | None) -> None:
    factor = 1.0 if scale is None else float(scale)
    if math.isfinite(factor):
        for update in updates:
            _apply_one(update, factor)


def _apply_one(update: Update, grad_scale: float) -> None:
    rates, master, copy = update.rates, update.master, update.copy
    step = float(update.step.add_(1))
    noise = torch.Generator().manual_seed(update.seed + int(step))
    if update.follow_copy and copy is not None:
        is_unchanged = master.to(copy.dtype) == copy
        master.copy_(torch.where(is_unchanged, master, copy))
    grad = update.grad.float() * grad_scale + rates.l2 * master
    blend = update.first.float().lerp(grad, 1 - rates.beta1)
    if update.second is None:  # Lion
        direction = blend.sign()
        _store(update.first, update.first.float().lerp(grad, 1 - rates.beta2), noise)
    else:
        squares = update.second.float().lerp(grad * grad, 1 - rates.beta2)
        first_correction, second_correction = rates.corrections(step)
        direction = blend / first_correction / ((squares / second_correction).sqrt() + rates.eps)
        _store(update.first, blend, noise)
        _store(update.second, squares, noise)
    master.mul_(1 - rates.lr * rates.decay).sub_(direction, alpha=rates.lr)
    if copy is not None:
        copy.copy_(master)


def _store(moment: Tensor, value: Tensor, noise: torch.Generator) -> None:
    """Write a moment. A bfloat16 one is rounded at random, by adding noise to the 16 bits that are cut off."""
    if moment.dtype == torch.bfloat16:
        carry = torch.randint(2**16, value.shape, generator=noise, dtype=torch.int32)
        value = ((value.view(torch.int32) + carry) & ~0xFFFF).view(torch.float32)
    moment.copy_(value)
