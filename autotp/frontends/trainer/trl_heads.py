"""Stand-ins for the two autograd functions by which trl's trainers compute with the output head's weight.

They only save work. Where they cannot answer, trl's own function runs on whole tensors.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autotp.passes.placement import Placement
from autotp.passes.torch_internals import pytree
from autotp.runtime.choices import on_own_pieces
from autotp.runtime.loss.distributions import HeadPiece, divergence, token_statistics
from autotp.runtime.tensors.outputs import Postponed, whole
from autotp.runtime.tensors.split_tensor import SplitTensor, unwrap

Arguments = Mapping[str, Any]
# trl's names for what it may ask for beside the log-probabilities, in the order of its results, and ours.
_OPTIONAL_OUTPUTS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_of_squares",
    "mean_logits": "mean_logit",
    "is_top1": "is_likeliest",
}


class OnWholeTensors:
    """One of trl's autograd functions, whatever its arguments are."""

    def __init__(self, stock: Any) -> None:
        self.stock = stock

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, lambda tensor: whole(_read(tensor)), (args, kwargs))
        return self.stock.apply(*args, **kwargs)


class _OnPieces(OnWholeTensors):
    """For a function whose parameters the list of patches knows. They are taken by their names."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        self.signature = inspect.signature(stock.forward)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        try:
            given = self.signature.bind(None, *map(_read, args), **kwargs)
        except TypeError:
            return super().apply(*args, **kwargs)
        given.apply_defaults()
        return self.on_pieces(given.arguments) or super().apply(*args, **kwargs)

    def on_pieces(self, given: Arguments) -> tuple[Any, ...] | None:
        """The function's results, or ``None`` if they cannot be computed on this rank's part of the vocabulary."""
        raise NotImplementedError


class LogProbabilities(_OnPieces):
    """trl 1.15 added ``outputs``, and 1.17 two lists of words. With them came more results."""

    def on_pieces(self, given: Arguments) -> tuple[Any, ...] | None:
        if "outputs" in given and self.signature.parameters["outputs"].default != tuple(_OPTIONAL_OUTPUTS):
            return None
        head = _head_piece(given["hidden" if "hidden" in given else "last_hidden"], given)
        if head is None:
            return None
        scored = given.get("score_ids")
        with on_own_pieces():
            found = token_statistics(head, given["targets"], given.get("support_ids"), scored)
        if "outputs" not in given:
            return found.log_probability, found.entropy
        optional = [
            getattr(found, ours) if name in given["outputs"] else None for name, ours in _OPTIONAL_OUTPUTS.items()
        ]
        if "score_ids" in given:
            optional.append(None if scored is None else found.scores)
        return found.log_probability, *optional


class Divergence(_OnPieces):
    def on_pieces(self, given: Arguments) -> tuple[Any, ...] | None:
        student = _head_piece(given["student_hidden"], given, "student_")
        teacher = _head_piece(given["teacher_hidden"], given, "teacher_")
        if student and teacher and _spans(given["student_weight"]) == _spans(given["teacher_weight"]):
            return divergence(student, teacher, given["beta"])
        return None


def _read(value: Any) -> Any:
    return value.read() if isinstance(value, Postponed) else value


def _head_piece(x: Tensor, given: Arguments, whose: str = "") -> HeadPiece | None:
    """``None`` unless each rank holds one span of the words, which no other rank holds."""
    weight, bias = given[f"{whose}weight"], given[f"{whose}bias"]
    if not isinstance(weight, SplitTensor) or not _is_by_words(weight.placement, len(weight)):
        return None
    if bias is not None and getattr(bias, "placement", None) != weight.placement:
        return None
    words = given.get("vocab_size") or len(weight)  # rows beyond it only pad the head
    spans, group = _spans(weight), weight.context.tp_group
    if any(start >= words for start, _ in spans):
        return None
    first = spans[group.rank][0]
    x = whole(x)
    if torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return HeadPiece(
        x,
        unwrap(weight)[: words - first].to(x.dtype),
        None if bias is None else unwrap(bias)[: words - first],
        group,
        first,
        words,
        scale=given[f"{whose}logit_scale"],
        cap=given[f"{whose}final_logit_softcapping"],
        temperature=given["temperature"],
    )


def _is_by_words(placement: Placement, words: int) -> bool:
    cut = placement.cut
    if cut is None or placement.dim != 0 or not cut.disjoint:
        return False
    return all(len(piece.spans) == 1 for piece in cut.over(words))


def _spans(weight: SplitTensor) -> list[tuple[int, int]]:
    """The rows that each rank holds."""
    assert weight.placement.cut is not None
    return [piece.spans[0] for piece in weight.placement.cut.over(len(weight))]
