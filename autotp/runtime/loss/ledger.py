"""The statistics that a script has taken of one head's logits, and their one backward.

A script may ask in parts: a sequence at a time, or the log-sum-exp apart from the picked logit. Each answer is a
value that was computed without autograd, plus zeros that come from one autograd node. That node so receives the
gradients of all answers, and makes the logits again once for all of them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.passes.spans import Spans

from .chunks import Gradients, Head, Needs, Vocabulary, wide_type
from .kernels import STATISTICS, Transform
from .rows import put_rows, spread_rows, take_rows
from .tokens import Tokens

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
        others_wait = self.waiting is not None and self.waiting() is not None
        return self.loss_was_alone and not others_wait


@dataclass
class _Loss:
    """A loss that is a weighted sum of statistics, so that their gradients are known but for one factor."""

    rows: Spans
    weights: Tensor
    early_gradients: Gradients | None = None  # those that were taken in forward


@dataclass
class _Entries:
    """What backward needs. It holds neither the node's inputs nor its outputs, which would outlive backward."""

    vocabulary: Vocabulary
    tokens: Tokens
    transform: Transform
    habits: Habits
    on_backward: Callable[[], None]
    statistics: Tensor
    targets: Tensor
    measured: Spans = Spans()  # the rows that have statistics  # noqa: RUF009
    targeted: Spans = Spans()  # the rows that have a target  # noqa: RUF009
    loss: _Loss | None = None

    def head(self, x: Tensor, weight: Tensor, bias: Tensor | None, rows: Spans) -> Head:
        """The head for some of the tokens."""
        return self.tokens.head((x, weight, bias), self.vocabulary, self.transform, rows)


class Ledger:
    """Answers requests for statistics of one product, and keeps what backward needs of them.

    ``rows`` always name tokens, as rows of the head's whole input. A row has room for one target.
    """

    def __init__(
        self,
        operands: tuple[Tensor, Tensor, Tensor | None],
        vocabulary: Vocabulary,
        tokens: Tokens,
        transform: Transform,
        habits: Habits,
        on_backward: Callable[[], None],
    ) -> None:
        x, weight, bias = operands
        statistics = x.new_empty(STATISTICS, tokens.count, dtype=wide_type(x.dtype))
        targets = x.new_full((tokens.count,), _NO_TARGET, dtype=torch.long)
        self._operands = operands
        self._entries = _Entries(vocabulary, tokens, transform, habits, on_backward, statistics, targets)
        self._needs = Needs(x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad)
        self._zero_statistics, self._zero_loss = _LedgerNode.apply(x, weight, bias, self._entries)

    def has_room(self, rows: Spans) -> bool:
        """Whether none of these rows has a target yet."""
        return not rows & self._entries.targeted

    @property
    def has_loss(self) -> bool:
        return self._entries.loss is not None

    def statistics(self, rows: Spans, targets: Tensor | None) -> Tensor:
        """The statistics of some rows, with their gradient. Without new targets, known ones are not computed again."""
        entries = self._entries
        missing = rows - entries.measured if targets is None else rows
        if missing:
            head = entries.head(*self._operands, missing)
            targets = take_rows(entries.targets, missing, 0) if targets is None else self._enter_targets(rows, targets)
            self._enter_statistics(missing, head.statistics(targets))
        return take_rows(entries.statistics, rows, 1) + take_rows(self._zero_statistics, rows, 1)

    def loss(self, rows: Spans, targets: Tensor, weights: Tensor, value_of: Callable[[Tensor], Tensor]) -> Tensor:
        """The loss ``value_of(statistics)``, which must be the sum of the statistics times these ``weights``."""
        entries = self._entries
        habits = entries.habits
        entries.loss = loss = _Loss(rows, weights)
        head = entries.head(*self._operands, rows)
        targets = self._enter_targets(rows, targets)
        if self._zero_loss.requires_grad and not entries.measured and habits.takes_gradients_early:
            statistics, loss.early_gradients = head.statistics_and_gradients(targets, weights, self._needs)
            habits.waiting = weakref.ref(loss.early_gradients)
        else:
            statistics = head.statistics(targets)
        self._enter_statistics(rows, statistics)
        return value_of(statistics) + self._zero_loss

    def _enter_targets(self, rows: Spans, targets: Tensor) -> Tensor:
        """Note the targets, and return them as the kernels take them."""
        put_rows(self._entries.targets, rows, 0, targets)
        self._entries.targeted |= rows
        return targets.contiguous()

    def _enter_statistics(self, rows: Spans, statistics: Tensor) -> None:
        put_rows(self._entries.statistics, rows, 1, statistics)
        self._entries.measured |= rows


class _LedgerNode(torch.autograd.Function):
    """Gives zeros for all statistics and for the loss. Backward: the head's gradients, with ``x``'s all-reduced."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, entries: _Entries) -> tuple[Tensor, Tensor]:
        ctx.entries = entries
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias)
        return torch.zeros_like(entries.statistics), entries.statistics.new_zeros(())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_statistics: Tensor | None, grad_loss: Tensor | None) -> Any:
        entries: _Entries = ctx.entries
        x, weight, bias = ctx.saved_tensors  # under ZeRO this may gather, so no path leaves it out
        entries.on_backward()
        early = _take_early_gradients(entries, loss_is_alone=grad_statistics is None)
        if grad_statistics is None and grad_loss is None:
            return None, None, None, None

        if entries.loss is not None and early is not None:
            rows = entries.loss.rows
            head = Head(x, weight, bias, entries.vocabulary, entries.transform)
            gradients = early.finish(head, grad_loss)
        else:
            rows = entries.measured
            head = entries.head(x, weight, bias, rows)
            grads = _add_gradient_of_loss(entries, grad_statistics, grad_loss)
            gradients = head.gradients(
                targets=take_rows(entries.targets, rows, 0),
                log_sum_exp=take_rows(entries.statistics[0], rows, 0),
                grads=take_rows(grads, rows, 1).contiguous(),
                needs=Needs(*ctx.needs_input_grad[:3]),
            ).finish(head)
        return *entries.tokens.gradients(gradients, rows), None


def _take_early_gradients(entries: _Entries, loss_is_alone: bool) -> Gradients | None:
    """The gradients that forward took, if they are all that is wanted. Either way the ledger lets go of them."""
    loss = entries.loss
    if loss is None:
        return None
    early = loss.early_gradients
    loss.early_gradients = None  # they are scaled in place, so they serve once
    entries.habits.loss_was_alone = loss_is_alone
    return early if loss_is_alone else None


def _add_gradient_of_loss(entries: _Entries, grad_statistics: Tensor | None, grad_loss: Tensor | None) -> Tensor:
    """The gradient of the statistics of all tokens, with what reaches them through the loss."""
    if entries.loss is None or grad_loss is None:
        assert grad_statistics is not None
        return grad_statistics
    tokens = entries.statistics.shape[1]
    from_loss = spread_rows(entries.loss.weights * grad_loss, entries.loss.rows, 1, tokens)
    return from_loss if grad_statistics is None else grad_statistics + from_loss
