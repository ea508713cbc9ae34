"""Trace two blocks of each kind and let the second stand for the rest, so that planning hardly grows with depth."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from autotp.passes import torch_internals as internals


@dataclass(eq=False)
class Block:
    """One traced call. ``ops`` holds the numbers of the autograd nodes that it made."""

    name: str
    ops: range
    input: Tensor | None
    shapes: list[Any]
    twins: list[str] = field(default_factory=list)  # the blocks that were skipped in its favour


def watch_blocks(model: nn.Module, fold: bool) -> list[Block]:
    """The list fills as the model runs. It must be a copy, because its blocks get another forward."""
    blocks: list[Block] = []
    for prefix, stack in _stacks(model, ""):
        chain = _Chain(blocks, fold)
        for index, module in stack.named_children():
            vars(module)["forward"] = functools.partial(chain.call, f"{prefix}{index}", _kind(module), module.forward)
    return blocks


def _stacks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, nn.ModuleList):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _stacks(child, f"{prefix}{name}.")


def _kind(block: nn.Module) -> tuple[Any, ...]:
    """Numbers are left out, because a block's index is among them."""
    flags = (
        (name, type(module), *((key, x) for key, x in vars(module).items() if x is None or type(x) in (bool, str)))
        for name, module in block.named_modules()
    )
    return (*flags, *((name, p.shape) for name, p in block.named_parameters()))


def _shapes(value: Any) -> list[Any]:
    return [getattr(x, "shape", None) for x in internals.pytree.tree_leaves(value)]


def _first_tensor(value: Any) -> Tensor | None:
    return next((x for x in internals.pytree.tree_leaves(value) if isinstance(x, Tensor)), None)


class _Chain:
    """A block is skipped only if it is given the last block's output, and its twins kept that output's shapes."""

    def __init__(self, blocks: list[Block], fold: bool) -> None:
        self.blocks, self.fold = blocks, fold
        self.traced: dict[Hashable, list[Block]] = {}
        self.output: Any = None

    def call(self, name: str, kind: Hashable, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, alike = _first_tensor((args, kwargs)), self.traced.setdefault(kind, [])
        follows = x is not None and x is _first_tensor(self.output)
        if self.fold and follows and len(alike) > 1 and alike[-1].shapes == _shapes(self.output):
            alike[-1].twins.append(name)
            return self.output
        start, self.output = internals.next_node_number(), forward(*args, **kwargs)
        alike.append(Block(name, range(start, internals.next_node_number()), x, _shapes(self.output)))
        self.blocks.append(alike[-1])
        return self.output
