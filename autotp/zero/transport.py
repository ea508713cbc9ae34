"""Pack a bucket of weights or gradients for one collective, and unpack it.

A packed bucket is a matrix with a row for each dp rank, which holds that rank's shards side by side. Packing and
unpacking take a fixed number of kernels, however many ranks and weights there are. A transfer starts when it is made.
It ends in ``finish``, or in ``wait`` if its result is not wanted, and must not be dropped before.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.passes import torch_internals as internals

from . import collectives
from .weight import Weight, add_gradients

_ALIGNMENT = 16  # bytes. NCCL is fastest if every row starts at a multiple


class Gather:
    """Fills the weights' copies from all ranks' shards. The rows are bytes, so a bucket can mix types."""

    def __init__(self, weights: Sequence[Weight], group: dist.ProcessGroup) -> None:
        self.weights = sorted(weights, key=lambda weight: -weight.dtype.itemsize)  # so that each shard is aligned
        self._sizes = [weight.layout.stride * weight.dtype.itemsize for weight in self.weights]
        self._lone_copy: Tensor | None = None
        device, host = weights[0].device, weights[0].host
        with internals.named_range("autotp::gather"):
            if len(weights) == 1 and weights[0].numel:  # its rows are the weight, so there is nothing to unpack
                self._lone_copy = weights[0].destination()
                rows = _as_rows_of_bytes(self._lone_copy, weights[0])
            else:
                width = _round_up(max(sum(self._sizes), 1), _ALIGNMENT)
                rows = torch.empty(group.size(), width, dtype=torch.uint8, device=device)
            mine = torch.empty(rows.shape[1], dtype=torch.uint8, device=device)
            sources = [weight.source() for weight in self.weights]
            with host.uploading() if host else contextlib.nullcontext():
                internals.copy_all(self._slots(mine), sources)
                self.wait = collectives.gather_rows(mine, rows, group)

    def _slots(self, row: Tensor) -> list[Tensor]:
        """Where each of this rank's shards lies in its row."""
        typed = {dtype: row.view(dtype) for dtype in {weight.dtype for weight in self.weights}}
        slots, start = [], 0
        for weight, size in zip(self.weights, self._sizes, strict=True):
            layout, dtype = weight.layout, weight.dtype
            slots.append(typed[dtype].as_strided(layout.local_shape, layout.local_strides, start // dtype.itemsize))
            start += size
        return slots

    def finish(self) -> None:
        with internals.named_range("autotp::gather"):
            rows = self.wait()
            if self._lone_copy is not None:
                torch.autograd.graph.increment_version(self._lone_copy)
                self.weights[0].copy = self._lone_copy
                return
            targets = []
            for weight in self.weights:
                weight.copy = weight.destination()
                if weight.numel:
                    targets.append(_as_rows_of_bytes(weight.copy, weight))
            if padding := rows.shape[1] - sum(self._sizes):
                targets.append(rows.new_empty(len(rows), padding))
            torch.split_with_sizes_copy(rows, [target.shape[1] for target in targets], dim=1, out=targets)


class Fetch:
    """Fills the copies of weights that are offloaded and not sharded."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights, host = weights, weights[0].host
        assert host is not None
        with internals.named_range("autotp::offload"):
            self._copies = [weight.destination() for weight in weights]
            sources = [weight.source() for weight in weights]
            with host.uploading():
                internals.copy_all(self._copies, sources)
            self.wait = host.mark_uploads()

    def finish(self) -> None:
        self.wait()
        for weight, copy in zip(self.weights, self._copies, strict=True):
            weight.copy = copy


class Reduce:
    """Adds the dp mean of the gradients, times ``factor``, to each parameter's ``grad``. ``None`` counts as zeros."""

    def __init__(
        self, grads: Mapping[Weight, Tensor | None], dtype: torch.dtype, factor: float, group: dist.ProcessGroup
    ) -> None:
        self._by_type: dict[torch.dtype, list[Weight]] = {}  # of the parameters
        for weight in grads:
            self._by_type.setdefault(weight.parameter.dtype, []).append(weight)
        weights = list(itertools.chain(*self._by_type.values()))
        is_sharded = weights[0].layout.shards > 1
        divides_first = dtype == torch.float16  # the only type whose range a sum could leave
        self._factor = factor if divides_first else factor / group.size()
        with internals.named_range("autotp::reduce"):
            rows = _packed({w: grads[w] for w in weights}, dtype, may_alias=is_sharded and not divides_first)
            if divides_first:
                rows.div_(group.size())
            if is_sharded:
                self.wait = collectives.sum_own_row(rows, group)
            else:
                self.wait = collectives.sum_in_place(rows.view(-1), group)

    def finish(self) -> None:
        with internals.named_range("autotp::reduce"):
            sizes = [sum(weight.layout.stride for weight in weights) for weights in self._by_type.values()]
            totals = self.wait().split_with_sizes(sizes)
            for (dtype, weights), total in zip(self._by_type.items(), totals, strict=True):
                mean = total.to(torch.promote_types(total.dtype, dtype), copy=len(totals) > 1)
                mean = (mean if self._factor == 1 else mean.mul_(self._factor)).to(dtype)
                if host := weights[0].host:
                    host.download([mean], functools.partial(_hand_out, weights))
                else:
                    _hand_out(weights, [mean])


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _as_rows_of_bytes(copy: Tensor, weight: Weight) -> Tensor:
    """A copy as a row for each shard, with the room that lies behind it for the padding of the last ones."""
    shards, stride = weight.layout.shards, weight.layout.stride
    return copy.as_strided((shards, stride), (stride, 1)).view(torch.uint8)


def _packed(grads: Mapping[Weight, Tensor | None], dtype: torch.dtype, may_alias: bool) -> Tensor:
    """A row for each shard. With ``may_alias``, a gradient that is such a matrix already is not copied."""
    first = next(iter(grads))
    shards, width = first.layout.shards, sum(weight.layout.stride for weight in grads)
    if shards == 1:  # dealing would list every 2 KB of the row on the host
        row = torch.empty(width, dtype=dtype, device=first.device)
        _fill(_parts_of(row, list(grads)), list(grads.values()))
        return row[None]
    tensors = _of_one_type({weight: grad for weight, grad in grads.items() if weight.numel}, dtype)
    if may_alias and len(tensors) == 1:
        (only,) = tensors.values()
        if only.dtype == dtype and only.numel() == shards * width:
            return only.view(shards, width)
    rows = torch.empty(shards, width, dtype=dtype, device=first.device)
    if tensors:
        internals.deal_into_rows([x if w.layout.shards_are_rows else x.view(-1) for w, x in tensors.items()], rows)
    return rows


def _of_one_type(grads: Mapping[Weight, Tensor | None], dtype: torch.dtype) -> dict[Weight, Tensor]:
    """Contiguous gradients in a type that one kernel packs into rows of ``dtype``."""
    if dtype == torch.float32 and all(grad is None or grad.dtype == torch.bfloat16 for grad in grads.values()):
        dtype = torch.bfloat16
    tensors, unfit = {}, []
    for weight, grad in grads.items():
        if grad is not None and grad.dtype == dtype and grad.is_contiguous():
            tensors[weight] = grad
        else:
            tensors[weight] = torch.empty(weight.layout.piece_shape, dtype=dtype, device=weight.device)
            unfit.append(weight)
    _fill([tensors[weight] for weight in unfit], [grads[weight] for weight in unfit])
    return tensors


def _fill(targets: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    pairs = list(zip(targets, grads, strict=True))
    if missing := [target for target, grad in pairs if grad is None]:
        internals.zero_each_(missing)
    internals.copy_all(
        [target for target, grad in pairs if grad is not None], [grad for grad in grads if grad is not None]
    )


def _parts_of(row: Tensor, weights: Sequence[Weight]) -> list[Tensor]:
    """The shards in a row. Each has a version counter of its own, by which ``no_sync`` sees a gradient zeroed."""
    layouts = [weight.layout for weight in weights]
    parts = row.unsafe_split_with_sizes([layout.stride for layout in layouts])
    return [part.as_strided(x.local_shape, x.local_strides) for part, x in zip(parts, layouts, strict=True)]


def _hand_out(weights: Sequence[Weight], rows: Sequence[Tensor]) -> None:
    (row,) = rows
    add_gradients(weights, _parts_of(row, weights))
