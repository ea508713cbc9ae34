"""Which linear layers may be heads, and their operands as the fused loss takes them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autotp.core.layout import layout_of
from autotp.passes import torch_internals as internals
from autotp.passes.placement import WHOLE
from autotp.runtime.split_tensor import SplitTensor, unwrap, wrap

from .chunks import Vocabulary
from .ledger import Habits
from .product import Product, autocasts


def vocabulary_of(linear: Any) -> Vocabulary | None:
    """This rank's part of the layer's outputs, or ``None`` if it is not a head."""
    if "_autotp_vocabulary" not in vars(linear):
        vars(linear).update(_autotp_vocabulary=_find_vocabulary(linear), _autotp_habits=Habits())
    return linear._autotp_vocabulary


def _find_vocabulary(linear: Any) -> Vocabulary | None:
    """A split head is named by the plan. A whole one widens its input, and is not a part of a numbered block.

    Taking another layer for a head does no harm: its output is computed when it is first used.
    """
    layout, bias = (layout_of(internals.parameter_table(linear).get(name)) for name in ("weight", "bias"))
    if layout is None or len(layout.shape) != 2 or (bias and bias.placement != layout.placement):
        return None
    size, width = layout.shape
    if layout.placement == WHOLE:
        is_in_block = any(part.isdigit() for part in layout.name.split(".")[:-2])
        return Vocabulary(size, 0, size) if size > width and not is_in_block else None
    cut, group = layout.placement.cut, layout.mesh["tp"].for_passes
    if not (layout.is_vocabulary and layout.placement.dim == 0 and cut and cut.disjoint):
        return None
    pieces = cut.over(size)
    if any(len(piece.spans) != 1 for piece in pieces):
        return None
    return Vocabulary(size, pieces[group.rank].spans[0][0], max(piece.count for piece in pieces), group)


def product_of(linear: Any, x: Tensor, vocabulary: Vocabulary) -> Product | None:
    """``None`` for operands that only ``F.linear`` itself knows what to do with."""
    weight, bias = linear.weight, linear.bias
    if not (x.layout == torch.strided and not x.is_nested and x.shape[-1:] == weight.shape[1:] and x.numel()):
        return None
    as_whole: Any = _unchanged
    if isinstance(weight, SplitTensor):
        as_whole = functools.partial(wrap, placement=weight.placement, context=weight.context)
    operands = [_operand(each) for each in (x.reshape(-1, x.shape[-1]), weight, bias) if each is not None]
    if not all(_is_ordinary(each) and (each.dtype, each.device) == (operands[0].dtype, x.device) for each in operands):
        return None
    bias = None if bias is None else operands[2]
    return Product(operands[0], operands[1], bias, vocabulary, linear._autotp_habits, as_whole)


def _operand(x: Tensor) -> Tensor:
    """This rank's piece, as autocast would hand it to the product."""
    x = unwrap(x) if isinstance(x, SplitTensor) else x
    is_cast = x.dtype in (torch.float32, torch.bfloat16, torch.float16) and autocasts(x.device)
    return x.to(torch.get_autocast_dtype(x.device.type)) if is_cast else x


def _is_ordinary(x: Tensor) -> bool:
    is_subclass = type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return x.is_floating_point() and x.itemsize > 1 and not is_subclass and not x.is_inference()


def _unchanged(x: Tensor) -> Tensor:
    return x
