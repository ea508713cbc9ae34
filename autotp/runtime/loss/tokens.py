"""Which tokens of a head's input this rank has: all of them, or under cp a stripe."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from autotp.passes.context.moves import Mover
from autotp.passes.context.stripes import Stripe
from autotp.passes.placement import WHOLE
from autotp.passes.spans import Spans
from autotp.runtime.context import Context
from autotp.runtime.tensors.distributions import Stripes
from autotp.runtime.tensors.split_tensor import wrap

from .chunks import Gradients, Head, Needs, Vocabulary
from .kernels import Transform
from .rows import spread_rows, take_rows

Operands = tuple[Tensor, Tensor, Tensor | None]  # the head's input, weight and bias
Grads = tuple[Tensor | None, ...]  # of those


@dataclass(frozen=True)
class Tokens:
    """The input has a row for each token."""

    count: int

    def as_whole(self, x: Tensor) -> Tensor:
        return x

    def own(self, grad: Tensor) -> Tensor:
        """Of a gradient with a row for each token, the rows that this rank answers for."""
        return grad

    def head(self, operands: Operands, vocabulary: Vocabulary, transform: Transform, rows: Spans) -> Head:
        """The head for some of the tokens."""
        x, weight, bias = operands
        return Head(take_rows(x.detach(), rows, 0), weight, bias, vocabulary, transform)

    def gradients(self, grads: Grads, rows: Spans) -> Grads:
        """The operands' gradients, from those that the head for these rows gave."""
        grad_x, *others = grads
        return None if grad_x is None else spread_rows(grad_x, rows, 0, self.count), *others


@dataclass(frozen=True)
class StripedTokens(Tokens):
    """The input has the rows of this rank's stripe of each sequence. Statistics are gathered, so all ranks have all."""

    stripe: Stripe  # along dimension 0
    context: Context

    def as_whole(self, x: Tensor) -> Tensor:
        return wrap(x, Stripes(self.stripe), self.context)

    def own(self, grad: Tensor) -> Tensor:
        mover = Mover(self.context.cp_group)
        return mover.without_padding(mover.move(grad, WHOLE, self.stripe), self.stripe)

    def head(self, operands: Operands, vocabulary: Vocabulary, transform: Transform, rows: Spans) -> Head:
        x, weight, bias = operands
        first, last = self._sequences(rows)
        length = self.stripe.length
        x = take_rows(x.detach(), self._local_rows(rows), 0)
        within = rows.shift(-first * length)
        mover = Mover(self.context.cp_group)
        return _StripedHead(x, weight, bias, vocabulary, transform, mover, self.stripe, within, (last - first) * length)

    def gradients(self, grads: Grads, rows: Spans) -> Grads:
        grad_x, *of_weights = grads
        if grad_x is not None:
            local_count = self.count // self.stripe.length * self.stripe.rows
            grad_x = spread_rows(grad_x, self._local_rows(rows), 0, local_count)
        ranks = self.context.mesh["cp"].size  # each has a term of a weight's gradient, and ZeRO takes their mean
        return grad_x, *(None if grad is None else grad.mul_(ranks) for grad in of_weights)

    def _sequences(self, rows: Spans) -> tuple[int, int]:
        """The first sequence that these rows touch, and the one after the last."""
        touched = rows.coarsen(self.stripe.length).spans
        return touched[0][0], touched[-1][1]

    def _local_rows(self, rows: Spans) -> Spans:
        return Spans.span(*self._sequences(rows)).scale(self.stripe.rows)


@dataclass
class _StripedHead(Head):
    """Its ``x`` is a stripe of some sequences with ``count`` tokens. It answers for ``rows`` of those."""

    mover: Mover
    stripe: Stripe
    rows: Spans
    count: int

    def statistics(self, targets: Tensor) -> Tensor:
        return self._of_all_ranks(super().statistics(self._own(targets)))

    def gradients(self, targets: Tensor, log_sum_exp: Tensor, grads: Tensor, needs: Needs) -> Gradients:
        is_asked = self._own(torch.ones_like(targets, dtype=torch.bool))
        no_probability = torch.finfo(log_sum_exp.dtype).max / 4
        own_log_sum_exp = self._own(log_sum_exp).where(is_asked, no_probability)
        return super().gradients(self._own(targets), own_log_sum_exp, self._own_grads(grads), needs)

    def statistics_and_gradients(self, targets: Tensor, grads: Tensor, needs: Needs) -> tuple[Tensor, Gradients]:
        statistics, gradients = super().statistics_and_gradients(self._own(targets), self._own_grads(grads), needs)
        return self._of_all_ranks(statistics), gradients

    def _own(self, values: Tensor) -> Tensor:
        """The last dimension counts the rows that were asked for. The stripe has zeros for the others."""
        dim = values.ndim - 1
        return self.mover.move(spread_rows(values, self.rows, dim, self.count), WHOLE, self.stripe.at(dim)).contiguous()

    def _own_grads(self, grads: Tensor) -> Tensor:
        return self.mover.without_padding(self._own(grads), self.stripe.at(1))

    def _of_all_ranks(self, statistics: Tensor) -> Tensor:
        return take_rows(self.mover.move(statistics, self.stripe.at(1), WHOLE), self.rows, 1)
