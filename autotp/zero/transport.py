"""One collective for a bucket of weights or gradients. Each starts when it is made, and ends in ``finish``.

gloo's gathers make an extra copy and its reductions are scalar loops. So on CPUs the ranks exchange shards directly
and add them here, in float32 and in rank order.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..passes.torch_internals import all_gather_flat, reduce_scatter_flat
from .weight import Weight

_ALIGNMENT = 16  # bytes


def exchanges_directly(device: torch.device) -> bool:
    return device.type == "cpu"


def _exchange(rows: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Any]:
    """Send a row to each other rank, in order, and receive one from each."""
    received = torch.empty_like(rows)
    counts = [int(rank != group.rank()) for rank in range(group.size())]
    return received, dist.all_to_all_single(received, rows, counts, counts, group, async_op=True)


def _others(group: dist.ProcessGroup) -> list[int]:
    return [rank for rank in range(group.size()) if rank != group.rank()]


class Gather:
    """Fills the weights' copies. The bucket is bytes, so it can mix types."""

    def __init__(self, weights: Sequence[Weight], group: dist.ProcessGroup | None) -> None:
        self.weights = weights
        sizes = (-(-w.layout.stride * w.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT for w in weights)
        *self.offsets, total = itertools.accumulate(sizes, initial=0)
        device = weights[0].device
        self.mine = torch.empty(total, dtype=torch.uint8, device=device)
        for weight, offset in zip(weights, self.offsets, strict=True):
            slot = self._slot(self.mine, weight, offset, group.rank() if group else 0)
            slot.copy_(weight.source().reshape(-1), non_blocking=slot.is_cuda)
        if group is None:  # only offloaded
            self.rows, self.work = [self.mine], None
        elif exchanges_directly(device):
            received, self.work = _exchange(self.mine.expand(group.size() - 1, -1).contiguous(), group)
            self.rows = [*received[: group.rank()], self.mine, *received[group.rank() :]]
        else:
            received = self.mine.new_empty(group.size() * total)
            self.work = all_gather_flat(received, self.mine, group, async_op=True)
            self.rows = list(received.view(group.size(), total))

    @staticmethod
    def _slot(row: Tensor, weight: Weight, offset: int, rank: int) -> Tensor:
        span = weight.layout.span(rank)
        return row[offset : offset + (span.stop - span.start) * weight.dtype.itemsize].view(weight.dtype)

    def finish(self) -> None:
        if self.work:
            self.work.wait()
        for weight, offset in zip(self.weights, self.offsets, strict=True):
            weight.copy = weight.destination()
            slots = [self._slot(row, weight, offset, rank) for rank, row in enumerate(self.rows)]
            torch.cat(slots, out=weight.copy.view(-1))


class Reduce:
    """Adds the dp mean of the gradients, times ``factor``, to each parameter's ``grad``. ``None`` counts as zeros."""

    def __init__(
        self, grads: dict[Weight, Tensor | None], dtype: torch.dtype, factor: float, group: dist.ProcessGroup
    ) -> None:
        self.weights, self.factor = list(grads), factor
        *self.offsets, total = itertools.accumulate((w.layout.stride for w in grads), initial=0)
        device, whole = self.weights[0].device, self.weights[0].layout.shards == 1
        direct = exchanges_directly(device) and not whole
        ranks = [0] if whole else _others(group) if direct else range(group.size())
        rows = torch.empty(len(ranks), total, dtype=dtype, device=device)
        self.own: dict[Weight, Tensor] = {}
        for (weight, grad), offset in zip(grads.items(), self.offsets, strict=True):
            flat = None if grad is None else grad.reshape(-1)
            for row, rank in zip(rows, ranks, strict=True):
                part = row[:0] if flat is None else flat[weight.layout.span(rank)]
                row[offset : offset + len(part)] = part
                row[offset + len(part) : offset + weight.layout.stride] = 0
            if direct and flat is not None:
                self.own[weight] = flat[weight.layout.span()].to(_wide(weight), copy=True)
        if direct:
            self.factor /= group.size()
            self.rows, self.work = _exchange(rows, group)
        elif whole:  # dividing first keeps a float16 sum in range
            self.rows, self.work = rows, dist.all_reduce(rows.div_(group.size()), group=group, async_op=True)
        else:
            self.rows = rows.new_empty(1, total)
            self.work = reduce_scatter_flat(self.rows[0], rows.div_(group.size()).view(-1), group=group, async_op=True)

    def finish(self) -> None:
        self.work.wait()
        for weight, offset in zip(self.weights, self.offsets, strict=True):
            parts = list(self.rows[:, offset : offset + weight.parameter.numel()])
            total = self.own.pop(weight) if weight in self.own else parts.pop(0).to(_wide(weight), copy=True)
            for part in parts:
                total += part
            weight.accumulate(total, self.factor)


def _wide(weight: Weight) -> torch.dtype:
    return torch.promote_types(weight.parameter.dtype, torch.float32)
