"""Which linear layers may be heads, and their operands as the fused loss takes them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.layout import Layout, layout_of
from autotp.passes import torch_internals as internals
from autotp.passes.placement import WHOLE
from autotp.runtime.tensors.distributions import Stripes
from autotp.runtime.tensors.outputs import unchanged, whole
from autotp.runtime.tensors.split_tensor import SplitTensor, own_part, stripe_of, unwrap, wrap

from .chunks import Vocabulary
from .ledger import Habits
from .product import Product, autocasts
from .tokens import StripedTokens, Tokens


@dataclass
class HeadLayer:
    """A linear layer that may be a head. Taking another for one does no harm: its output is made when it is used."""

    vocabulary: Vocabulary  # this rank's part of its outputs
    habits: Habits = field(default_factory=Habits)

    @staticmethod
    def of(module: nn.Module) -> HeadLayer | None:
        vocabulary = _find_vocabulary(module) if type(module).forward is nn.Linear.forward else None
        return HeadLayer(vocabulary) if vocabulary else None


def _find_vocabulary(linear: Any) -> Vocabulary | None:
    parameters = internals.parameter_table(linear)
    weight = layout_of(parameters.get("weight"))
    bias = layout_of(parameters.get("bias"))
    if weight is None or len(weight.shape) != 2:
        return None
    if bias is not None and bias.placement != weight.placement:
        return None
    return _whole_vocabulary(weight) if weight.placement == WHOLE else _split_vocabulary(weight)


def _whole_vocabulary(weight: Layout) -> Vocabulary | None:
    """A whole head widens its input, and is not a part of a numbered block."""
    size, width = weight.shape
    enclosing_modules = weight.name.split(".")[:-2]
    if size <= width or any(name.isdigit() for name in enclosing_modules):
        return None
    return Vocabulary(size, first=0, widest=size)


def _split_vocabulary(weight: Layout) -> Vocabulary | None:
    """A split head is named by the plan, and each rank holds one span of its outputs that no other rank holds."""
    cut = weight.placement.cut
    if not (weight.is_vocabulary and weight.placement.dim == 0 and cut and cut.disjoint):
        return None
    size = weight.shape[0]
    pieces = cut.over(size)
    if any(len(piece.spans) != 1 for piece in pieces):
        return None
    group = weight.mesh["tp"].for_passes
    first, _ = pieces[group.rank].spans[0]
    return Vocabulary(size, first, widest=max(piece.count for piece in pieces), group=group)


def product_of(linear: Any, head: HeadLayer, x: Tensor) -> Product | None:
    """The call of a head on ``x``. It is ``None`` for operands that only ``F.linear`` knows what to do with."""
    weight, bias = linear.weight, linear.bias
    is_dense = x.layout == torch.strided and not x.is_nested
    if not is_dense or x.shape[-1:] != weight.shape[1:] or x.numel() == 0:
        return None
    as_whole: Callable[[Tensor], Tensor] = unchanged
    if isinstance(weight, SplitTensor):
        as_whole = functools.partial(wrap, distribution=weight.distribution, context=weight.context)

    tokens = Tokens(x.shape[:-1].numel())
    stripe = stripe_of(x)
    if isinstance(x, SplitTensor) and stripe and stripe.dim == x.ndim - 2 and stripe.inner == 1:
        tokens = StripedTokens(tokens.count, stripe.at(0), x.context)
        x = own_part(x, Stripes(stripe), x.context)
    rows = _operand(whole(x).reshape(-1, x.shape[-1]))
    weight = _operand(weight)
    bias = None if bias is None else _operand(bias)
    for operand in (rows, weight, bias):
        if operand is None:
            continue
        if not _is_ordinary(operand) or operand.dtype != rows.dtype or operand.device != x.device:
            return None
    return Product(rows, weight, bias, head.vocabulary, tokens, head.habits, as_whole)


def _operand(tensor: Tensor) -> Tensor:
    """This rank's piece, as autocast would hand it to the product."""
    piece = unwrap(tensor) if isinstance(tensor, SplitTensor) else tensor
    is_cast = piece.dtype in (torch.float32, torch.bfloat16, torch.float16) and autocasts(piece.device)
    return piece.to(torch.get_autocast_dtype(piece.device.type)) if is_cast else piece


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether it holds plain floating-point numbers of 16 bits or more, which autograd can save."""
    is_subclass = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.is_floating_point() and tensor.itemsize > 1 and not is_subclass and not tensor.is_inference()
