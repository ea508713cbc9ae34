"""Which tokens of a head's input this rank has: all of them, or under cp a stripe."""

from __future__ import annotations

from dataclasses import dataclass

import numpy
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
from .rows import numbers_of, spans_of, spread_rows, take_rows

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
        own = self._local_rows(rows)
        x = take_rows(x.detach(), own, 0)
        return _StripedHead(x, weight, bias, vocabulary, transform, self, Mover(self.context.cp_group), rows, own)

    def gradients(self, grads: Grads, rows: Spans) -> Grads:
        grad_x, *of_weights = grads
        if grad_x is not None:
            grad_x = spread_rows(grad_x, self._local_rows(rows), 0, self.local_count)
        ranks = self.context.mesh["cp"].size  # each has a term of a weight's gradient, and ZeRO takes their mean
        return grad_x, *(None if grad is None else grad.mul_(ranks) for grad in of_weights)

    @property
    def local_count(self) -> int:
        return self.count // self.stripe.length * self.stripe.rows

    def _local_rows(self, rows: Spans) -> Spans:
        """Where this rank has these tokens. If it has none, it computes one row for nothing."""
        is_asked = numpy.zeros(self.count, bool)
        is_asked[numbers_of(rows)] = True
        columns = Mover(self.context.cp_group).tokens(self.stripe, torch.device("cpu")).numpy()
        numbers = numpy.flatnonzero(is_asked.reshape(-1, self.stripe.length).take(columns, 1, mode="clip"))
        return spans_of(numbers) if len(numbers) else Spans.span(0, 1)


@dataclass
class _StripedHead(Head):
    """It answers for ``rows`` of all tokens. Its ``x`` has those that lie in this rank's stripe, at ``own``."""

    tokens: StripedTokens
    mover: Mover
    rows: Spans
    own: Spans

    def statistics(self, targets: Tensor) -> Tensor:
        return self._of_all_ranks(super().statistics(self._own(targets)))

    def gradients(self, targets: Tensor, log_sum_exp: Tensor, grads: Tensor, needs: Needs) -> Gradients:
        is_asked = self._own(torch.ones_like(targets, dtype=torch.bool))
        no_probability = torch.finfo(log_sum_exp.dtype).max / 4
        own_log_sum_exp = self._own(log_sum_exp).where(is_asked, no_probability)
        return super().gradients(self._own(targets), own_log_sum_exp, self._own(grads, is_summed=True), needs)

    def statistics_and_gradients(self, targets: Tensor, grads: Tensor, needs: Needs) -> tuple[Tensor, Gradients]:
        statistics, gradients = super().statistics_and_gradients(
            self._own(targets), self._own(grads, is_summed=True), needs
        )
        return self._of_all_ranks(statistics), gradients

    def _own(self, values: Tensor, is_summed: bool = False) -> Tensor:
        """The last dimension counts the rows that were asked for. The stripe has zeros for the others."""
        dim = values.ndim - 1
        stripe = self.tokens.stripe.at(dim)
        local = self.mover.move(spread_rows(values, self.rows, dim, self.tokens.count), WHOLE, stripe)
        return take_rows(self.mover.without_padding(local, stripe) if is_summed else local, self.own, dim).contiguous()

    def _of_all_ranks(self, statistics: Tensor) -> Tensor:
        local = spread_rows(statistics, self.own, 1, self.tokens.local_count)
        return take_rows(self.mover.move(local, self.tokens.stripe.at(1), WHOLE), self.rows, 1)
