"""The steps between a head's products, twice: as Triton kernels for GPUs, and in plain torch for the rest.

Everything that a loss needs of a token's logits is three *statistics*: their log-sum-exp, the one that a target
picks, and their sum. Tensors of statistics, and of their gradients, have the shape ``(3, tokens)``.
"""

from __future__ import annotations

import functools
import importlib.util
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

STATISTICS = 3  # for each token
STATISTICS_BLOCK = 4096
STATISTICS_WARPS = 8
GRADIENT_BLOCK = 4096
GRADIENT_WARPS = 4
ROW_ALIGNMENT = 16  # elements; a multiple of 16
_RESCALE_BLOCK = 4096


@dataclass(frozen=True)
class Transform:
    """From logits to the scores that a loss sees: ``outer * tanh(inner * logits)``, or ``outer * logits``."""

    outer: float = 1.0
    inner: float | None = None

    @property
    def steepest_slope(self) -> float:
        """The most that a score can change for each unit of its logit."""
        return abs(self.outer if self.inner is None else self.outer * self.inner)


class Plain:
    """The steps in plain torch. In all of them, ``first`` is the vocabulary's index of the logits' column 0."""

    @staticmethod
    def statistics(logits: Tensor, targets: Tensor, first: int, transform: Transform, out: Tensor) -> None:
        """Write this rank's statistics. A target that it does not hold picks 0."""
        scores = _bounded(logits, transform, out.dtype).mul_(transform.outer)
        columns, held = _columns(targets, first, logits.shape[1])
        out[1] = scores.gather(1, columns).where(held, 0)[:, 0]
        out[2] = scores.sum(1)
        peak = scores.amax(1).nan_to_num(neginf=0)
        exponentials = scores.sub_(peak[:, None]).exp_()
        out[0] = exponentials.sum(1).log_() + peak

    @staticmethod
    def gradient(
        logits: Tensor, targets: Tensor, first: int, transform: Transform, partials: Tensor, grads: Tensor
    ) -> None:
        """Replace logits by their gradient. ``partials`` has each rank's log-sum-exp; ``grads`` are the statistics'."""
        values = _bounded(logits, transform, grads.dtype)
        slope = None if transform.inner is None else (1 - values.square()).mul_(transform.inner)
        grad_log_sum_exp, grad_picked, grad_sum = (grads * transform.outer)[:, :, None]
        columns, held = _columns(targets, first, logits.shape[1])
        scores = values.mul_(transform.outer)
        softmax = scores.sub_(partials.logsumexp(0)[:, None]).exp_()
        grad = softmax.mul_(grad_log_sum_exp).add_(grad_sum)
        grad.scatter_add_(1, columns, grad_picked.where(held, 0))
        if slope is not None:
            grad.mul_(slope)
        logits.copy_(grad)

    @staticmethod
    def rescale(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        """``x * factor`` in ``dtype``. It may overwrite ``x``."""
        return x.mul_(factor).to(dtype)


def _bounded(logits: Tensor, transform: Transform, dtype: torch.dtype) -> Tensor:
    """A copy of the scores, before their outer factor."""
    values = logits.to(dtype, copy=True)
    return values if transform.inner is None else values.mul_(transform.inner).tanh_()


def _columns(targets: Tensor, first: int, width: int) -> tuple[Tensor, Tensor]:
    """A valid column for each target, and whether it is the target's."""
    wanted = targets[:, None] - first
    columns = wanted.clamp(0, width - 1)
    return columns, columns == wanted


class Triton:
    """The steps of ``Plain`` on a GPU.

    Rows of logits must lie ``padded_width`` apart, and the other tensors must be dense along the tokens.
    """

    @staticmethod
    def statistics(logits: Tensor, targets: Tensor, first: int, transform: Transform, out: Tensor) -> None:
        rows, width = logits.shape
        _triton_kernels().statistics[(rows,)](
            logits, targets, out, out.stride(0), first, transform.inner or 0.0, transform.outer,
            WIDTH=width, STRIDE=padded_width(width), CAPPED=transform.inner is not None,
            BLOCK=STATISTICS_BLOCK, num_warps=STATISTICS_WARPS,
        )  # fmt: skip

    @staticmethod
    def gradient(
        logits: Tensor, targets: Tensor, first: int, transform: Transform, partials: Tensor, grads: Tensor
    ) -> None:
        rows, width = logits.shape
        ranks = partials.shape[0]
        _triton_kernels().gradient[(rows * ceil_div(width, GRADIENT_BLOCK),)](
            logits, targets, partials, partials.stride(0), grads, grads.stride(0), first,
            transform.inner or 0.0, transform.outer, RANKS=ranks, RANKS_BLOCK=_next_power_of_2(ranks),
            WIDTH=width, STRIDE=padded_width(width), CAPPED=transform.inner is not None,
            BLOCK=GRADIENT_BLOCK, num_warps=GRADIENT_WARPS,
        )  # fmt: skip

    @staticmethod
    def rescale(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
        """It is a kernel because ``mul_`` would round the factor to 16 bits, and read all of ``x`` to multiply by 1."""
        out = x if x.dtype == dtype else torch.empty_like(x, dtype=dtype)
        _triton_kernels().rescale[(ceil_div(x.numel(), _RESCALE_BLOCK),)](
            x, out, factor, x.numel(), IN_PLACE=out is x, BLOCK=_RESCALE_BLOCK
        )
        return out


@functools.cache
def _triton_kernels() -> Any:
    """The module with the kernels, or ``None`` where Triton is not installed."""
    if importlib.util.find_spec("triton") is None:
        return None
    return importlib.import_module("autotp.triton_kernels.loss")


def kernels_for(x: Tensor) -> type[Plain] | type[Triton]:
    """The steps to use for a tensor of this device and type."""
    can_use_triton = x.is_cuda and x.dtype != torch.float64 and _triton_kernels() is not None
    return Triton if can_use_triton else Plain


def padded_width(width: int) -> int:
    """The room that a row of logits gets. Products and kernels are much slower on rows that start unaligned."""
    return ceil_div(width, ROW_ALIGNMENT) * ROW_ALIGNMENT


def ceil_div(count: int, size: int) -> int:
    """How many parts of that size it takes to hold ``count``."""
    return (count + size - 1) // size


def _next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()
