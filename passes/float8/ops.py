"""The ops that stand for float8 products in a graph of whole tensors.

They take 16-bit operands and their scales, so cp and tp move and cut them as they do any product's. Only then, at one
rank's sizes, does ``kernels.py`` turn them into casts, padding and torch's kernels.
"""

from __future__ import annotations

import torch
from torch import Tensor


@torch.library.custom_op("autotp_graph::absmax", mutates_args=())
def absmax(x: Tensor, dim: list[int]) -> Tensor:
    """The largest magnitude along these dimensions, which are kept."""
    raise AssertionError("the pass removes this op")


@torch.library.custom_op("autotp_graph::float8_mm", mutates_args=())
def float8_mm(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    left_type: torch.dtype,
    right_type: torch.dtype,
    by_row: bool,
    fast_accumulation: bool,
) -> Tensor:
    """``left @ right``. With ``by_row``, each row of the left and each column of the right has a scale."""
    raise AssertionError("the pass removes this op")


@torch.library.custom_op("autotp_graph::float8_grouped_mm", mutates_args=())
def float8_grouped_mm(
    left: Tensor, right: Tensor, offs: Tensor, left_scale: Tensor | None, right_scale: Tensor | None
) -> Tensor:
    """As ``_grouped_mm``. The experts' gradient is given no scales: it sums over rows, which no rank cuts."""
    raise AssertionError("the pass removes this op")


@absmax.register_fake
def _(x: Tensor, dim: list[int]) -> Tensor:
    return x.new_empty([1 if index in dim else size for index, size in enumerate(x.shape)])


@float8_mm.register_fake
def _(left: Tensor, right: Tensor, *_: object) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


@float8_grouped_mm.register_fake
def _(left: Tensor, right: Tensor, offs: Tensor, *_: object) -> Tensor:
    experts = offs.shape if right.ndim == 2 else ()
    return left.new_empty(*experts, left.shape[0], right.shape[-1])


ABSMAX = torch.ops.autotp_graph.absmax.default
FLOAT8_MM = torch.ops.autotp_graph.float8_mm.default
FLOAT8_GROUPED_MM = torch.ops.autotp_graph.float8_grouped_mm.default
