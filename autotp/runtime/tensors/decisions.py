"""Choose how an uncompiled op runs on pieces, and remember the choice for later calls of the same geometry."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotp.passes.call import Arguments, Call, as_list, named, replaced, run_for_shapes, unnamed
from autotp.passes.operations import Writing
from autotp.passes.placement import Placement
from autotp.passes.rules.finding import rule_for
from autotp.passes.strategy import Settings, Strategy, choose, on_whole_tensors
from autotp.passes.torch_internals import FakeTensorMode, OpOverload


class Decision(NamedTuple):
    """How one call of an op runs."""

    call: Call
    strategy: Strategy
    likes: list[Any]  # tensors without values that have the shapes and strides of the whole results


class _Geometry(NamedTuple):
    """All that a decision may know of a tensor."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    def empty(self, device: torch.device | str) -> Tensor:
        last = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        memory = torch.empty(self.offset + last + 1, dtype=self.dtype, device=device)
        return memory.as_strided(self.shape, self.strides, self.offset)


@dataclass(eq=False)
class Described:
    """A call by its geometry. Equal calls are one object."""

    call: Call
    likes: list[Any]


def decide(
    op: OpOverload,
    arguments: Arguments,
    operands: Mapping[str, Tensor],
    placements: Mapping[str, Placement],
    filled: tuple[str, ...],
    settings: Settings,
) -> Decision:
    """The decision for a call. ``operands`` are the tensors among its arguments, and it returns those in ``filled``."""
    return _decide(describe(op, arguments, operands, filled), tuple(placements.items()), settings)


@functools.lru_cache(maxsize=4096)
def _decide(described: Described, placements: tuple[tuple[str, Placement], ...], settings: Settings) -> Decision:
    rule = rule_for(described.call)
    strategy = choose(rule, dict(placements), settings) if rule else on_whole_tensors(described.call)
    return Decision(described.call, strategy, described.likes)


def describe(
    op: OpOverload, arguments: Arguments, operands: Mapping[str, Tensor], filled: tuple[str, ...] = ()
) -> Described:
    geometries = {
        name: _Geometry(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.device)
        for name, tensor in operands.items()
    }
    values = [tuple(value) if isinstance(value, list) else value for value in replaced(arguments, geometries).values()]
    return _describe(op, filled, *values)


@functools.lru_cache(maxsize=4096, typed=True)
def _describe(op: OpOverload, filled: tuple[str, ...], *values: Any) -> Described:
    on_meta = op.namespace == "aten"  # another library's shape function may ask what its device can do

    def without_values(value: Any) -> Any:
        if isinstance(value, _Geometry):
            return value.empty("meta" if on_meta else value.device)
        if isinstance(value, tuple):
            return [without_values(item) for item in value]
        return torch.device("meta") if on_meta and isinstance(value, torch.device) else value

    operation = Writing(op, filled) if filled else op
    with contextlib.nullcontext() if on_meta else FakeTensorMode():
        args, kwargs = unnamed(op, named(op, [without_values(value) for value in values], {}))
        likes = run_for_shapes(operation, args, kwargs)
    return Described(Call.of(operation, args, kwargs, likes), as_list(likes))
