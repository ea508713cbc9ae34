"""Keep the copies of a weight within a tp group bit-identical.

A weight that is not split is whole on every rank, and a few rows of a split one may be held twice, such as a
key-value head that two ranks need. Each holder computes the gradient for itself, and on GPUs the last bits can
differ. Updates would then move the copies apart, so every holder takes the gradient of the first.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from autotp.passes import torch_internals as internals
from autotp.passes.placement import Placement, owners
from autotp.passes.spans import Spans

from .layout import Layout, layout_of, own_shard
from .mesh import Mesh

_BUCKET_BYTES = 2**27


def has_copies(layout: Layout) -> bool:
    cut = layout.placement.cut
    return layout.mesh["tp"].size > 1 and (cut is None or not cut.disjoint)


def plain_gradient(gradient: Any) -> Any:
    """Uncompiled code that uses a whole weight beside split tensors gives it a split tensor for a gradient."""
    return gradient.as_plain() if hasattr(type(gradient), "as_plain") else gradient


def dense_gradient(gradient: Any) -> Any:
    """As ``plain_gradient``, for one that is to be reduced or cut. That of an embedding may be sparse."""
    gradient = plain_gradient(gradient)
    return gradient.to_dense() if gradient is not None and gradient.is_sparse else gradient


def _agree_on_whole(gradients: Sequence[Tensor], mesh: Mesh) -> None:
    """For weights that tp does not split. ZeRO's shards of them line up across the group, so those will do too."""
    for bucket in _buckets(gradients):
        flat = internals.flatten(bucket)
        dist.broadcast(flat, group=mesh["tp"].group_for(flat), group_src=0)
        internals.copy_each_(bucket, internals.unflatten(flat, bucket))


def agree_on_shared_rows(gradients: Sequence[tuple[Layout, Tensor]], mesh: Mesh) -> None:
    """For pieces that overlap. The first holder of a row sends it and the others zeros, so the sum is exact."""
    by_dtype: dict[torch.dtype, list[tuple[Layout, Tensor]]] = defaultdict(list)
    for layout, gradient in gradients:
        by_dtype[gradient.dtype].append((layout, gradient))
    for pairs in by_dtype.values():
        rows = [find_shared_rows(layout.placement, layout.shape, mesh["tp"].rank) for layout, _ in pairs]
        flat = pairs[0][1].new_zeros(sum(each.numel for each in rows))
        sent: list[tuple[Tensor, Tensor]] = []
        received: list[tuple[Tensor, Tensor]] = []
        parts = flat.split([each.numel for each in rows])
        for (layout, gradient), shared, part in zip(pairs, rows, parts, strict=True):
            sent += _matching_rows(gradient, part.view(shared.shape), layout.placement.dim, shared.owned)
            received += _matching_rows(gradient, part.view(shared.shape), layout.placement.dim, shared.borrowed)
        _copy([(slot, own) for own, slot in sent])
        dist.all_reduce(flat, group=mesh["tp"].group_for(flat))
        _copy(received)


def _matching_rows(
    piece: Tensor, shared: Tensor, dim: int, spans: list[tuple[int, int, int]]
) -> list[tuple[Tensor, Tensor]]:
    """For each span, a view of it in the piece and one among the shared rows."""
    return [(piece.narrow(dim, local, length), shared.narrow(dim, common, length)) for local, common, length in spans]


def _copy(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        internals.copy_each_([target for target, _ in pairs], [source for _, source in pairs])


@dataclass(frozen=True)
class _SharedRows:
    """A span is its start in this rank's piece, its start among the shared rows, and its length."""

    shape: torch.Size
    owned: list[tuple[int, int, int]]
    borrowed: list[tuple[int, int, int]]

    @property
    def numel(self) -> int:
        return self.shape.numel()


@functools.cache
def find_shared_rows(placement: Placement, shape: tuple[int, ...], rank: int) -> _SharedRows:
    assert placement.cut is not None
    held = placement.cut.over(shape[placement.dim])
    owned = owners(held)
    shared = Spans.union(piece - own for piece, own in zip(held, owned, strict=True))

    def spans(rows: Spans) -> list[tuple[int, int, int]]:
        return [(held[rank].position(start), shared.position(start), stop - start) for start, stop in rows]

    size = torch.Size([*shape[: placement.dim], shared.count, *shape[placement.dim + 1 :]])
    return _SharedRows(size, spans(owned[rank] & shared), spans(held[rank] - owned[rank]))


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    filling: dict[tuple[torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    sizes: dict[tuple[torch.dtype, torch.device], int] = defaultdict(int)
    for tensor in tensors:
        kind = tensor.dtype, tensor.device
        filling[kind].append(tensor)
        sizes[kind] += tensor.nbytes
        if sizes[kind] >= _BUCKET_BYTES:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()


@torch.no_grad()
def agree_on_gradients(parameters: Iterable[Tensor], mesh: Mesh) -> None:
    """Every rank of the group gives the same parameters, in one order. None is a shard of a piece that overlaps."""
    whole, overlapping = [], []
    for parameter in parameters:
        layout, gradient = layout_of(parameter), parameter.grad
        if layout is None or gradient is None:
            continue
        if gradient.is_sparse:  # the ranks have looked up the same rows
            parameter.grad = gradient.coalesce()
            whole.append(parameter.grad.values())
        elif layout.placement.cut is None:
            whole.append(gradient)
        else:
            overlapping.append((layout, gradient))
    with internals.named_range("autotp::replicas"):
        _agree_on_whole(whole, mesh)
        agree_on_shared_rows(overlapping, mesh)


class AfterBackward:
    """For a model whose gradients autograd accumulates by itself: agree at the end of each backward."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.mesh = mesh
        self._touched: dict[int, Tensor] = {}
        self._backward = -1  # the one at whose end they will be agreed
        self._handles: list[RemovableHandle] = []
        for number, parameter in enumerate(map(own_shard, model.parameters())):
            layout = layout_of(parameter)
            is_trained = parameter.requires_grad
            if layout and has_copies(layout) and (parameter.is_floating_point() or parameter.is_complex()):
                parameter.requires_grad_(True)  # a frozen weight takes no hook, and may be trained later
                hook = functools.partial(self._note, number)
                self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
                self._handles.append(parameter.register_hook(plain_gradient))
                parameter.requires_grad_(is_trained)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _note(self, number: int, parameter: Tensor) -> None:
        self._touched[number] = parameter
        if self._backward != internals.current_backward():
            self._backward = internals.current_backward()
            internals.after_backward(self._finish)

    def _finish(self) -> None:
        touched, self._touched = self._touched, {}
        agree_on_gradients((touched[number] for number in sorted(touched)), self.mesh)
