"""The ops that take a number for each token from logits, answered from statistics.

A rule takes a ``Unmade`` and the op's other arguments. It gives the result, or ``None`` for a use that needs the
logits themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

from autotp.core.host_copies import host_copy
from autotp.passes.spans import Spans

from .chunks import wide_type
from .forms import Form, spellings
from .product import Product, autocasts
from .rows import numbers_of, spans_of, spread_rows, take_rows

_WORTH_PICKING = 0.9  # the largest share of the tokens that may have a label


class _Statistics(NamedTuple):
    log_sum_exp: Tensor
    picked: Tensor
    total: Tensor


@dataclass
class Unmade:
    """The unmade tensor that a reduction is taken of."""

    form: Form
    product: Product
    leaving: Callable[[Tensor], Tensor]  # what an output of the model goes through, if the logits are one

    @property
    def classes(self) -> int:
        return self.product.vocabulary.size

    def statistics(self, targets: Tensor | None = None) -> _Statistics:
        """The statistics of each of its tokens. Without ``targets``, the picked logit means nothing."""
        rows = self.form.rows
        ledger = self.product.ledger(self.form.transform, targeted=Spans() if targets is None else rows)
        return _Statistics(*self.leaving(ledger.statistics(rows, targets)).unbind())

    def takes_targets(self, targets: Any, shape: tuple[int, ...]) -> bool:
        """Whether these are plain class indices of that shape."""
        if type(targets) is not Tensor:
            return False
        return targets.dtype == torch.long and targets.device == self.form.device and targets.shape == shape

    def require_in_range(self, targets: Tensor) -> None:
        """Fail on a bad target as the op itself would: with an IndexError on a CPU, and an assertion on a GPU."""
        targets.new_empty(self.classes, dtype=torch.uint8).index_select(0, targets)

    def shaped(self, per_token: Tensor, keepdim: bool, dtype: torch.dtype) -> Tensor:
        """A number for each token, shaped as the op's result. It is a copy, since the caller may write to it."""
        shape = self.form.like.shape[:-1]
        return per_token.view((*shape, 1) if keepdim else shape).to(dtype, copy=True)


def _is_over_classes(form: Form, dim: Any) -> bool:
    if isinstance(dim, (tuple, list)) and len(dim) == 1:
        (dim,) = dim
    return form.is_last(dim)


def _log_sum_exp(source: Unmade, dim: Any, keepdim: bool = False) -> Tensor | None:
    form = source.form
    if form.log_factor is not None or not _is_over_classes(form, dim):
        return None
    return source.shaped(source.statistics().log_sum_exp, keepdim, form.result_type(torch.logsumexp, -1))


def _summed(source: Unmade, function: Any, dim: Any, keepdim: bool, dtype: torch.dtype | None) -> Tensor | None:
    form = source.form
    dtype = form.result_type(function, -1, dtype=dtype)
    if not (_is_over_classes(form, dim) and form.is_exact_in(dtype)):
        return None
    log_sum_exp, _, total = source.statistics()
    if form.log_factor is not None:
        total = (total - source.classes * log_sum_exp) * form.log_factor
    if function is torch.mean:
        total = total / source.classes
    return source.shaped(total, keepdim, dtype)


def _sum(source: Unmade, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor | None:
    return _summed(source, torch.sum, dim, keepdim, dtype)


def _mean(source: Unmade, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor | None:
    return _summed(source, torch.mean, dim, keepdim, dtype)


def _gather(source: Unmade, dim: Any, index: Any) -> Tensor | None:
    form = source.form
    if not (form.is_last(dim) and source.takes_targets(index, (*form.like.shape[:-1], 1))):
        return None
    targets = index.reshape(-1)
    source.require_in_range(targets)
    log_sum_exp, picked, _ = source.statistics(targets)
    if form.log_factor is not None:
        picked = (picked - log_sum_exp) * form.log_factor
    return source.shaped(picked, keepdim=True, dtype=form.like.dtype)


def _take_along_dim(source: Unmade, indices: Any, dim: Any = None) -> Tensor | None:
    if type(indices) is not Tensor:
        return None
    from_the_start = indices.where(indices >= 0, indices + source.classes)
    return _gather(source, dim, from_the_start)


def _cross_entropy(
    source: Unmade, target: Any, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor | None:
    """``F.cross_entropy`` hands on all its options by keyword. The ``others`` are class weights and old spellings."""
    if source.form.log_factor is not None or any(value is not None for value in others.values()):
        return None
    if not 0 <= label_smoothing <= 1:
        return None
    return _loss(source, target, ignore_index, reduction, label_smoothing)


def _nll_loss(source: Unmade, target: Any, ignore_index: int, reduction: str, **others: Any) -> Tensor | None:
    if source.form.log_factor != 1 or any(value is not None for value in others.values()):
        return None
    return _loss(source, target, ignore_index, reduction, 0.0)


def _loss(source: Unmade, target: Any, ignore_index: int, reduction: str, smoothing: float) -> Tensor | None:
    """A cross-entropy over the vocabulary."""
    form = source.form
    shape = form.like.shape
    has_classes_second = form.classes_second or len(shape) == 2
    if not (has_classes_second and source.takes_targets(target, (shape[0], *shape[2:]))):
        return None
    if reduction not in ("none", "mean", "sum"):
        return None
    dtype = wide_type(form.like.dtype) if autocasts(form.device) else form.like.dtype
    flat_target = target.reshape(-1)
    labelled = _labelled(target, ignore_index)
    if labelled:
        rows = spans_of(numbers_of(form.rows)[numbers_of(labelled)])
        source, flat_target = replace(source, form=replace(form, rows=rows)), take_rows(flat_target, labelled, 0)
    ignored = flat_target == ignore_index
    loss = _CrossEntropy(flat_target.masked_fill(ignored, 0), ignored, smoothing, source.classes)
    source.require_in_range(loss.targets)
    if reduction == "none":
        losses = loss.per_token(source.statistics(loss.targets))
        return (spread_rows(losses, labelled, 0, target.numel()) if labelled else losses).view(target.shape).to(dtype)
    return _reduced(source, loss, takes_mean=reduction == "mean").to(dtype)


def _labelled(target: Tensor, ignore_index: int) -> Spans | None:
    """The targets that count, if the host knows them and it is worth leaving out the others."""
    known = host_copy(target)
    if known is None:
        return None
    numbers = numpy.flatnonzero(known.numpy() != ignore_index)
    return spans_of(numbers) if 0 < len(numbers) <= _WORTH_PICKING * target.numel() else None


@dataclass
class _CrossEntropy:
    """A cross-entropy with label smoothing. For each token it is a weighted sum of the three statistics."""

    targets: Tensor  # those of ignored tokens are 0
    ignored: Tensor
    smoothing: float
    classes: int

    def per_token(self, statistics: _Statistics) -> Tensor:
        losses = statistics.log_sum_exp.sub(statistics.picked, alpha=1 - self.smoothing)
        if self.smoothing:  # the total is infinite if a class is masked
            losses = losses.sub(statistics.total, alpha=self.smoothing / self.classes)
        return losses.masked_fill(self.ignored, 0)

    def weights(self, shares: Tensor) -> Tensor:
        """The weight of each statistic in a loss to which each token adds its share."""
        return torch.stack([shares, shares * (self.smoothing - 1), shares * -(self.smoothing / self.classes)])


def _reduced(source: Unmade, loss: _CrossEntropy, takes_mean: bool) -> Tensor:
    """The sum or the mean over the tokens that count. A ledger's first loss may take its gradients in forward."""
    form = source.form
    counted = (~loss.ignored).to(wide_type(form.head_dtype))
    count = counted.sum() if takes_mean else None

    def value_of(statistics: _Statistics) -> Tensor:
        total = loss.per_token(statistics).sum()
        return total if count is None else total / count

    ledger = source.product.ledger(form.transform, form.rows)
    if ledger.has_loss:
        return value_of(source.statistics(loss.targets))
    shares = counted if count is None else counted / count.clamp(min=1)
    value = ledger.loss(
        form.rows, loss.targets, loss.weights(shares), lambda stacked: value_of(_Statistics(*stacked.unbind()))
    )
    return source.leaving(value)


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
