"""What torch's calls mean to the search for means, by their names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

OVER_CLASSES = {"cross_entropy", "nll_loss"}
_OVER_ELEMENTS = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss", "multilabel_soft_margin_loss"),
    *("hinge_embedding_loss", "margin_ranking_loss", "multi_margin_loss", "multilabel_margin_loss"),
    *("cosine_embedding_loss", "triplet_margin_loss"),
}
LOSSES = {*OVER_CLASSES, *_OVER_ELEMENTS, "ctc_loss"}
SUMS = {"sum", "count_nonzero"}
DIVISIONS = {"div", "div_", "divide", "true_divide", "truediv", "itruediv", "__truediv__", "__itruediv__"}
IN_PLACE = {"div_", "__itruediv__"}
ADDITIONS = {"add", "add_", "iadd", "__add__", "__radd__", "__iadd__"}
JOINS = {"stack", "cat", "concat", "concatenate"}
# What code does to a count before it divides by it.
_GUARDS = {"clamp", "clamp_", "clamp_min", "clamp_min_", "clip", "maximum", "max"}
_CASTS = {"to", "type", "type_as", "float", "double", "long", "detach", "clone"}
KEEP_COUNTS = _GUARDS | _CASTS | ADDITIONS | {"mul", "__mul__", "__rmul__"}
# What comes out of these is a prediction, whatever went in.
LAYERS = {
    *("linear", "bilinear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("embedding", "embedding_bag", "lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}


def is_scalar_loss(value: Any) -> bool:
    """Gradients are off inside a custom autograd function, whose result gets one afterwards."""
    if not isinstance(value, Tensor) or value.ndim:
        return False
    return value.requires_grad or (value.is_floating_point() and not torch.is_grad_enabled())


def is_scalar_constant(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and not value.requires_grad


def is_averaged(options: Mapping[str, Any]) -> bool:
    """torch's losses hand on their options by keyword."""
    old_spellings = options.get("size_average"), options.get("reduce")
    if old_spellings != (None, None):
        return False not in old_spellings
    return options.get("reduction", "mean") in ("mean", "batchmean")


def picks_row(name: str, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call takes one row of a tensor, or each by itself as a loop over the tensor does."""
    if name == "unbind":
        return (args[1] if len(args) > 1 else kwargs.get("dim", 0)) == 0
    if name != "__getitem__":
        return False
    index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    if isinstance(index, slice):
        return isinstance(index.start, int) and isinstance(index.stop, int) and index.stop == index.start + 1
    return isinstance(index, int)


def count_of(name: str, args: Any, options: Mapping[str, Any]) -> Tensor | int:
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
