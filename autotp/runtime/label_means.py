"""Find the means over labels that a forward takes, and count their labels. ``zero/label_shares.py`` weighs them.

A mean is one of torch's losses with ``reduction="mean"``, the ``mean()`` of what such a loss gave for each label, or a
number that is divided by a count.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autotp.passes import torch_internals as internals
from autotp.zero.label_counts import Mean
from autotp.zero.label_shares import LabelShares

from .outputs import whole

_OVER_CLASSES = {"cross_entropy", "nll_loss"}
_OVER_ELEMENTS = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss", "multilabel_soft_margin_loss"),
    *("hinge_embedding_loss", "margin_ranking_loss", "multi_margin_loss", "multilabel_margin_loss"),
    *("cosine_embedding_loss", "triplet_margin_loss"),
}
_LOSSES = {*_OVER_CLASSES, *_OVER_ELEMENTS, "ctc_loss"}
_LOSS_FUNCTIONS = tuple(getattr(torch.nn.functional, name) for name in sorted(_LOSSES))
_SUMS = {"sum", "count_nonzero"}
_DIVISIONS = {"div", "div_", "divide", "true_divide", "truediv", "itruediv", "__truediv__", "__itruediv__"}
_IN_PLACE = {"div_", "__itruediv__"}
# What code does to a count before it divides by it.
_GUARDS = {"clamp", "clamp_", "clamp_min", "clamp_min_", "clip", "maximum", "max"}
_CASTS = {"to", "type", "type_as", "float", "double", "long", "detach", "clone"}
_ADDITIONS = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_KEEP_COUNTS = _GUARDS | _CASTS | _ADDITIONS | _PRODUCTS
_WATCHED = _LOSSES | _SUMS | _DIVISIONS


class LabelMeans:
    """What one forward has computed towards its means."""

    def __init__(self, shares: LabelShares, is_given_count: bool) -> None:
        self._shares = shares
        self._is_given_count = is_given_count  # so what it divides by is the script's choice
        self._losses = WeakIdKeyDictionary()  # those that are not yet averaged, and what was computed from them
        self._counts = WeakIdKeyDictionary()  # sums without a gradient, each with its value before any guard against 0
        self.is_following = False  # whether there is any of either
        self._is_in_call = False

    @torch.compiler.disable(reason="under dp, backward weighs a mean over labels, so it must be taken between graphs")
    def call(self, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]) -> Any:
        """Make a call of the model's code. A mode of an enclosing module may show the same call again."""
        if self._is_in_call:
            return function(*args, **kwargs)
        self._is_in_call = True
        try:
            return self._follow(function, getattr(function, "__name__", ""), args, kwargs)
        finally:
            self._is_in_call = False

    def _follow(self, function: Callable[..., Any], name: str, args: Any, kwargs: Mapping[str, Any]) -> Any:
        if name in _LOSSES:
            return self._loss(function(*args, **kwargs), name, args, kwargs)
        if name in _DIVISIONS and len(args) == 2 and not kwargs and self._is_mean(*args):
            return self._quotient(args[0], args[1], is_in_place=name in _IN_PLACE)
        counts = self._counts_among(args) if name in _KEEP_COUNTS else []
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor):
            return result
        if result.ndim == 0 and not result.requires_grad:
            self._follow_count(result, name, counts)
        elif self._losses and any(map(self._is_loss, internals.pytree.tree_leaves(args))):
            if name == "mean" and _is_scalar_loss(result):
                return self._weighed(result, result, args[0].numel(), "mean")
            self._losses[result] = True
        return result

    def _loss(self, result: Tensor, name: str, args: Any, kwargs: Mapping[str, Any]) -> Tensor:
        """torch's losses hand on their options by keyword."""
        if not result.requires_grad:
            return result
        if _is_averaged(kwargs) and result.ndim == 0:
            classes = args[0].shape[min(args[0].ndim - 1, 1)] if name in _OVER_CLASSES else 0
            return self._weighed(result, result, _count_of(name, args, kwargs), f"{name} {classes}")
        self._losses[result] = self.is_following = True
        return result

    def _is_loss(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._losses

    def _counts_among(self, args: Any) -> list[Tensor]:
        return [self._counts[value] for value in args if _is_scalar_constant(value) and value in self._counts]

    def _follow_count(self, result: Tensor, name: str, counts: list[Tensor]) -> None:
        if name in _SUMS:
            self._counts[result] = result.clone()
            self.is_following = True
        elif counts:
            self._counts[result] = sum(counts[1:], counts[0]) if name in _ADDITIONS else counts[0]

    def _is_mean(self, total: Any, count: Any) -> bool:
        if self._is_given_count or not _is_scalar_loss(total):
            return False
        if isinstance(count, Tensor):
            return _is_scalar_constant(count) and (count in self._counts or self._is_loss(total))
        return isinstance(count, (int, float)) and self._is_loss(total)

    def _quotient(self, total: Tensor, divisor: Any, is_in_place: bool) -> Tensor:
        """The gradient takes a path on which nothing is divided by zero."""
        count = self._counts.get(divisor, divisor) if isinstance(divisor, Tensor) else divisor
        result = self._weighed(total / (divisor + (divisor == 0)), total.detach() / divisor, count, "quotient")
        if not is_in_place:
            return result
        self._losses.pop(total, None)
        return total.copy_(result)

    def _weighed(self, loss: Tensor, value: Tensor, count: Tensor | float, kind: str) -> Tensor:
        if isinstance(count, Tensor) and count.device == loss.device:
            count = whole(count).detach()
        else:  # it is on the host
            count = torch.full((), float(count), dtype=torch.float64, device=loss.device)
        return self._shares.weighed(loss, Mean(1 + zlib.crc32(kind.encode()), count, value.detach()))


def means_of_forward(shares: LabelShares, kwargs: Mapping[str, Any]) -> LabelMeans | None:
    """For a forward with these keywords, or ``None`` if there is nothing to weigh."""
    if not (shares.is_on and torch.is_grad_enabled()) or internals.recomputing():
        return None
    return LabelMeans(shares, is_given_count=kwargs.get("num_items_in_batch") is not None)


class FindMeans(TorchFunctionMode):
    """Shows the calls of uncompiled code to a ``LabelMeans``."""

    def __init__(self, means: LabelMeans) -> None:
        super().__init__()
        self.means = means

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # a function that the model itself has compiled
            is_watched = function in _LOSS_FUNCTIONS and torch.is_grad_enabled() and _is_averaged(kwargs)
        else:
            is_watched = self.means.is_following or getattr(function, "__name__", "") in _WATCHED
            is_watched = is_watched and not internals.under_transform()
        if not is_watched:
            return function(*args, **kwargs)
        return self.means.call(function, args, kwargs)


def may_take_mean(module: fx.GraphModule) -> bool:
    """Whether a graph that Dynamo has captured has a call that ``FindMeans`` must see."""
    graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
    return any(_may_be_mean(node) for graph in graphs for node in graph.nodes if node.op.startswith("call"))


def _may_be_mean(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", node.target)
    if name in _LOSSES:
        return getattr(node.meta.get("example_value"), "requires_grad", False)
    if name not in _DIVISIONS or len(node.args) != 2:
        return False
    total, count = (each.meta.get("example_value") if isinstance(each, fx.Node) else each for each in node.args)
    return _is_scalar_loss(total) and _is_scalar_constant(count)


def _is_scalar_loss(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.requires_grad


def _is_scalar_constant(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad


def _is_averaged(options: Mapping[str, Any]) -> bool:
    old_spellings = options.get("size_average"), options.get("reduce")
    if old_spellings != (None, None):
        return False not in old_spellings
    return options.get("reduction", "mean") in ("mean", "batchmean")


def _count_of(name: str, args: Any, options: Mapping[str, Any]) -> Tensor | int:
    """What a loss has divided by, or a multiple of that which is the same on all ranks."""
    prediction, target = args[:2]
    if name == "ctc_loss":
        return prediction.shape[1:-1].numel()
    if options.get("reduction") == "batchmean":
        return prediction.shape[:1].numel()
    weight = options.get("weight")
    if name in ("mse_loss", "l1_loss") and weight is not None:
        return weight.detach().sum(dtype=torch.float64)
    if name in _OVER_ELEMENTS:
        return max(prediction.numel(), target.numel())
    if target.is_floating_point():  # a probability for each class
        return target.numel()
    is_label = target != options.get("ignore_index", -100)
    if weight is None:
        return is_label.sum()
    return (weight.detach()[target.long() * is_label] * is_label).sum(dtype=torch.float64)
