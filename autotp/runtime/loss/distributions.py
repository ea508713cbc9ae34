"""What post-training takes from each token's distribution, computed on this rank's part of the vocabulary.

The logits exist for one chunk of tokens at a time, and are made again in backward. Only a few numbers a token travel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from autotp.passes.redistribute import Group

from .chunks import chunk_rows


@dataclass
class HeadPiece:
    """A head's input, which is whole, and this rank's rows of its weight. They begin at the word ``first``."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    group: Group
    first: int
    words: int  # in the whole vocabulary
    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        bias = None if bias is None else bias.to(x.dtype)
        logits = F.linear(x, weight.to(x.dtype), bias).float() * self.scale
        if self.cap is not None:
            logits = self.cap * torch.tanh(logits / self.cap)
        return logits / self.temperature

    def by_chunks(self, function: Callable[..., Tensor], *per_token: Tensor) -> Tensor:
        """``function(logits, *per_token)`` for each chunk, joined. Its result has a row for each token."""

        def of_chunk(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Tensor) -> Tensor:
            return function(self.logits(x, weight, bias), *rest)

        tokens, width = self.x.shape
        rows = chunk_rows(max(tokens, 1), width, len(self.weight) * torch.float32.itemsize)
        results = []
        for x, *rest in zip(*(each.split(rows) for each in (to_ranks(self.x, self.group), *per_token)), strict=True):
            arguments = (x, self.weight, self.bias, *rest)
            results.append(checkpoint(of_chunk, *arguments, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(results)

    def own(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Where words lie among this rank's, and whether they do."""
        positions = ids - self.first
        is_here = (positions >= 0) & (positions < len(self.weight))
        return positions.clamp(0, len(self.weight) - 1), is_here


@dataclass
class TokenStatistics:
    """One number a token, or for ``scores`` one for each of its scored words. They are the same on every rank."""

    log_probability: Tensor
    entropy: Tensor
    log_sum_of_squares: Tensor  # of the probabilities
    mean_logit: Tensor
    is_likeliest: Tensor
    scores: Tensor


def token_statistics(
    head: HeadPiece, targets: Tensor, support: Tensor | None, scored: Tensor | None
) -> TokenStatistics:
    """Log-probabilities are normalised over each token's ``support``, if one is given. -1 pads lists of words."""
    no_words = targets.new_empty(len(targets), 0)
    scored = no_words if scored is None else scored
    words = torch.cat([targets[:, None], scored, no_words if support is None else support], 1)

    def on_this_rank(logits: Tensor, words: Tensor) -> Tensor:
        log_total = logits.logsumexp(1)
        centred = logits - log_total[:, None]
        entropy = -(centred.exp() * centred).sum(1)
        with torch.no_grad():
            largest, position = logits.max(1)
            without_gradient = [(2 * centred).logsumexp(1), logits.sum(1), largest, (position + head.first).float()]
        positions, is_here = head.own(words)
        picked = logits.gather(1, positions).where(is_here, 0)
        return torch.cat([torch.stack([log_total, entropy, *without_gradient], 1), picked], 1)

    gathered = from_ranks(head.by_chunks(on_this_rank, words), head.group)  # ranks x tokens x numbers
    log_totals, entropies, log_squares, sums, largest, best_words = gathered[..., :6].unbind(2)
    picked = gathered[..., 6:].sum(0)
    log_total = log_totals.logsumexp(0)
    log_shares = log_totals - log_total
    normaliser = log_total
    if support is not None:
        normaliser = picked[:, 1 + scored.shape[1] :].masked_fill(support < 0, -math.inf).logsumexp(1)
    likeliest = best_words.gather(0, largest.argmax(0, keepdim=True))[0]  # of equal logits, the first word wins
    return TokenStatistics(
        log_probability=picked[:, 0] - normaliser,
        entropy=(log_shares.exp() * (entropies - log_shares)).sum(0),
        log_sum_of_squares=(log_squares + 2 * log_shares).logsumexp(0).detach(),
        mean_logit=sums.sum(0).detach() / head.words,
        is_likeliest=likeliest == targets,
        scores=(picked[:, 1 : 1 + scored.shape[1]] - normaliser[:, None]).masked_fill(scored < 0, 0),
    )


def divergence(student: HeadPiece, teacher: HeadPiece, beta: float) -> tuple[Tensor, Tensor]:
    """Each token's generalised Jensen-Shannon divergence, and the student's entropy. Both heads have the same words.

    ``beta`` is the teacher's share of the mixture. At 0 and 1 it gives the forward and the reverse KL divergence.
    """

    def log_total(head: HeadPiece) -> Tensor:
        return from_ranks(head.by_chunks(lambda logits: logits.logsumexp(1)), head.group).logsumexp(0)

    def on_this_rank(logits: Tensor, own_total: Tensor, teacher_x: Tensor, teacher_total: Tensor) -> Tensor:
        with torch.no_grad():
            theirs = teacher.logits(teacher_x, teacher.weight, teacher.bias) - teacher_total[:, None]
        ours = logits - own_total[:, None]
        if beta in (0, 1):
            terms = _relative_entropy(ours, theirs) if beta else _relative_entropy(theirs, ours)
        else:
            mixture = torch.logaddexp(ours + math.log1p(-beta), theirs + math.log(beta))
            terms = beta * _relative_entropy(theirs, mixture) + (1 - beta) * _relative_entropy(ours, mixture)
        return torch.stack([terms, -(ours.exp() * ours).sum(1).detach()], 1)

    with torch.no_grad():
        teacher_total = log_total(teacher)
    own_total = to_ranks(log_total(student), student.group)
    parts = student.by_chunks(on_this_rank, own_total, teacher.x.detach(), teacher_total)
    total, entropy = from_ranks(parts, student.group).sum(0).unbind(1)
    return total, entropy.detach()


def _relative_entropy(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(1)


class _ToRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.group.all_reduce(grad), None


class _FromRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Group) -> Tensor:
        ctx.rank = group.rank
        return group.all_gather(tensor).clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad[ctx.rank], None


def to_ranks(tensor: Tensor, group: Group) -> Tensor:
    """A whole tensor that each rank is about to use with its own words. Backward sums the ranks' gradients."""
    return _ToRanks.apply(tensor, group)


def from_ranks(tensor: Tensor, group: Group) -> Tensor:
    """Each rank's tensor, stacked. All ranks must do the same with the result."""
    return _FromRanks.apply(tensor, group)
