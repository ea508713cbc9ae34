"""Stand-ins for the two autograd functions by which trl's trainers compute with the output head's weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autotp.core.layout import layout_of
from autotp.passes.placement import Placement
from autotp.runtime.choices import on_own_pieces
from autotp.runtime.context import context_of
from autotp.runtime.loss.distributions import HeadPiece, divergence, token_statistics
from autotp.runtime.outputs import Postponed, whole
from autotp.runtime.outside.parts import part_of
from autotp.runtime.outside.whole_tensor import piece_of_parameter
from autotp.runtime.split_tensor import SplitTensor, unwrap, wrap


class LogProbabilities:
    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def apply(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        cap: float | None,
        scale: float,
        *later: Any,
    ) -> Any:
        """trl 1.15 added the names of the wanted outputs, and 1.17 two lists of words. With them came more results."""
        x, weight, bias = map(_as_in_forward, (x, weight, bias))
        head = _head_piece(x, weight, bias, scale, cap, temperature)
        if head is None:
            settings = (temperature, chunk_size, cap, scale, *later)
            return self.stock.apply(*map(_whole, (x, weight, bias)), targets, *settings)
        support, scored = later[1:] or (None, None)
        with on_own_pieces():
            found = token_statistics(head, targets, support, scored)
        if not later:
            return found.log_probability, found.entropy
        optional = {
            "entropy": found.entropy,
            "log_sum_sq_probs": found.log_sum_of_squares,
            "mean_logits": found.mean_logit,
            "is_top1": found.is_likeliest,
        }
        wanted = [value if name in later[0] else None for name, value in optional.items()]
        if later[1:]:
            wanted.append(None if scored is None else found.scores)
        return found.log_probability, *wanted


class Divergence:
    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def apply(self, *arguments: Any) -> Any:
        operands = list(map(_as_in_forward, arguments[:6]))
        beta, temperature, student_scale, student_cap, teacher_scale, teacher_cap = arguments[6:]
        x, weight, bias, teacher_x, teacher_weight, teacher_bias = operands
        student = _head_piece(x, weight, bias, student_scale, student_cap, temperature)
        teacher = _head_piece(teacher_x, teacher_weight, teacher_bias, teacher_scale, teacher_cap, temperature)
        if student and teacher and weight.placement == teacher_weight.placement:
            return divergence(student, teacher, beta)
        return self.stock.apply(*map(_whole, operands), *arguments[6:])


def _as_in_forward(tensor: Any) -> Any:
    """Distillation reads the heads outside their models' forwards, and so gets the parameters themselves."""
    if isinstance(tensor, Postponed):
        return tensor.read()
    layout, context = layout_of(tensor), context_of(tensor)
    if layout is None or context is None or part_of(tensor) is None:
        return tensor
    piece = piece_of_parameter(tensor)
    return wrap(piece, layout.placement, context) if layout.placement.cut else piece


def _whole(tensor: Any) -> Any:
    return None if tensor is None else whole(tensor)


def _head_piece(
    x: Tensor, weight: Tensor, bias: Tensor | None, scale: float, cap: float | None, temperature: float
) -> HeadPiece | None:
    """``None`` unless each rank holds one span of the words, which no other rank holds."""
    if not isinstance(weight, SplitTensor) or not _is_by_words(weight.placement, len(weight)):
        return None
    if bias is not None and getattr(bias, "placement", None) != weight.placement:
        return None
    assert weight.placement.cut is not None
    group = weight.context.tp_group
    ((first, _),) = weight.placement.cut.over(len(weight))[group.rank].spans
    x = whole(x)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    own_bias = unwrap(bias) if isinstance(bias, SplitTensor) else None
    return HeadPiece(x, unwrap(weight).to(x.dtype), own_bias, group, first, len(weight), scale, cap, temperature)


def _is_by_words(placement: Placement, words: int) -> bool:
    cut = placement.cut
    if cut is None or placement.dim != 0 or not cut.disjoint:
        return False
    return all(len(piece.spans) == 1 for piece in cut.over(words))
