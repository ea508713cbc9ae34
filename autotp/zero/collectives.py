"""The collectives that carry a packed bucket. This is the only part of ZeRO that differs between CPUs and GPUs.

Each function starts its collective and returns a function that waits for it. On a GPU that makes the current stream
wait, and not the host. The buffers stay referenced until then, so the allocator cannot hand them out early.

gloo's reductions send twice as much as they need to, and add in the type that travels. So on CPUs the ranks exchange
their rows directly, and add them here in float32.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.passes.torch_internals import all_gather_flat, reduce_scatter_flat

Pending = Callable[[], Tensor]


def exchanges_directly(device: torch.device) -> bool:
    return device.type == "cpu"


def gather_rows(mine: Tensor, rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """Fill ``rows`` with each rank's row."""
    if not exchanges_directly(mine.device):
        return _pending(all_gather_flat(rows.view(-1), mine, group, async_op=True), rows, mine)
    return _exchange(mine.expand_as(rows), rows, group)


def sum_own_row(rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """The sum over all ranks of the row that has this rank's number. ``rows`` is not changed."""
    if not exchanges_directly(rows.device):
        total = rows.new_empty(rows.shape[1])
        return _pending(reduce_scatter_flat(total, rows.view(-1), group=group, async_op=True), total, rows)
    received, wide = _exchange(rows, torch.empty_like(rows), group), torch.promote_types(rows.dtype, torch.float32)
    return lambda: received().sum(0, dtype=wide)


def sum_in_place(row: Tensor, group: dist.ProcessGroup) -> Pending:
    return _pending(dist.all_reduce(row, group=group, async_op=True), row)


def _exchange(rows: Tensor, received: Tensor, group: dist.ProcessGroup) -> Pending:
    """Send each rank the row that has its number, and receive a row from each."""
    if group.size() > 2:
        rows = rows.contiguous()
        return _pending(dist.all_to_all_single(received, rows, group=group, async_op=True), received, rows)
    rank = group.rank()  # of two rows, the one that travels is contiguous, so the other need not pass through gloo
    other, counts = slice(1 - rank, 2 - rank), [rank, 1 - rank]
    received[rank] = rows[rank]
    work = dist.all_to_all_single(received[other], rows[other], counts, counts, group, async_op=True)
    return _pending(work, received, rows)


def _pending(work: Any, *buffers: Tensor) -> Pending:
    """The first buffer is the result."""

    def wait() -> Tensor:
        work.wait()
        return buffers[0]

    return wait
