"""An output head and its cross-entropy, over a rank's part of the vocabulary and a chunk of the tokens at a time.

The gradients are taken while a chunk's logits exist, so they are neither kept nor computed twice.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .passes.local_ops import localize
from .passes.redistribute import Group
from .passes.runs import Runs

_FEW_CHUNKS = 4  # whose weight gradients may be added in 16 bits


@dataclass(frozen=True)
class Task:
    group: Group
    piece: Runs  # this rank's part of the vocabulary, which no other has
    vocabulary: int
    ignore_index: int
    smoothing: float
    mean: bool


def chunk_rows(tokens: int, width: int) -> int:
    """A chunk's logits are a quarter of the weight's size. With fewer rows, products would wait for the weight."""
    chunks = max(-(-tokens // max(width // 4, 1)), 1)
    return max(-(-tokens // chunks), 1)


class HeadLoss(torch.autograd.Function):
    """Whole ``x`` and targets, and pieces of the weight and bias, to the whole loss. Backward: all-reduces ``x``'s."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, task: Task) -> Tensor:
        wide, rows = torch.promote_types(x.dtype, torch.float32), chunk_rows(*x.shape)
        counted = targets != task.ignore_index
        share = counted.to(wide) / (counted.sum().clamp(min=1) if task.mean else 1)
        local, held = localize(targets.where(counted, 0), task.piece, task.vocabulary, 0)
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad_x, grad_weight, grad_bias = torch.empty_like(x) if needs_x else None, None, None
        logits, scores = (x.new_empty(min(rows, len(x)), len(weight), dtype=dtype) for dtype in (x.dtype, wide))
        total = x.new_zeros((), dtype=wide)
        for span in (slice(start, start + rows) for start in range(0, len(x), rows)):
            part = x[span]
            z = logits[: len(part)]
            with torch.autocast(x.device.type, enabled=False):
                torch.mm(part, weight.T, out=z) if bias is None else torch.addmm(bias, part, weight.T, out=z)
                total += _loss_and_gradient(z, scores[: len(part)], local[span], held[span], share[span], task)
                if grad_x is not None:
                    torch.mm(z, weight, out=grad_x[span])
                if needs_weight and grad_weight is None:
                    grad_weight = (z.T @ part).to(x.dtype if len(x) <= _FEW_CHUNKS * rows else wide)
                elif grad_weight is not None:
                    grad_weight.addmm_(z.T, part) if grad_weight.dtype == x.dtype else grad_weight.add_(z.T @ part)
            if needs_bias:
                grad_bias = z.sum(0, dtype=wide) + (0 if grad_bias is None else grad_bias)
        ctx.group = task.group
        ctx.save_for_backward(grad_x, grad_weight, grad_bias)
        return total.where(counted.any(), torch.nan) if task.mean else total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_x, *rest = ctx.saved_tensors
        grad_x = None if grad_x is None else ctx.group.all_reduce(grad_x * grad)
        is_one = grad.is_cpu and grad == 1
        return grad_x, *(each if each is None or is_one else each * grad for each in rest), None, None


def _loss_and_gradient(z: Tensor, scores: Tensor, target: Tensor, held: Tensor, share: Tensor, task: Task) -> Tensor:
    """The chunk's part of the loss. ``z`` holds its logits, and then their gradient."""
    target, hit, spread = (
        target[:, None],
        (1 - task.smoothing) * held.to(scores.dtype),
        task.smoothing / task.vocabulary,
    )
    peak = scores.copy_(z).amax(1)
    picked = scores[torch.arange(len(z), device=z.device), target[:, 0]]  # a label out of range is an IndexError
    expected = (picked * hit).where(held, 0) + (scores.sum(1) * spread if spread else 0)
    mass = scores.sub_(peak.where(peak.isfinite(), 0)[:, None]).exp_().sum(1)
    peaks, masses, expecteds = task.group.all_gather(torch.stack([peak, mass, expected])).unbind(1)
    top = peaks.amax(0)
    mass = (masses * (peaks - top).exp()).sum(0)
    scores.mul_(((peak - top).exp() / mass * share)[:, None]).scatter_add_(1, target, -(hit * share)[:, None])
    z.copy_(scores.sub_(spread * share[:, None]) if spread else scores)
    return ((top - expecteds.sum(0) + mass.log()) * share).where(share != 0, 0).sum()
