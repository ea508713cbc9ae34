"""Weigh each dp rank's mean over labels by its share of all labels, in backward.

The ranks exchange their counts once a backward, in a *round*, however many means each has. A model that takes none has
no rounds. Its backwards up to the first that reduces ask the hosts, in case only some ranks have skipped theirs.

Under ``no_sync`` the ranks may have different numbers of backwards. So with each round the hosts send word whether it
is their last, and read that only before the next. Once any rank has had its last, the others go on without rounds.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh
from autotp.core.options import Zero
from autotp.core.replicas import plain_gradient
from autotp.passes import torch_internals as internals

from .label_counts import MOST_MEANS, Mean, gather_counts, message_of, weights_of
from .lockstep import Action, Lockstep
from .weight import Weight


class LabelShares:
    def __init__(
        self, weights: Sequence[Weight], zero: Zero, mesh: Mesh, lockstep: Lockstep, begin_backward: Callable[[], None]
    ) -> None:
        """``begin_backward`` tells the coordinator of a backward that came to a mean before any output."""
        self.is_on = mesh["dp"].size > 1 and bool(weights)
        self._weights = weights
        self._dp = mesh["dp"]
        self._lockstep = lockstep
        self._announce_backward = begin_backward
        self._may_hold = zero.stage < 2
        self._numbers = itertools.count()
        self._nodes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # of the means alive

        # From one backward to the next
        self._has_reduced = False
        self._has_rounds = False
        self._was_held = False
        self._word: Callable[[], list[bool]] | None = None  # from the latest round, until the gradients are reduced

        # Of the latest backward
        self._means: list[Mean] = []
        self._first_gradient: Tensor | None = None
        self._is_round_due = False
        self._shares: dict[Mean, Tensor] = {}

    def weighed(self, loss: Tensor, mean: Mean) -> Tensor:
        """A tensor with the mean's value, whose gradient goes to ``loss`` times this rank's share."""
        weighed = _Weigh.apply(loss, mean, self)
        self._nodes[next(self._numbers)] = weighed.grad_fn
        return _NoteFactor.apply(weighed, mean, self)

    def begin_backward(self, first_gradient: Tensor | None, is_held: bool) -> None:
        if not self.is_on:
            return
        nodes = [node for node in self._nodes.values() if node.mean.is_weighed and internals.will_run_in_backward(node)]
        if len(nodes) > MOST_MEANS:
            raise UsageError(
                f"this backward has {len(nodes)} means over labels, and dp can weigh {MOST_MEANS}. Take them with "
                'reduction="sum" and divide once, or compute the loss outside forward'
            )
        self._means = [node.mean for node in nodes]
        self._first_gradient = first_gradient
        self._shares = {}
        for mean in self._means:
            mean.factor = None
        self._is_round_due = self._joins_round(bool(nodes), is_held)
        if len(nodes) > 1:  # the first of them starts the round, which needs the factors of all
            internals.run_last(nodes)
        if not nodes:
            self._finish_round()

    def end_backward(self) -> None:
        self._finish_round()  # if no gradient came to any mean
        self._first_gradient = None

    def as_weighed(self, loss: Tensor, scale: float) -> Tensor:
        """The loss of the latest backward, with its means as they were weighted. ``scale`` is the loss scale."""
        for mean, share in self._shares.items():
            if mean.factor is not None:
                change = (mean.factor / scale * (share - 1) * mean.value).to(loss.device, loss.dtype)
                loss = torch.where(mean.count.to(loss.device) == 0, loss.nan_to_num(0), loss + change)
        return loss

    def end_accumulation(self) -> None:
        """Held gradients are about to be reduced without a backward. Other ranks may have one more."""
        if self.is_on and self._joins_round(has_means=False, is_held=False):
            gather_counts(None, self._weights[0].device, self._dp)

    def end_reduction(self) -> None:
        """The ranks have met, so the last word has come and this does not wait."""
        word, self._word = self._word, None
        if word:
            word()

    def _joins_round(self, has_means: bool, is_held: bool) -> bool:
        has_ended = self._was_held and self._word is not None and self._word()[0]  # another rank had its last round
        is_first = not self._has_reduced
        self._has_rounds |= has_means
        if not has_ended and (is_first or (self._has_rounds and self._may_hold)):
            self._word = self._lockstep.poll(not is_held, self._has_rounds)
            if is_first:
                self._has_rounds = self._word()[1]
        self._has_reduced |= not is_held
        self._was_held = is_held
        return self._has_rounds and not has_ended

    @torch.no_grad()
    def _finish_round(self) -> None:
        if not self._is_round_due:
            return
        self._is_round_due = False
        device = self._weights[0].device
        self._lockstep.announce(Action("count labels"))
        own = message_of(self._means, self._first_gradient, device)
        shares = weights_of(own, gather_counts(own, device, self._dp))
        self._shares = dict(zip(self._means, shares[: len(self._means)], strict=True))

    def note_factor(self, mean: Mean, grad: Tensor) -> None:
        self._announce_backward()
        mean.factor = plain_gradient(grad)

    def weigh(self, mean: Mean, grad: Tensor) -> Tensor:
        """A mean over no labels is NaN, and so may its gradient be. It adds nothing."""
        self._finish_round()
        if (share := self._shares.get(mean)) is not None:
            grad = (grad * share.to(grad.device)).to(grad.dtype)
        return grad.masked_fill(mean.count == 0, 0)


class _Weigh(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, mean: Mean, shares: LabelShares) -> Tensor:
        ctx.mean, ctx.shares = mean, shares
        return mean.value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.shares.weigh(ctx.mean, grad), None, None


class _NoteFactor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, mean: Mean, shares: LabelShares) -> Tensor:
        ctx.mean, ctx.shares = mean, shares
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.shares.note_factor(ctx.mean, grad)
        return grad, None, None
