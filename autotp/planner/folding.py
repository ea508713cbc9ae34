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
    """One traced call of a block."""

    name: str
    ops: range  # the numbers of the autograd nodes that it made
    input: Tensor | None  # its first tensor argument
    shapes: list[Any]  # of its outputs
    twins: list[str] = field(default_factory=list)  # the blocks that were skipped in its favour


def watch_blocks(model: nn.Module, fold: bool) -> list[Block]:
    """A list that fills with the calls of blocks as the model runs. With ``fold``, repeated ones are skipped.

    The model must be a copy, because its blocks get another forward.
    """
    blocks: list[Block] = []
    for prefix, stack in _stacks(model, ""):
        chain = _Chain(blocks, fold)
        for index, module in stack.named_children():
            vars(module)["forward"] = functools.partial(chain.call, f"{prefix}{index}", _kind(module), module.forward)
    return blocks


def _stacks(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The outermost lists of modules, each with the prefix of its members' names."""
    if isinstance(module, nn.ModuleList):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from _stacks(child, f"{prefix}{name}.")


def _kind(block: nn.Module) -> tuple[Any, ...]:
    """What blocks must have in common for one to stand for another."""
    modules = [(name, type(module), _flags(module)) for name, module in block.named_modules()]
    shapes = [(name, parameter.shape) for name, parameter in block.named_parameters()]
    return (*modules, *shapes)


def _flags(module: nn.Module) -> tuple[Any, ...]:
    """The attributes that may steer a module's code. Numbers are left out, because a block's index is among them."""
    return tuple((name, value) for name, value in vars(module).items() if value is None or type(value) in (bool, str))


def _shapes(value: Any) -> list[Any]:
    return [getattr(leaf, "shape", None) for leaf in internals.pytree.tree_leaves(value)]


def _first_tensor(value: Any) -> Tensor | None:
    return next((leaf for leaf in internals.pytree.tree_leaves(value) if isinstance(leaf, Tensor)), None)


class _Chain:
    """Runs or skips the blocks of one stack.

    A block is skipped only if it is given the last block's output, and its twins kept that output's shapes.
    """

    def __init__(self, blocks: list[Block], fold: bool) -> None:
        self.blocks = blocks
        self.fold = fold
        self.traced: dict[Hashable, list[Block]] = {}  # by kind
        self.last_output: Any = None

    def call(self, name: str, kind: Hashable, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        first_input = _first_tensor((args, kwargs))
        alike = self.traced.setdefault(kind, [])
        follows_last = first_input is not None and first_input is _first_tensor(self.last_output)
        if self.fold and follows_last and len(alike) > 1 and alike[-1].shapes == _shapes(self.last_output):
            alike[-1].twins.append(name)
            return self.last_output

        first_op = internals.next_node_number()
        self.last_output = forward(*args, **kwargs)
        block = Block(name, range(first_op, internals.next_node_number()), first_input, _shapes(self.last_output))
        alike.append(block)
        self.blocks.append(block)
        return self.last_output
