"""One use of an ATen op, described by the whole shapes of its tensors."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from . import torch_internals as internals
from .extents import Shape, estimate, extent
from .operations import Op, operation_of

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Spec:
    """What a rule may know of a tensor."""

    shape: Shape
    dtype: torch.dtype
    numel: int

    @staticmethod
    def of(tensor: Tensor) -> Spec:
        return Spec(tuple(map(extent, tensor.shape)), tensor.dtype, math.prod(map(estimate, tensor.shape)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass
class Call:
    """``operands`` are the tensor arguments by name; the members of a list are ``tensors.0``, ``tensors.1``, ..."""

    op: Op
    arguments: Arguments
    operands: dict[str, Spec]
    results: list[Spec | None]

    @staticmethod
    def of(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Call:
        arguments = {name: _describe(value) for name, value in named(op, args, kwargs).items()}
        results = [Spec.of(value) if isinstance(value, Tensor) else None for value in as_list(result)]
        return Call(op, arguments, dict(members(arguments, lambda value: isinstance(value, Spec))), results)

    @staticmethod
    def of_node(node: fx.Node) -> Call:
        operation = operation_of(node)
        assert operation is not None
        args, kwargs = fx.node.map_arg((operation.args, operation.kwargs), lambda arg: arg.meta.get("val"))
        return Call.of(operation.op, args, kwargs, node.meta.get("val"))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def name(self) -> str:
        return op_name(self.op)

    @property
    def first(self) -> Spec:
        return next(iter(self.operands.values()))

    @property
    def result(self) -> Spec:
        assert self.results[0] is not None
        return self.results[0]


def op_name(op: Op) -> str:
    """The name that rules go by: an in-place op shares its functional twin's."""
    return _common_name(internals.schema_of(op).name)


def name_of(node: fx.Node) -> str:
    """That of the node's op, or nothing if it has none."""
    operation = operation_of(node)
    return op_name(operation.op) if operation else ""


@functools.cache
def _common_name(name: str) -> str:
    """Each version and each build of flash-attention has a namespace of its own."""
    name = re.sub(r"^\w*flash_?attn\w*::", "flash_attn::", name.removeprefix("aten::"))
    return name if name.endswith("__") else name.removesuffix("_")


def named(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Every argument of the op's schema by name, with defaults filled in."""
    return {
        formal.name: args[index] if index < len(args) else kwargs.get(formal.name, _default(formal))
        for index, formal in enumerate(internals.schema_of(op).arguments)
    }


def unnamed(op: Op, arguments: Arguments) -> tuple[list[Any], Arguments]:
    """The inverse of :func:`named`. Keywords left at their default are dropped."""
    args = [arguments[formal.name] for formal in internals.schema_of(op).arguments if not formal.kwarg_only]
    keywords = [formal for formal in internals.schema_of(op).arguments if formal.kwarg_only]
    return args, {f.name: arguments[f.name] for f in keywords if arguments[f.name] is not _default(f)}


def members(arguments: Arguments, wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if isinstance(value, (list, tuple)):
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value) if wanted(item))
        elif wanted(value):
            yield name, value


def replaced(arguments: Arguments, operands: Mapping[str, Any]) -> Arguments:
    """``arguments`` with the named operands swapped in."""
    return {
        name: [operands.get(f"{name}.{index}", item) for index, item in enumerate(value)]
        if isinstance(value, (list, tuple))
        else operands.get(name, value)
        for name, value in arguments.items()
    }


def run_for_shapes(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The op on tensors without values. torch knows the shapes of a grouped product only in bfloat16."""
    if op is not torch.ops.aten._grouped_mm.default:
        return op(*args, **kwargs)
    a = named(op, args, kwargs)
    left, right = a["self"], a["mat2"]
    experts = ()
    if left.ndim == right.ndim:
        experts = a["offs"].shape if left.ndim == 2 else left.shape[:1]
    return left.new_empty((*experts, left.shape[-2], right.shape[-1]), dtype=a["out_dtype"])


def as_list(result: Any) -> list[Any]:
    """An op's results, one after another even where it nests them."""
    if not isinstance(result, (list, tuple)):
        return [result]
    return [leaf for item in result for leaf in as_list(item)]


def _default(formal: Any) -> Any:
    return formal.default_value if formal.has_default_value() else None


def _describe(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_describe(item) for item in value]
    if isinstance(value, Tensor):
        return Spec.of(value)
    return extent(value) if isinstance(value, torch.SymInt) else value
