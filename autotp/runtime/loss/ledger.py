"""The statistics that a script has taken of one head's logits, and their one backward.

A script may ask in parts: a sequence at a time, or the log-sum-exp apart from the picked logit. Each answer is a
value that was computed without autograd, plus zeros that come from one autograd node. That node so receives the
gradients of all answers, and makes the logits again once for all of them.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.passes.spans import Spans

from .chunks import Gradients, Head, Needs, Vocabulary, wide_type
from .kernels import Transform

_NO_TARGET = -1


@dataclass
class Habits:
    """What a head remembers from step to step, to judge whether gradients taken in forward will be of use.

    It decides when work is done. The collectives are the same either way, so ranks need not agree on it.
    """

    loss_was_alone: bool = True  # in the last backward nothing else, such as a z-loss, sent gradients to the logits
    waiting: weakref.ref[Gradients] | None = None  # they are as large as the weight, so only one set may wait

    @property
    def takes_gradients_early(self) -> bool:
        return self.loss_was_alone and (self.waiting is None or self.waiting() is None)


@dataclass
class _Loss:
    """A weighted sum of statistics, so that their gradients are known but for one factor."""

    rows: Spans
    weights: Tensor
    gradients: Gradients | None = None


@dataclass
class _Entries:
    """What backward needs. It holds neither the node's inputs nor its outputs, which would outlive backward."""

    vocabulary: Vocabulary
    transform: Transform
    habits: Habits
    on_backward: Callable[[], None]
    statistics: Tensor
    targets: Tensor
    measured: Spans = Spans()  # noqa: RUF009
    targeted: Spans = Spans()  # noqa: RUF009
    loss: _Loss | None = None

    def head(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Spans) -> Head:
        return Head(_take(x.detach(), rows, 0), weight, bias, self.vocabulary, self.transform)


class Ledger:
    """``rows`` always name tokens, as rows of ``x``. A row has room for one target."""

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Tensor | None],
        vocabulary: Vocabulary,
        transform: Transform,
        habits: Habits,
        on_backward: Callable[[], None],
    ) -> None:
        x = operands[0]
        statistics = x.new_empty(3, x.shape[0], dtype=wide_type(x.dtype))
        targets = x.new_full(x.shape[:1], _NO_TARGET, dtype=torch.long)
        self._operands = operands
        self._entries = _Entries(vocabulary, transform, habits, on_backward, statistics, targets)
        self._needs = Needs(*(each is not None and each.requires_grad for each in operands))
        self._zeros, self._zero = _Backward.apply(*operands, self._entries)

    def has_room(self, rows: Spans) -> bool:
        """For targets of these rows."""
        return not rows & self._entries.targeted

    @property
    def has_loss(self) -> bool:
        return self._entries.loss is not None

    def statistics(self, rows: Spans, targets: Tensor | None) -> Tensor:
        entries = self._entries
        if targets is not None or not rows <= entries.measured:
            head = entries.head(*self._operands, rows)
            self._enter(rows, head.statistics(self._targets(rows, targets)))
        return _take(entries.statistics, rows, 1) + _take(self._zeros, rows, 1)

    def loss(self, rows: Spans, targets: Tensor, weights: Tensor, value_of: Callable[[Tensor], Tensor]) -> Tensor:
        """``value_of(statistics)``, which must be their sum with these ``weights``."""
        entries, habits = self._entries, self._entries.habits
        entries.loss = loss = _Loss(rows, weights)
        head, targets = entries.head(*self._operands, rows), self._targets(rows, targets)
        if self._zero.requires_grad and not entries.measured and habits.takes_gradients_early:
            statistics, loss.gradients = head.statistics_and_gradients(targets, weights, self._needs)
            habits.waiting = weakref.ref(loss.gradients)
        else:
            statistics = head.statistics(targets)
        self._enter(rows, statistics)
        return value_of(statistics) + self._zero

    def _targets(self, rows: Spans, new: Tensor | None) -> Tensor:
        if new is None:
            return _take(self._entries.targets, rows, 0)
        _put(self._entries.targets, rows, 0, new)
        self._entries.targeted |= rows
        return new.contiguous()

    def _enter(self, rows: Spans, statistics: Tensor) -> None:
        _put(self._entries.statistics, rows, 1, statistics)
        self._entries.measured |= rows


class _Backward(torch.autograd.Function):
    """Gives zeros for all statistics and for the loss. Backward: the head's gradients, with ``x``'s all-reduced."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, entries: _Entries) -> tuple[Tensor, Tensor]:
        ctx.entries = entries
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias)
        return torch.zeros_like(entries.statistics), entries.statistics.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grads: Tensor | None, grad_loss: Tensor | None) -> Any:
        entries: _Entries = ctx.entries
        x, weight, bias = ctx.saved_tensors  # under ZeRO this may gather, so no path leaves it out
        entries.on_backward()
        loss, early = entries.loss, None
        if loss is not None:
            early, loss.gradients = loss.gradients, None  # they are scaled in place, so they serve once
            entries.habits.loss_was_alone = grads is None
        if grads is None and grad_loss is None:
            return None, None, None, None
        if loss is not None and early is not None and grads is None:
            rows = loss.rows
            head = Head(x, weight, bias, entries.vocabulary, entries.transform)
            grad_x, grad_weight, grad_bias = early.finish(head, grad_loss)
        else:
            del early
            if loss is not None and grad_loss is not None:
                from_loss = _spread(loss.weights * grad_loss, loss.rows, 1, x.shape[0])
                grads = from_loss if grads is None else grads + from_loss
            assert grads is not None
            rows = entries.measured
            head = entries.head(x, weight, bias, rows)
            grad_x, grad_weight, grad_bias = head.gradients(
                _take(entries.targets, rows, 0),
                _take(entries.statistics[0], rows, 0),
                _take(grads, rows, 1).contiguous(),
                Needs(*ctx.needs_input_grad[:3]),
            ).finish(head)
        return None if grad_x is None else _spread(grad_x, rows, 0, x.shape[0]), grad_weight, grad_bias, None


def _take(x: Tensor, rows: Spans, dim: int) -> Tensor:
    if rows.count == x.shape[dim]:
        return x
    if len(rows.spans) == 1:
        return x.narrow(dim, rows.spans[0][0], rows.count)
    return x.index_select(dim, _indices(rows, x.device))


def _put(x: Tensor, rows: Spans, dim: int, values: Tensor) -> None:
    if len(rows.spans) == 1:
        _take(x, rows, dim).copy_(values)
    else:
        x.index_copy_(dim, _indices(rows, x.device), values)


def _spread(values: Tensor, rows: Spans, dim: int, length: int) -> Tensor:
    """``values`` at their rows, and zeros at the others."""
    if rows.count == length:
        return values
    result = values.new_zeros(*values.shape[:dim], length, *values.shape[dim + 1 :])
    _put(result, rows, dim, values)
    return result


@functools.lru_cache(maxsize=16)
def _indices(rows: Spans, device: torch.device) -> Tensor:
    """Made on the device, since a copy from the host would wait for it."""
    everything = torch.arange(rows.spans[-1][1], device=device)
    return torch.cat([everything[start:stop] for start, stop in rows])
