"""Average gradients over the dp ranks."""

from __future__ import annotations

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor

from .mesh import Ranks


def average_gradients(parameters: Iterable[Tensor], ranks: Ranks) -> None:
    def average(grad: Tensor) -> Tensor:
        grad = grad / ranks.topology.dp
        dist.all_reduce(grad, group=ranks.dp_group)
        return grad

    if ranks.topology.dp > 1:
        for parameter in parameters:
            trainable = parameter.requires_grad
            if parameter.is_floating_point():
                parameter.requires_grad_().register_hook(average)
                parameter.requires_grad_(trainable)
