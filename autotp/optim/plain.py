"""The updates in torch ops, for an installation that has no C++ kernels."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals

from .update import Update


def sum_of_squares(tensors: Sequence[Tensor], threads: int | None) -> Tensor:
    return torch.stack(internals.norm_of_each(list(tensors), 2, dtype=torch.float64)).square().sum()


def apply(updates: Sequence[Update], scale: Tensor | None, threads: int | None) -> None:
    for u in updates if scale is None or scale.isfinite() else ():
        r, w, step = u.rates, u.master, float(u.step.add_(1))
        noise = torch.Generator().manual_seed(u.seed + int(step))
        if u.follow_copy and u.copy is not None:
            w.copy_(w.where(w.to(u.copy.dtype) == u.copy, u.copy))
        g = u.grad.float() * (1.0 if scale is None else float(scale)) + r.l2 * w
        blend = u.first.float().lerp(g, 1 - r.beta1)
        if u.second is None:
            change = blend.sign()
            _store(u.first, u.first.float().lerp(g, 1 - r.beta2), noise)
        else:
            squares = u.second.float().lerp(g * g, 1 - r.beta2)
            first, second = r.corrections(step)
            change = blend / first / ((squares / second).sqrt() + r.eps)
            _store(u.first, blend, noise)
            _store(u.second, squares, noise)
        w.mul_(1 - r.lr * r.decay).sub_(change, alpha=r.lr)
        if u.copy is not None:
            u.copy.copy_(w)


def _store(moment: Tensor, value: Tensor, noise: torch.Generator) -> None:
    if moment.dtype == torch.bfloat16:
        carry = torch.randint(2**16, value.shape, generator=noise, dtype=torch.int32)
        value = ((value.view(torch.int32) + carry) & -(2**16)).view(torch.float32)
    moment.copy_(value)
