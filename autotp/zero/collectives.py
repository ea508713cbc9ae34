"""The collectives that carry a packed bucket. This is the only part of ZeRO that differs between CPUs and GPUs.

Each function starts its collective and returns a function that waits for it. On a GPU that makes the current stream
wait, and not the host. The buffers stay referenced until then, so the allocator cannot hand them out early.

gloo's reductions send twice as much as they need to, and add in the type that travels. So on CPUs the ranks exchange
their rows directly, and add them here in float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.passes.torch_internals import all_gather_flat, reduce_scatter_flat

Pending = Callable[[], Tensor]
_MOST_WIDENED = 2**20  # elements that a sum on the CPU holds in float32 at a time


def exchanges_directly(device: torch.device) -> bool:
    return device.type == "cpu"


def gather_rows(mine: Tensor, rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """Fill ``rows`` with each rank's row."""
    if exchanges_directly(mine.device):
        return _exchange(mine.expand_as(rows), rows, group)
    work = all_gather_flat(rows.view(-1), mine, group, async_op=True)
    return _Started(work, result=rows, sent=mine).wait


def sum_own_row(rows: Tensor, group: dist.ProcessGroup) -> Pending:
    """The sum over all ranks of the row that has this rank's number. ``rows`` is not changed."""
    if exchanges_directly(rows.device):
        wait_for_rows = _exchange(rows, torch.empty_like(rows), group)
        return lambda: _add_rows(wait_for_rows())
    total = rows.new_empty(rows.shape[1])
    work = reduce_scatter_flat(total, rows.view(-1), group=group, async_op=True)
    return _Started(work, result=total, sent=rows).wait


def sum_in_place(row: Tensor, group: dist.ProcessGroup) -> Pending:
    return _Started(dist.all_reduce(row, group=group, async_op=True), result=row, sent=row).wait


def sum_over_groups(rows: Tensor, within: dist.ProcessGroup, across: dist.ProcessGroup) -> Pending:
    """As ``sum_own_row`` within this rank's group, and then summed over all groups."""
    wait_within = sum_own_row(rows, within)
    if exchanges_directly(rows.device):
        return functools.cache(lambda: sum_in_place(wait_within(), across)())
    with torch.cuda.stream(_stream_between_sums(rows.device)):
        total = wait_within()
        work = dist.all_reduce(total, group=across, async_op=True)
    return _Started(work, result=total, sent=rows).wait


@functools.cache
def _stream_between_sums(device: torch.device) -> torch.cuda.Stream:
    """It waits for the first sum in place of the stream that computes."""
    return torch.cuda.Stream(device)


def _add_rows(rows: Tensor) -> Tensor:
    """Add in float32, some columns at a time: on a CPU, ``sum`` first makes a float32 copy of all that it is given."""
    total = rows.new_empty(rows.shape[1], dtype=torch.promote_types(rows.dtype, torch.float32))
    parts = max(math.ceil(rows.numel() / _MOST_WIDENED), 1)
    for columns, sums in zip(rows.tensor_split(parts, dim=1), total.tensor_split(parts), strict=True):
        torch.sum(columns, 0, dtype=total.dtype, out=sums)
    return total


def _exchange(rows: Tensor, received: Tensor, group: dist.ProcessGroup) -> Pending:
    """Send each rank the row that has its number, and receive a row from each."""
    if group.size() > 2:
        rows = rows.contiguous()
        work = dist.all_to_all_single(received, rows, group=group, async_op=True)
        return _Started(work, result=received, sent=rows).wait
    # Of two rows, the one that travels is contiguous, so the other need not pass through gloo.
    rank = group.rank()
    peer = 1 - rank
    received[rank] = rows[rank]
    peers_row = slice(peer, peer + 1)
    rows_for_each_rank = [0, 1] if peer == 1 else [1, 0]
    work = dist.all_to_all_single(
        received[peers_row], rows[peers_row], rows_for_each_rank, rows_for_each_rank, group, async_op=True
    )
    return _Started(work, result=received, sent=rows).wait


class _Started:
    """A collective that has been started, with its buffers."""

    def __init__(self, work: Any, result: Tensor, sent: Tensor) -> None:
        self._work = work
        self._result = result
        self._sent: Tensor | None = sent

    def wait(self) -> Tensor:
        """Returns the result. What was sent is let go here, before the caller allocates more to unpack it."""
        if self._work is not None:
            self._work.wait()
        self._work = self._sent = None
        return self._result
