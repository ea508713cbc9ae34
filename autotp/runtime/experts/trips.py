"""An all-to-all of rows that runs beside other work, in forward and in backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.core.mesh import Axis
from autotp.core.replicas import plain_gradient
from autotp.passes.torch_internals import named_range


def all_to_all(arriving: Tensor, rows: Tensor, received: list[int], sent: list[int], axis: Axis) -> Any:
    """Start it. A rank that stands alone for a whole job, as in ``autotp bench --one-rank``, gets what it sent."""
    with named_range("autotp::experts"):
        work = dist.all_to_all_single(arriving, rows, received, sent, axis.group_for(rows), async_op=True)
    if dist.get_backend() == "fake":
        arriving.copy_(rows)
    return work


class _Way:
    """What the two autograd nodes of a trip share. It holds tensors only while they are on their way."""

    def __init__(self, sent: list[int], received: list[int], axis: Axis) -> None:
        self.sent = sent
        self.received = received
        self.axis = axis
        self._running: Any = None

    def start(self, rows: Tensor, sent: list[int], received: list[int]) -> None:
        rows = rows.contiguous()
        arriving = rows.new_empty(sum(received), *rows.shape[1:])
        self._running = all_to_all(arriving, rows, received, sent, self.axis), arriving, rows

    def finish(self) -> Tensor:
        (work, arrived, _), self._running = self._running, None
        work.wait()
        return arrived


class _Leave(torch.autograd.Function):
    """Gives an empty ticket, which ties it to ``_Arrive``."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, way: _Way) -> Tensor:
        ctx.way = way
        way.start(rows.detach(), way.sent, way.received)
        return rows.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.way.finish(), None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, way: _Way) -> Tensor:
        ctx.way = way
        return way.finish()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = plain_gradient(grad)
        ctx.way.start(grad, ctx.way.received, ctx.way.sent)
        return grad.new_empty(0), None


class Trip:
    """Rows on their way, so many to each rank and so many from each.

    Autograd runs its nodes in the reverse of their order, so what hides a trip in forward hides its gradient's too.
    """

    def __init__(self, rows: Tensor, sent: list[int], received: list[int], axis: Axis) -> None:
        self._way = _Way(sent, received, axis)
        self._ticket = _Leave.apply(rows, self._way)

    def arrived(self) -> Tensor:
        return _Arrive.apply(self._ticket, self._way)
