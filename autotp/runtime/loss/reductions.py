"""The ops that take a number for each token from logits, answered from statistics.

A rule takes a ``Source`` and the op's other arguments. It gives the result, or ``None`` for a use that needs the
logits themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from autotp.passes.spans import Spans

from .chunks import wide_type
from .forms import Form, spellings
from .product import Product, autocasts


class _Statistics(NamedTuple):
    log_sum_exp: Tensor
    picked: Tensor
    total: Tensor


@dataclass
class Source:
    form: Form
    product: Product
    leaving: Callable[[Tensor], Tensor]  # what an output of the model goes through, if the logits are one

    @property
    def classes(self) -> int:
        return self.product.vocabulary.size

    def statistics(self, targets: Tensor | None = None) -> _Statistics:
        rows = self.form.rows
        ledger = self.product.ledger(self.form.transform, Spans() if targets is None else rows)
        return _Statistics(*self.leaving(ledger.statistics(rows, targets)).unbind())

    def takes_targets(self, targets: Any, shape: tuple[int, ...]) -> bool:
        if type(targets) is not Tensor:
            return False
        return (targets.dtype, targets.device, targets.shape) == (torch.long, self.form.device, shape)

    def require_in_range(self, targets: Tensor) -> None:
        """A lookup fails as the op itself would: with an IndexError on a CPU, and an assertion on a GPU."""
        targets.new_empty(self.classes, dtype=torch.uint8).index_select(0, targets)

    def shaped(self, per_token: Tensor, keepdim: bool, dtype: torch.dtype) -> Tensor:
        """A copy, since the caller may write to it."""
        shape = self.form.like.shape[:-1]
        return per_token.view((*shape, 1) if keepdim else shape).to(dtype, copy=True)


def _is_over_classes(form: Form, dim: Any) -> bool:
    return form.is_last(dim[0] if isinstance(dim, (tuple, list)) and len(dim) == 1 else dim)


def _log_sum_exp(source: Source, dim: Any, keepdim: bool = False) -> Tensor | None:
    form = source.form
    if form.log_factor is not None or not _is_over_classes(form, dim):
        return None
    return source.shaped(source.statistics().log_sum_exp, keepdim, form.result_type(torch.logsumexp, -1))


def _summed(source: Source, function: Any, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> Tensor | None:
    form = source.form
    dtype = form.result_type(function, -1, dtype=dtype)
    if not (_is_over_classes(form, dim) and form.is_exact_in(dtype)):
        return None
    log_sum_exp, _, total = source.statistics()
    if form.log_factor is not None:
        total = (total - source.classes * log_sum_exp) * form.log_factor
    return source.shaped(total / source.classes if function is torch.mean else total, keepdim, dtype)


def _sum(source: Source, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor | None:
    return _summed(source, torch.sum, dim, keepdim, dtype)


def _mean(source: Source, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor | None:
    return _summed(source, torch.mean, dim, keepdim, dtype)


def _gather(source: Source, dim: Any, index: Any) -> Tensor | None:
    form = source.form
    if not (form.is_last(dim) and source.takes_targets(index, (*form.like.shape[:-1], 1))):
        return None
    targets = index.reshape(-1)
    source.require_in_range(targets)
    log_sum_exp, picked, _ = source.statistics(targets)
    if form.log_factor is not None:
        picked = (picked - log_sum_exp) * form.log_factor
    return source.shaped(picked, True, form.like.dtype)


def _take_along_dim(source: Source, indices: Any, dim: Any = None) -> Tensor | None:
    if type(indices) is not Tensor:
        return None
    return _gather(source, dim, indices.where(indices >= 0, indices + source.classes))


def _cross_entropy(
    source: Source, target: Any, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor | None:
    """``F.cross_entropy`` hands on all its options by keyword. The ``others`` are class weights and old spellings."""
    if source.form.log_factor is not None or any(value is not None for value in others.values()):
        return None
    return _loss(source, target, ignore_index, reduction, label_smoothing) if 0 <= label_smoothing <= 1 else None


def _nll_loss(source: Source, target: Any, ignore_index: int, reduction: str, **others: Any) -> Tensor | None:
    if source.form.log_factor != 1 or any(value is not None for value in others.values()):
        return None
    return _loss(source, target, ignore_index, reduction, 0.0)


def _loss(source: Source, target: Any, ignore_index: int, reduction: str, smoothing: float) -> Tensor | None:
    form, shape = source.form, source.form.like.shape
    has_classes_second = form.classes_second or len(shape) == 2
    if not (has_classes_second and source.takes_targets(target, (shape[0], *shape[2:]))):
        return None
    if reduction not in ("none", "mean", "sum"):
        return None
    dtype = wide_type(form.like.dtype) if autocasts(form.device) else form.like.dtype
    flat = target.reshape(-1)
    ignored = flat == ignore_index
    targets = flat.masked_fill(ignored, 0)
    source.require_in_range(targets)
    spread = smoothing / source.classes

    def per_token(statistics: _Statistics) -> Tensor:
        losses = statistics.log_sum_exp.sub(statistics.picked, alpha=1 - smoothing)
        if smoothing:  # the total is infinite if a class is masked
            losses = losses.sub(statistics.total, alpha=spread)
        return losses.masked_fill(ignored, 0)

    if reduction == "none":
        return per_token(source.statistics(targets)).view(target.shape).to(dtype)
    counted = (~ignored).to(wide_type(form.head_dtype))
    count = counted.sum() if reduction == "mean" else None

    def reduced(statistics: _Statistics) -> Tensor:
        total = per_token(statistics).sum()
        return total if count is None else total / count

    ledger = source.product.ledger(form.transform, form.rows)
    if ledger.has_loss:
        return reduced(source.statistics(targets)).to(dtype)
    shares = counted if count is None else counted / count.clamp(min=1)
    weights = torch.stack([shares, shares * (smoothing - 1), shares * -spread])
    loss = ledger.loss(form.rows, targets, weights, lambda statistics: reduced(_Statistics(*statistics.unbind())))
    return source.leaving(loss).to(dtype)


LOSSES = (F.cross_entropy, F.nll_loss)
RULES: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys(spellings("logsumexp"), _log_sum_exp),
    **dict.fromkeys(spellings("sum"), _sum),
    **dict.fromkeys(spellings("mean"), _mean),
    **dict.fromkeys(spellings("gather"), _gather),
    **dict.fromkeys(spellings("take_along_dim"), _take_along_dim),
    F.cross_entropy: _cross_entropy,
    F.nll_loss: _nll_loss,
}
