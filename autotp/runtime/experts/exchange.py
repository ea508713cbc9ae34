"""Send each token once to each rank that holds one of its experts, and add up what comes back. None is dropped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core.layout import experts_of
from autotp.core.mesh import Axis
from autotp.passes.extents import divide_rounding_up

from .trips import Trip, all_to_all

_ELSEWHERE = -(2**20)  # in place of an expert that another rank holds. It travels as a float, which holds it exactly

# Takes the tokens that arrived, and for each choice among this rank's experts: its token, its expert and its factor.
# Gives a row for each of the tokens.
Compute = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass
class _Consignment:
    """Some of this rank's tokens, with the ranks that they go to."""

    tokens: Tensor
    factors: Tensor
    experts: Tensor  # numbered as on their own ranks
    goes: Tensor  # by rank, token and choice

    def counts(self) -> Tensor:
        """For each rank, the tokens that it gets and the choices that fell on it."""
        return torch.stack([self.goes.any(2).sum(1), self.goes.sum((1, 2))], 1)


class _Journey:
    """One chunk's way to the experts and back."""

    def __init__(self, chunk: _Consignment, sent: list[int], received: list[int], choices: int, axis: Axis) -> None:
        self._way_back = received, sent, axis
        self._choices = choices
        self._token_count = len(chunk.tokens)
        self._factor_type = chunk.factors.dtype
        ranks, self._order = torch.nonzero_static(chunk.goes.any(2), size=sum(sent)).unbind(1)
        experts = chunk.experts[self._order].where(chunk.goes[ranks, self._order], _ELSEWHERE)
        wide = torch.promote_types(chunk.factors.dtype, torch.float32)
        routing = torch.cat([experts.to(wide), chunk.factors.index_select(0, self._order).to(wide)], 1)
        self._trips = [Trip(x, sent, received, axis) for x in (routing, chunk.tokens.index_select(0, self._order))]

    def work_and_turn_back(self, compute: Compute) -> None:
        routing, tokens = (trip.arrived() for trip in self._trips)
        experts, factors = (half.flatten() for half in routing.chunk(2, 1))
        experts = experts.detach().long()
        own = torch.nonzero_static(experts != _ELSEWHERE, size=self._choices)[:, 0]
        token_of_choice = own // (routing.shape[1] // 2)
        result = compute(tokens, token_of_choice, experts[own], factors.index_select(0, own).to(self._factor_type))
        self._trips = [Trip(result, *self._way_back)]

    def result(self) -> Tensor:
        return _AddUp.apply(self._trips.pop().arrived(), self._order, self._token_count)


class _AddUp(torch.autograd.Function):
    """The sum of each token's terms. ``index_add`` would keep the terms for backward, which does not read them."""

    @staticmethod
    def forward(ctx: Any, terms: Tensor, token_of_term: Tensor, tokens: int) -> Tensor:
        ctx.save_for_backward(token_of_term)
        return terms.new_zeros(tokens, terms.shape[1]).index_add_(0, token_of_term, terms)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad.index_select(0, *ctx.saved_tensors), None, None


@dataclass
class Stack:
    """``count`` experts, in ``parts`` equal sets, of which this rank's ep group holds the one numbered ``part``."""

    count: int
    parts: int = 1
    part: int = 0


def through_experts(
    tokens: Tensor, chosen: Tensor, factors: Tensor, stack: Stack, compute: Compute, axis: Axis, chunks: int
) -> Tensor:
    """A row for each token, from those of its ``chosen`` experts that the ep group holds. All its ranks call this.

    One chunk travels while another is computed. The host reads the counts of all of them once.
    """
    experts, goes = _route(chosen.long(), stack, axis)
    parts = (tokens.tensor_split(chunks), factors.tensor_split(chunks), experts.tensor_split(chunks))
    leaving = [_Consignment(*part) for part in zip(*parts, goes.tensor_split(chunks, 1), strict=True)]
    sent = torch.stack([chunk.counts() for chunk in leaving], 1)
    received = torch.empty_like(sent)
    all_to_all(received, sent, [1] * axis.size, [1] * axis.size, axis).wait()
    counts = torch.cat([sent, received], 2).permute(1, 2, 0).tolist()

    journeys = []
    for chunk, (tokens_out, _, tokens_in, choices_in) in zip(leaving, counts, strict=True):
        journeys.append(_Journey(chunk, tokens_out, tokens_in, sum(choices_in), axis))
    for journey in journeys:
        journey.work_and_turn_back(compute)
    results = [journey.result() for journey in journeys]
    return results[0] if chunks == 1 else torch.cat(results)


def _route(chosen: Tensor, stack: Stack, axis: Axis) -> tuple[Tensor, Tensor]:
    """Each choice's number on its own rank, and whether it goes to each rank.

    A number past the last expert, as some models use for no expert, stays here and is again past the last.
    Of several parts, only the first computes it.
    """
    count = stack.count // stack.parts
    is_expert = (chosen >= 0) & (chosen < stack.count)
    in_part = chosen - stack.part * count
    owners = (in_part * axis.size // count).where(is_expert, axis.rank if stack.part == 0 else _ELSEWHERE)
    on_owner = in_part - divide_rounding_up(owners * count, axis.size)  # another part's owner is no rank of this group
    held_here = len(experts_of(axis.rank, axis.size, count))
    experts = on_owner.where(is_expert, chosen.where(chosen < 0, chosen - stack.count + held_here))
    return experts, owners == torch.arange(axis.size, device=chosen.device)[:, None, None]
