"""Pack a bucket of weights or gradients for one collective, and unpack it.

A packed bucket is a matrix with a row for each dp rank, which holds that rank's shards side by side. Packing and
unpacking take a fixed number of kernels, however many ranks and weights there are. A transfer starts when it is made.
It ends in ``finish``, or in ``wait`` if its result is not wanted, and must not be dropped before.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.passes.float8.scaling import PRECISE

from . import collectives
from .alignment import round_up
from .gradients import add_gradients
from .weight import Weight

_ALIGNMENT = 16  # bytes. NCCL is fastest if every row starts at a multiple
_ROUNDED = "_autotp_rounded"  # on the memory of a copy that was gathered as float8

Gradients = Mapping[Weight, Tensor | None]  # of whole pieces. ``None`` counts as zeros


class Gather:
    """Fills the weights' copies from all ranks' shards. The rows are bytes, so a bucket can mix types.

    With ``rounds``, the weights that have a scale travel as float8. Each of them takes a few kernels of its own.
    """

    def __init__(self, weights: Sequence[Weight], rounds: bool = False) -> None:
        group = weights[0].layout.mesh.sharding.group
        assert group is not None
        self._scales = {weight: weight.scale for weight in weights if rounds and weight.scale is not None}
        # The widest types come first, so that each shard is aligned.
        exact = [weight for weight in weights if weight not in self._scales]
        self._exact = sorted(exact, key=lambda weight: weight.dtype.itemsize, reverse=True)
        self.weights = [*self._exact, *self._scales]
        self._shard_bytes = [weight.layout.stride * self._type_of(weight).itemsize for weight in self.weights]
        self._lone_copy: Tensor | None = None
        first = weights[0]
        with internals.named_range("autotp::gather"):
            if self._exact == self.weights == [first] and first.numel:  # the rows are the weight: nothing to unpack
                self._lone_copy = first.destination()
                rows = _as_rows_of_bytes(self._lone_copy, first)
            else:
                width = round_up(max(sum(self._shard_bytes), 1), _ALIGNMENT)
                rows = torch.empty(group.size(), width, dtype=torch.uint8, device=first.device)
            own_row = torch.empty(rows.shape[1], dtype=torch.uint8, device=first.device)
            shards = [weight.source() for weight in self._exact]
            shards += [weight.source().to(weight.dtype) * scale for weight, scale in self._scales.items()]
            with first.host.uploading() if first.host else contextlib.nullcontext():
                internals.copy_all(self._places_in(own_row), shards)
                self.wait = collectives.gather_rows(own_row, rows, group)

    def _type_of(self, weight: Weight) -> torch.dtype:
        return PRECISE if weight in self._scales else weight.dtype

    def _places_in(self, row: Tensor) -> list[Tensor]:
        """Where each of this rank's shards lies in its row."""
        dtypes = set(map(self._type_of, self.weights))
        row_as = {dtype: row.view(dtype) for dtype in dtypes}
        places = []
        start = 0
        for weight, size in zip(self.weights, self._shard_bytes, strict=True):
            layout, dtype = weight.layout, self._type_of(weight)
            places.append(row_as[dtype].as_strided(layout.local_shape, layout.local_strides, start // dtype.itemsize))
            start += size
        return places

    def finish(self) -> None:
        with internals.named_range("autotp::gather"):
            rows = self.wait()
            if self._lone_copy is None:
                self._unpack(rows)
            else:
                torch.autograd.graph.increment_version(self._lone_copy)
                self.weights[0].take_copy(self._lone_copy)

    def _unpack(self, rows: Tensor) -> None:
        if self._scales:
            exact_bytes = sum(self._shard_bytes[: len(self._exact)])
            self._widen(rows[:, exact_bytes:].view(PRECISE))
            rows = rows[:, :exact_bytes]
        targets = []
        for weight in self._exact:
            copy = weight.destination()
            weight.take_copy(copy)
            if weight.numel:
                targets.append(_as_rows_of_bytes(copy, weight))
        padding = rows.shape[1] - sum(self._shard_bytes)
        if padding > 0:
            targets.append(rows.new_empty(len(rows), padding))
        if targets:
            torch.split_with_sizes_copy(rows, [target.shape[1] for target in targets], dim=1, out=targets)

    def _widen(self, rows: Tensor) -> None:
        """Unpack the rounded weights. A scale has a dimension, or it would be rounded to the copy's type."""
        start = 0
        for weight, scale in self._scales.items():
            copy = weight.destination()
            stop = start + weight.layout.stride
            _as_rows(copy, weight).copy_(rows[:, start:stop]).div_(scale)
            vars(copy.untyped_storage())[_ROUNDED] = True
            weight.take_copy(copy)
            start = stop


def is_rounded(copy: Tensor) -> bool:
    return _ROUNDED in vars(copy.untyped_storage())


def replace_rounded(copy: Tensor, exact: Tensor) -> None:
    """Float8 products find the same bytes in both, so autograd need not see this write."""
    storage = copy.untyped_storage()
    storage.copy_(exact.untyped_storage())
    del vars(storage)[_ROUNDED]


class Fetch:
    """Fills the copies of weights that are offloaded and not sharded."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        host = weights[0].host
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
            weight.take_copy(copy)


class Reduce:
    """Adds the gradients' mean over dp and cp, times ``factor``, to each ``grad``. They travel as ``dtype``."""

    def __init__(self, grads: Gradients, dtype: torch.dtype, factor: float) -> None:
        self._by_type: dict[torch.dtype, list[Weight]] = {}  # of the parameters
        for weight in grads:
            self._by_type.setdefault(weight.parameter.dtype, []).append(weight)
        ordered = {weight: grads[weight] for weight in itertools.chain(*self._by_type.values())}
        layout = next(iter(ordered)).layout
        mesh, is_sharded = layout.mesh, layout.shards > 1
        ranks = mesh["dp"].size * mesh["cp"].size  # an expert's gradients come from fewer, but hold the tokens of all
        divides_first = dtype == torch.float16  # the only type whose range a sum could leave
        self._factor = factor if divides_first else factor / ranks
        group = (mesh.sharding if is_sharded else mesh.dp_cp).second_group
        assert group is not None
        with internals.named_range("autotp::reduce"):
            if is_sharded:
                packed = _pack_into_rows(ordered, dtype, may_alias=not divides_first)
            else:
                packed = _pack_into_one_row(ordered, dtype)
            if divides_first:
                packed.div_(ranks)
            if is_sharded and mesh.across_groups.group is not None:
                self.wait = collectives.sum_over_groups(packed, group, mesh.across_groups.group)
            elif is_sharded:
                self.wait = collectives.sum_own_row(packed, group)
            else:
                self.wait = collectives.sum_in_place(packed, group)

    def finish(self) -> None:
        with internals.named_range("autotp::reduce"):
            widths = [_row_width(weights) for weights in self._by_type.values()]
            totals = self.wait().split_with_sizes(widths)
            for (dtype, weights), total in zip(self._by_type.items(), totals, strict=True):
                mean = self._scaled(total, torch.promote_types(total.dtype, dtype), copy=len(totals) > 1).to(dtype)
                if host := weights[0].host:
                    host.download([mean], then=functools.partial(_hand_out, weights))
                else:
                    _hand_out(weights, [mean])

    def _scaled(self, total: Tensor, dtype: torch.dtype, copy: bool) -> Tensor:
        if self._factor == 1:
            return total.to(dtype, copy=copy)
        if total.dtype == dtype and not copy:
            return total.mul_(self._factor)
        return total * total.new_full((1,), self._factor, dtype=dtype)  # its type widens the sum in the same pass


def _row_width(weights: Iterable[Weight]) -> int:
    return sum(weight.layout.stride for weight in weights)


def _as_rows(copy: Tensor, weight: Weight) -> Tensor:
    """A copy as a row for each shard, with the room that lies behind it for the padding of the last ones."""
    shards, stride = weight.layout.shards, weight.layout.stride
    return copy.as_strided((shards, stride), (stride, 1))


def _as_rows_of_bytes(copy: Tensor, weight: Weight) -> Tensor:
    return _as_rows(copy, weight).view(torch.uint8)


def _pack_into_one_row(grads: Gradients, dtype: torch.dtype) -> Tensor:
    """Pack gradients that are not sharded. ``deal_into_rows`` would list every 2 KB of the row on the host."""
    weights = list(grads)
    row = torch.empty(_row_width(weights), dtype=dtype, device=weights[0].device)
    _fill(_shards_in(row, weights), list(grads.values()))
    return row


def _pack_into_rows(grads: Gradients, dtype: torch.dtype, may_alias: bool) -> Tensor:
    """Pack into a row for each shard. With ``may_alias``, a gradient that is such a matrix already is not copied."""
    first = next(iter(grads))
    shards, width = first.layout.shards, _row_width(grads)
    tensors = _of_one_type({weight: grad for weight, grad in grads.items() if weight.numel}, dtype)
    if may_alias and len(tensors) == 1:
        (only,) = tensors.values()
        if only.dtype == dtype and only.numel() == shards * width:
            return only.view(shards, width)
    rows = torch.empty(shards, width, dtype=dtype, device=first.device)
    if tensors:
        to_deal = [grad if weight.layout.shards_are_rows else grad.view(-1) for weight, grad in tensors.items()]
        internals.deal_into_rows(to_deal, rows)
    return rows


def _of_one_type(grads: Gradients, dtype: torch.dtype) -> dict[Weight, Tensor]:
    """Contiguous gradients in a type that one kernel packs into rows of ``dtype``."""
    if dtype == torch.float32 and all(grad is None or grad.dtype == torch.bfloat16 for grad in grads.values()):
        dtype = torch.bfloat16
    tensors = {}
    unfit = []
    for weight, grad in grads.items():
        if grad is not None and grad.dtype == dtype and grad.is_contiguous():
            tensors[weight] = grad
        else:
            tensors[weight] = torch.empty(weight.layout.piece_shape, dtype=dtype, device=weight.device)
            unfit.append(weight)
    _fill([tensors[weight] for weight in unfit], [grads[weight] for weight in unfit])
    return tensors


def _fill(targets: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Copy each gradient into its target, or zero the target if there is none."""
    to_zero, to_copy, sources = [], [], []
    for target, grad in zip(targets, grads, strict=True):
        if grad is None:
            to_zero.append(target)
        else:
            to_copy.append(target)
            sources.append(grad)
    if to_zero:
        internals.zero_each_(to_zero)
    internals.copy_all(to_copy, sources)


def _shards_in(row: Tensor, weights: Sequence[Weight]) -> list[Tensor]:
    """The shards in a row. Each has a version counter of its own, by which ``no_sync`` sees a gradient zeroed."""
    layouts = [weight.layout for weight in weights]
    parts = row.unsafe_split_with_sizes([layout.stride for layout in layouts])
    return [
        part.as_strided(layout.local_shape, layout.local_strides) for part, layout in zip(parts, layouts, strict=True)
    ]


def _hand_out(weights: Sequence[Weight], rows: Sequence[Tensor]) -> None:
    (row,) = rows
    add_gradients(weights, _shards_in(row, weights))
