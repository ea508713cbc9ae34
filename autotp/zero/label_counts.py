"""What dp ranks tell each other of their means over labels, and the weights that follow. All stays on the device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autotp.core.mesh import Axis
from autotp.passes.torch_internals import all_gather_flat

MOST_MEANS = 127  # in one backward. The message has one size, since ranks may have taken different branches
_ABSENT = 0  # a row's kind, if nothing fills it
_WITH_MEANS, _WITHOUT_MEANS = 1, 2  # the kinds of a message's first row, which stands for the whole backward


@dataclass(eq=False)
class Mean:
    """A mean over labels that a forward has taken."""

    kind: int  # positive. The ranks' means are parts of one if they have the same kind and come in the same place
    count: Tensor
    value: Tensor
    factor: Tensor | None = None  # the gradient that has reached it
    is_weighed: bool = True  # not if it turned out to be one row's


def message_of(means: Sequence[Mean], first_gradient: Tensor | None, device: torch.device) -> Tensor:
    """Rows of a kind, a count and a factor. ``first_gradient`` is the first that reached an output of the model."""
    message = _blank(device)
    is_factor = first_gradient is not None and type(first_gradient) is Tensor and first_gradient.numel() == 1
    zero = message.new_zeros(())
    whole = Mean(_WITH_MEANS if means else _WITHOUT_MEANS, zero, zero, first_gradient if is_factor else None)
    for row, mean in zip(message, [whole, *means], strict=False):
        row[0].fill_(mean.kind)
        row[1].copy_(mean.count)
        if mean.factor is None:
            row[2].fill_(math.nan)  # equal to no other
        else:
            row[2].copy_(mean.factor.reshape(()))
    return message


def _blank(device: torch.device) -> Tensor:
    return torch.full((1 + MOST_MEANS, 3), _ABSENT, dtype=torch.float64, device=device)


def gather_counts(message: Tensor | None, device: torch.device, dp: Axis) -> Tensor:
    """Every rank's message. A rank that has no batch this time gives ``None``."""
    message = _blank(device) if message is None else message
    messages = message.new_empty(dp.size, *message.shape)
    all_gather_flat(messages.view(-1), message.view(-1), dp.group_for(message))
    return messages


def weights_of(own: Tensor, messages: Tensor) -> Tensor:
    """For each of this rank's means, what to multiply its gradient by before the mean over dp.

    That is its count over the ranks' average. It is 1 where the factors differ, since the script has then weighted.
    A rank whose forward skipped every mean has no labels. One that took other means is left out.
    """
    kinds, counts, factors = messages.unbind(-1)
    own_kinds, own_counts, own_factors = own.unbind(-1)
    has_mean = kinds == own_kinds
    has_no_labels = kinds[:, :1] == _WITHOUT_MEANS
    differs = factors != own_factors
    is_weighted = ((has_mean & differs) | (has_no_labels & differs[:, :1])).any(0)
    total = counts.where(has_mean, 0).sum(0)
    shares = own_counts * (has_mean | has_no_labels).sum(0) / total
    return shares.masked_fill(is_weighted | (total == 0), 1)[1:]
