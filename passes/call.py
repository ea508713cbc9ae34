"""One use of an op, described by the whole shapes of its tensors, and helpers for an op's arguments."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from . import torch_internals as internals
from .extents import Shape, estimate, extent
from .operations import Op, operation_of

Arguments = dict[str, Any]
UNREDUCED, AVERAGED, SUMMED = range(3)  # the values of ATen's argument ``reduction``


@dataclass(frozen=True)
class Spec:
    """What a rule may know of a tensor. ``shape`` may be symbolic; ``sizes`` are the numbers seen while tracing."""

    shape: Shape
    dtype: torch.dtype
    sizes: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> Spec:
        return Spec(tuple(map(extent, tensor.shape)), tensor.dtype, tuple(map(estimate, tensor.shape)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize


@dataclass
class Call:
    """One use of an op. In ``arguments``, each tensor is replaced by its :class:`Spec`; ``given`` has the originals.

    ``operands`` are the tensor arguments by name. The members of a list are ``tensors.0``, ``tensors.1``, ...
    """

    op: Op
    arguments: Arguments
    operands: dict[str, Spec]
    results: list[Spec | None]
    given: Arguments = field(repr=False, compare=False)

    @staticmethod
    def of(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Call:
        given = named(op, args, kwargs)
        arguments = {name: _describe(value) for name, value in given.items()}
        operands = dict(members(arguments, lambda value: isinstance(value, Spec)))
        results = [Spec.of(value) if isinstance(value, Tensor) else None for value in as_list(result)]
        return Call(op, arguments, operands, results, given)

    @staticmethod
    def of_node(node: fx.Node) -> Call:
        operation = operation_of(node)
        assert operation is not None
        args, kwargs = traced_values((operation.args, operation.kwargs))
        return Call.of(operation.op, args, kwargs, node.meta.get("val"))

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def name(self) -> str:
        return op_name(self.op)

    @property
    def is_backward(self) -> bool:
        return self.name.endswith("backward")

    @property
    def first(self) -> Spec:
        """The first operand."""
        return next(iter(self.operands.values()))

    @property
    def result(self) -> Spec:
        """The first result."""
        assert self.results[0] is not None
        return self.results[0]


def op_name(op: Op) -> str:
    """The name that rules go by: an in-place op shares its functional twin's."""
    return _common_name(internals.schema_of(op).name)


def name_of(node: fx.Node) -> str:
    """The name of the node's op, or an empty string if it has no op."""
    operation = operation_of(node)
    return op_name(operation.op) if operation else ""


@functools.cache
def _common_name(name: str) -> str:
    """Each version and each build of flash-attention has a namespace of its own."""
    name = re.sub(r"^\w*flash_?attn\w*::", "flash_attn::", name.removeprefix("aten::"))
    return name if name.endswith("__") else name.removesuffix("_")


def traced_values(arguments: Any) -> Any:
    """``arguments`` with each node replaced by the value that it had while it was traced."""
    return fx.node.map_arg(arguments, lambda node: node.meta.get("val"))


def named(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    """Every argument of the op's schema by name, with defaults filled in."""
    return {
        formal.name: args[index] if index < len(args) else kwargs.get(formal.name, _default(formal))
        for index, formal in enumerate(internals.schema_of(op).arguments)
    }


def unnamed(op: Op, arguments: Arguments) -> tuple[list[Any], Arguments]:
    """The inverse of :func:`named`. Keywords left at their default are dropped."""
    args = []
    kwargs = {}
    for formal in internals.schema_of(op).arguments:
        value = arguments[formal.name]
        if not formal.kwarg_only:
            args.append(value)
        elif value is not _default(formal):
            kwargs[formal.name] = value
    return args, kwargs


def members(arguments: Arguments, wanted: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """The wanted arguments and members of lists, each under its name as an operand."""
    for name, value in arguments.items():
        if isinstance(value, (list, tuple)):
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value) if wanted(item))
        elif wanted(value):
            yield name, value


def replaced(arguments: Arguments, operands: Mapping[str, Any]) -> Arguments:
    """``arguments`` with the named operands swapped in."""
    changed = {}
    for name, value in arguments.items():
        if isinstance(value, (list, tuple)):
            changed[name] = [operands.get(f"{name}.{index}", item) for index, item in enumerate(value)]
        else:
            changed[name] = operands.get(name, value)
    return changed


def run_for_shapes(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run the op on tensors without values. torch knows the shapes of a grouped product only in bfloat16."""
    if op is not torch.ops.aten._grouped_mm.default:
        return op(*args, **kwargs)
    arguments = named(op, args, kwargs)
    left, right = arguments["self"], arguments["mat2"]
    experts = ()
    if left.ndim == right.ndim:
        experts = arguments["offs"].shape if left.ndim == 2 else left.shape[:1]
    return left.new_empty((*experts, left.shape[-2], right.shape[-1]), dtype=arguments["out_dtype"])


def as_list(result: Any) -> list[Any]:
    """An op's results, one after another even where it nests them."""
    if not isinstance(result, (list, tuple)):
        return [result]
    leaves = []
    for item in result:
        leaves += as_list(item)
    return leaves


def _default(formal: Any) -> Any:
    return formal.default_value if formal.has_default_value() else None


def _describe(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_describe(item) for item in value]
    if isinstance(value, Tensor):
        return Spec.of(value)
    return extent(value) if isinstance(value, torch.SymInt) else value
