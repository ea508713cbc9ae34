"""Tensors that note what is done to them, and read no file.

transformers' loader and saver rename, fuse and tie tensors by rules of their own. Given these, they do all of that
and hold no weight. Joins and transposes only move the parts, so a rank can still read just its slices.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.checkpoint.boxes import Box
from autotp.checkpoint.stored import Part, Stored
from autotp.passes import torch_internals as internals
from autotp.passes.spans import Spans

aten = torch.ops.aten
_COPIES = (aten.alias, aten.clone, aten.detach, aten._to_copy)


class Lazy(Tensor):
    stored: Stored

    __torch_function__: Any = internals.NO_TORCH_FUNCTION

    @staticmethod
    def of(stored: Stored) -> Lazy:
        strides = torch.empty(stored.shape, device="meta").stride()
        lazy = internals.wrapper_tensor(
            Lazy, stored.shape, strides, 0, torch.empty(0, dtype=stored.dtype, device="cpu")
        )
        lazy.stored = stored
        return lazy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy{tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if internals.schema_of(op).is_mutable or not any(
            "Tensor" in str(result.type) for result in internals.schema_of(op).returns
        ):
            values, keywords = _read((args, kwargs))
            result = op(*values, **keywords)
            if internals.schema_of(op).is_mutable and isinstance(first, Lazy):
                first.stored = Stored.of(values[0])
                return first
            return result
        shapes, keywords = internals.pytree.tree_map_only(
            Tensor, lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), (args, kwargs)
        )
        likes = op(*shapes, **keywords | ({"device": "meta"} if "device" in keywords else {}))
        if (parts := _moved(op.overloadpacket, args)) is not None:
            return Lazy.of(Stored(tuple(likes.shape), likes.dtype, parts))
        sources = internals.pytree.tree_map_only(Lazy, lambda x: Lazy.of(x.stored), (args, kwargs))

        def compute(index: int) -> Tensor:
            values, keywords = _read(sources)
            return internals.pytree.tree_leaves((aten.reshape if op is aten.view.default else op)(*values, **keywords))[
                index
            ]

        leaves, structure = internals.pytree.tree_flatten(likes)
        made = [Stored.computed(x.shape, x.dtype, functools.partial(compute, k)) for k, x in enumerate(leaves)]
        return internals.pytree.tree_unflatten(list(map(Lazy.of, made)), structure)


def _read(values: Any) -> Any:
    return internals.pytree.tree_map_only(Lazy, lambda x: x.stored.whole(), values)


def stored_of(tensor: Tensor) -> Stored:
    return tensor.stored if isinstance(tensor, Lazy) else Stored.of(tensor)


def _moved(op: Any, args: Any) -> list[Part] | None:
    """The result's parts, if the op only rearranges its operands'."""
    if op in _COPIES:
        return _then(args[0], lambda axes: axes, lambda x: x)
    if op in (aten.t, aten.transpose, aten.permute):
        order = list(range(args[0].ndim))[:: -1 if op is aten.t else 1] if op is not aten.permute else args[1]
        if op is aten.transpose:
            order[args[1]], order[args[2]] = order[args[2]], order[args[1]]
        return _then(args[0], lambda axes: [axes[dim] for dim in order], lambda x: x.permute(order))
    if op not in (aten.cat, aten.stack):
        return None
    stacks, parts, offset = op is aten.stack, [], 0
    dim = (args[1] if len(args) > 1 else 0) % (args[0][0].ndim + stacks)
    for tensor in args[0]:

        def shifted(axes: Sequence[Spans], offset: int = offset) -> list[Spans]:
            return [*axes[:dim], (Spans.span(0, 1) if stacks else axes[dim]).shift(offset), *axes[dim + (not stacks) :]]

        parts += _then(tensor, shifted, lambda x: x.unsqueeze(dim) if stacks else x)
        offset += 1 if stacks else tensor.shape[dim]
    return parts


def _then(tensor: Tensor, on_axes: Any, on_values: Any) -> list[Part]:
    source = stored_of(tensor)
    return [
        (Box(tuple(on_axes(box.axes))), lambda read=read: on_values(read().to(source.dtype)))  # type: ignore[misc]
        for box, read in source.parts
    ]
