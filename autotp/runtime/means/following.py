"""Follow a forward's uncompiled calls from its labels to their means.

Any tensor that forward is given may be labels. What is computed from it has a *trail*, which ends at a layer. So a
tensor that has both a trail and a gradient compares a prediction with labels. A mean is one of torch's losses with
``reduction="mean"``, the ``mean()`` of such a tensor, its sum over a number, or any scalar over a count.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.runtime.tensors.outputs import whole
from autotp.zero.label_counts import Mean
from autotp.zero.label_shares import LabelShares

from . import calls

_LOSS_FUNCTIONS = tuple(getattr(torch.nn.functional, name) for name in sorted(calls.LOSSES))
_ALWAYS_WATCHED = calls.LOSSES | calls.SUMS | calls.DIVISIONS | calls.JOINS


@dataclass(frozen=True)
class _Trail:
    is_row: bool = False  # it comes from one row of the labels
    row_means: frozenset[Mean] = frozenset()  # the means over single rows that went into it


class Weighs(Protocol):
    def weighed(self, loss: Tensor, mean: Mean) -> Tensor: ...


class LabelMeans:
    """What one forward has computed towards its means."""

    def __init__(self, shares: Weighs, args: Any, kwargs: Mapping[str, Any]) -> None:
        self._shares = shares
        self._is_given_count = kwargs.get("num_items_in_batch") is not None  # so the script chooses the divisor
        self._trails = WeakIdKeyDictionary()
        self._counts = WeakIdKeyDictionary()  # sums without a gradient, each with its value before any guard against 0
        self._sums = WeakIdKeyDictionary()  # losses that were summed, and multiples and sums of those
        self._row_means: list[Mean] = []
        # Means that were taken with gradients off. ``None`` stands for what was computed from one.
        self._unweighed: dict[int, tuple[Tensor, Mean | None]] = {}
        self._is_in_call = False
        for tensor in internals.tensors_in((args, kwargs)):
            if not tensor.requires_grad:
                self._trails[tensor] = _Trail()

    @property
    def unweighed(self) -> list[Mean]:
        """The means that were taken with gradients off."""
        return [mean for _, mean in self._unweighed.values() if mean]

    def is_sum(self, loss: Any) -> bool:
        return loss in self._sums

    def must_see(self, name: str, args: Any) -> bool:
        if name in _ALWAYS_WATCHED or self._unweighed:
            return True
        return any(
            isinstance(each, Tensor) and (each in self._trails or each in self._counts or each in self._sums)
            for each in args
        )

    @torch.compiler.disable(reason="under dp, backward weighs a mean over labels, so it must be taken between graphs")
    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Make a call of the model's code. A mode of an enclosing module may show the same call again."""
        if self._is_in_call:
            return function(*args, **kwargs)
        self._is_in_call = True
        try:
            self.weigh_results_of_functions()
            return self._follow(function, getattr(function, "__name__", ""), args, kwargs)
        finally:
            self._is_in_call = False

    def weigh_results_of_functions(self) -> None:
        """A custom autograd function, such as a reentrant checkpoint, has gradients off until it has returned."""
        if not (self._unweighed and torch.is_grad_enabled()):
            return
        unweighed, self._unweighed = self._unweighed, {}
        for tensor, mean in unweighed.values():
            if not tensor.requires_grad:
                continue
            if mean is None:
                raise UsageError(
                    f"{tensor.grad_fn and tensor.grad_fn.name()} hides a mean over labels inside its result, so dp "
                    "ranks' labels cannot weigh alike. Return it by itself, or checkpoint with use_reentrant=False"
                )
            tensor.copy_(self._shares.weighed(tensor.clone(), mean))

    def _follow(self, function: Callable[..., Any], name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        operands = internals.tensors_in(args[0]) if name in calls.JOINS and args else [*args, *kwargs.values()]
        operands = [each for each in operands if isinstance(each, Tensor)]
        trail = self._trail_of(name, operands)
        if name in calls.LOSSES:
            return self._loss(function(*args, **kwargs), name, args, kwargs, trail or _Trail())
        if name in calls.DIVISIONS and len(args) == 2 and not kwargs and self._is_mean(*args):
            return self._quotient(args[0], args[1], is_in_place=name in calls.IN_PLACE)
        counts = [self._counts[each] for each in operands if each in self._counts] if name in calls.KEEP_COUNTS else []
        result = function(*args, **kwargs)
        if name == "mean" and trail and calls.is_scalar_loss(result):
            count = operands[0].numel()
            if _is_over_labels_or_rows(trail, count):
                return self._weighed(result, result, count, "mean", trail)
        keeps_sum = name in calls.KEEP_COUNTS and operands and all(each in self._sums for each in operands)
        if (name == "sum" or keeps_sum) and calls.is_scalar_loss(result):
            self._sums[result] = True
        if calls.is_scalar_constant(result):
            self._follow_count(result, name, counts)
            if any(id(each) in self._unweighed for each in operands):
                self._follow_unweighed(result, operands)
        if trail:
            if calls.picks_row(name, args, kwargs) and not operands[0].requires_grad:
                trail = _Trail(is_row=True)
            for each in result if isinstance(result, tuple) else (result,):
                if isinstance(each, Tensor):
                    self._trails[each] = trail
        return result

    def _trail_of(self, name: str, operands: list[Tensor]) -> _Trail | None:
        """The trail of a call's result."""
        sources = [each for each in operands if each in self._trails]
        if not sources or name in calls.LAYERS:
            return None
        is_bias = name in calls.ADDITIONS and _has_gradient(operands) and not _has_gradient(sources)
        if is_bias:  # a mask, or the input on a residual path
            return None
        trails = [self._trails[each] for each in sources]
        return _Trail(any(each.is_row for each in trails), frozenset().union(*(each.row_means for each in trails)))

    def _loss(self, result: Tensor, name: str, args: Any, kwargs: Mapping[str, Any], trail: _Trail) -> Tensor:
        if calls.is_averaged(kwargs) and calls.is_scalar_loss(result):
            classes = args[0].shape[min(args[0].ndim - 1, 1)] if name in calls.OVER_CLASSES else 0
            return self._weighed(result, result, calls.count_of(name, args, kwargs), f"{name} {classes}", trail)
        self._trails[result] = trail
        if calls.is_scalar_loss(result):
            self._sums[result] = True
        return result

    def _follow_count(self, result: Tensor, name: str, counts: list[Tensor]) -> None:
        if name in calls.SUMS:
            self._counts[result] = result.clone()
        elif counts:
            self._counts[result] = sum(counts[1:], counts[0]) if name in calls.ADDITIONS else counts[0]

    def _follow_unweighed(self, result: Tensor, operands: list[Tensor]) -> None:
        """A function of a mean alone, such as a cast or a multiple, is weighed as that mean."""
        mean = self._unweighed[id(operands[0])][1] if len(operands) == 1 else None
        self._unweighed[id(result)] = result, mean and Mean(mean.kind, mean.count, result.clone())

    def _is_mean(self, total: Any, count: Any) -> bool:
        if self._is_given_count or not calls.is_scalar_loss(total):
            return False
        if isinstance(count, Tensor):
            return calls.is_scalar_constant(count) and (count in self._counts or total in self._trails)
        trail = self._trails.get(total)
        return trail is not None and isinstance(count, (int, float)) and _is_over_labels_or_rows(trail, count)

    def _quotient(self, total: Tensor, divisor: Any, is_in_place: bool) -> Tensor:
        """The gradient takes a path on which nothing is divided by zero."""
        count = self._counts.get(divisor, divisor) if isinstance(divisor, Tensor) else divisor
        loss, value = total / (divisor + (divisor == 0)), total.detach() / divisor
        result = self._weighed(loss, value, count, "quotient", self._trails.get(total, _Trail()))
        if not is_in_place:
            return result
        self._trails.pop(total, None)
        if result in self._trails:
            self._trails[total] = self._trails[result]
        if id(result) in self._unweighed:
            self._unweighed[id(total)] = total, self._unweighed[id(result)][1]
        return total.copy_(result)

    def _weighed(self, loss: Tensor, value: Tensor, count: Tensor | float, kind: str, trail: _Trail) -> Tensor:
        if isinstance(count, Tensor) and count.device == loss.device:
            count = whole(count).detach()
        else:  # it is on the host
            count = torch.full((), float(count), dtype=torch.float64, device=loss.device)
        if not loss.requires_grad:
            self._unweighed[id(value)] = value, Mean(_number_of(kind), count, value.clone())
            return value
        mean = Mean(_number_of(kind), count, value.detach())
        result = self._shares.weighed(loss, mean)
        for inner in trail.row_means:  # the model averages its rows' means, so each row weighs the same
            inner.is_weighed = False
        if trail.is_row and not trail.row_means:
            self._trails[result] = _Trail(row_means=frozenset([mean]))
            self._add_row_mean(mean)
        return result

    def _add_row_mean(self, mean: Mean) -> None:
        """The mean of a lone row is the batch's. Where there are several, the model has chosen what a row weighs."""
        self._row_means.append(mean)
        if len(self._row_means) > 1:
            first = self._row_means[0]  # it stays, to tell the other ranks that this one has labels
            first.kind, first.count = _number_of("rows"), torch.ones_like(first.count)
            mean.is_weighed = False


def _is_over_labels_or_rows(trail: _Trail, count: float) -> bool:
    """Rows' means that are divided by another number than theirs are only scaled."""
    return len(trail.row_means) in (0, count)


def _number_of(kind: str) -> int:
    return 1 + zlib.crc32(kind.encode())


def _has_gradient(tensors: list[Tensor]) -> bool:
    return any(each.requires_grad for each in tensors)


def means_of_forward(shares: LabelShares, args: Any, kwargs: Mapping[str, Any]) -> LabelMeans | None:
    """For a forward with these arguments, or ``None`` if there is nothing to weigh."""
    if not (shares.is_on and torch.is_grad_enabled()) or internals.recomputing():
        return None
    return LabelMeans(shares, args, kwargs)


class FindMeans(TorchFunctionMode):
    """Shows the calls of uncompiled code to a ``LabelMeans``."""

    def __init__(self, means: LabelMeans) -> None:
        super().__init__()
        self.means = means

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a function that the model itself has compiled
            is_watched = function in _LOSS_FUNCTIONS and torch.is_grad_enabled() and calls.is_averaged(kwargs)
        else:
            is_watched = self.means.must_see(getattr(function, "__name__", ""), args)
            is_watched = is_watched and not internals.under_transform()
        if not is_watched:
            return function(*args, **kwargs)
        return self.means.call(function, args, kwargs)
