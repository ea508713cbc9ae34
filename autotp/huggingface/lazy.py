"""Tensors that note what is done to them, and read no file.

transformers' loader and saver rename, fuse and tie tensors by rules of their own. Given these, they do all of that
and hold no weight. Joins and transposes only move the parts, so a rank can still read just its slices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.checkpoint.boxes import Box
from autotp.checkpoint.stored import Part, Stored
from autotp.passes import torch_internals as internals
from autotp.passes.spans import Spans

aten = torch.ops.aten
pytree = internals.pytree
_COPIES = (aten.alias, aten.clone, aten.detach, aten._to_copy)


class Lazy(Tensor):
    """A tensor whose values are a ``Stored``. An op on it returns another, unless the op needs the values now."""

    stored: Stored

    __torch_function__: Any = internals.NO_TORCH_FUNCTION

    @staticmethod
    def of(stored: Stored) -> Lazy:
        strides = torch.empty(stored.shape, device="meta").stride()
        like = torch.empty(0, dtype=stored.dtype, device="cpu")
        lazy = internals.wrapper_tensor(Lazy, stored.shape, strides, 0, like)
        lazy.stored = stored
        return lazy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Lazy{tuple(self.shape)}"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        schema = internals.schema_of(op)
        returns_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        if schema.is_mutable or not returns_tensors:
            return _run_now(op, args, kwargs)
        meta_results = _run_on_meta(op, args, kwargs)
        parts = _rearranged_parts(op.overloadpacket, args)
        if parts is not None:
            return Lazy.of(Stored(tuple(meta_results.shape), meta_results.dtype, parts))
        return _run_later(op, args, kwargs, meta_results)


def stored_of(tensor: Tensor) -> Stored:
    return tensor.stored if isinstance(tensor, Lazy) else Stored.of(tensor)


def _with_values(arguments: Any) -> Any:
    """The arguments, with each lazy tensor read whole."""
    return pytree.tree_map_only(Lazy, lambda lazy: lazy.stored.whole(), arguments)


def _run_now(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    real_args, real_kwargs = _with_values((args, kwargs))
    result = op(*real_args, **real_kwargs)
    if internals.schema_of(op).is_mutable and isinstance(args[0], Lazy):
        args[0].stored = Stored.of(real_args[0])
        return args[0]
    return result


def _run_on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Find the shapes and types of an op's results."""

    def on_meta(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    meta_args, meta_kwargs = pytree.tree_map_only(Tensor, on_meta, (args, kwargs))
    if "device" in meta_kwargs:
        meta_kwargs["device"] = "meta"
    return op(*meta_args, **meta_kwargs)


def _run_later(op: Any, args: Any, kwargs: dict[str, Any], meta_results: Any) -> Any:
    """Lazy results, each of which reads the operands whole and runs the op."""
    operands = pytree.tree_map_only(Lazy, lambda lazy: Lazy.of(lazy.stored), (args, kwargs))  # safe from later writes
    if op is aten.view.default:
        op = aten.reshape  # what is read may have other strides than a lazy tensor claims

    def compute(index: int) -> Tensor:
        real_args, real_kwargs = _with_values(operands)
        return pytree.tree_leaves(op(*real_args, **real_kwargs))[index]

    likes, structure = pytree.tree_flatten(meta_results)
    results = []
    for index, like in enumerate(likes):
        results.append(Lazy.of(Stored.computed(like.shape, like.dtype, functools.partial(compute, index))))
    return pytree.tree_unflatten(results, structure)


def _rearranged_parts(op: Any, args: Any) -> list[Part] | None:
    """The result's parts, if the op only rearranges those of its operands."""
    if op in _COPIES:
        return _mapped_parts(args[0], lambda box: box, lambda values: values)
    if op is aten.permute:
        return _permuted_parts(args[0], args[1])
    if op is aten.t:
        return _permuted_parts(args[0], list(reversed(range(args[0].ndim))))
    if op is aten.transpose:
        tensor, first, second = args
        order = list(range(tensor.ndim))
        order[first], order[second] = order[second], order[first]
        return _permuted_parts(tensor, order)
    if op is aten.cat:
        return _concatenated_parts(*args)
    if op is aten.stack:
        return _stacked_parts(*args)
    return None


def _permuted_parts(tensor: Tensor, order: Sequence[int]) -> list[Part]:
    def permuted(box: Box) -> Box:
        return Box(tuple(box.indices[dim] for dim in order))

    return _mapped_parts(tensor, permuted, lambda values: values.permute(tuple(order)))


def _concatenated_parts(tensors: Sequence[Tensor], dim: int = 0) -> list[Part]:
    dim %= tensors[0].ndim

    def shifted(offset: int, box: Box) -> Box:
        return box.along(dim, box.indices[dim].shift(offset))

    parts = []
    offset = 0
    for tensor in tensors:
        parts += _mapped_parts(tensor, functools.partial(shifted, offset), lambda values: values)
        offset += tensor.shape[dim]
    return parts


def _stacked_parts(tensors: Sequence[Tensor], dim: int = 0) -> list[Part]:
    dim %= tensors[0].ndim + 1

    def placed(position: int, box: Box) -> Box:
        return Box((*box.indices[:dim], Spans.span(position, position + 1), *box.indices[dim:]))

    parts = []
    for position, tensor in enumerate(tensors):
        parts += _mapped_parts(tensor, functools.partial(placed, position), lambda values: values.unsqueeze(dim))
    return parts


def _mapped_parts(tensor: Tensor, on_box: Callable[[Box], Box], on_values: Callable[[Tensor], Tensor]) -> list[Part]:
    """A tensor's parts, with each box changed now, and its values changed to match when they are read."""
    source = stored_of(tensor)

    def read_changed(read: Callable[[], Tensor]) -> Tensor:
        return on_values(read().to(source.dtype))

    return [(on_box(box), functools.partial(read_changed, read)) for box, read in source.all_parts]
