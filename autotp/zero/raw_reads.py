"""Refuse a forward that computes with a parameter itself, which holds only this rank's shard."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from .lending import is_lending_node
from .seen import Seen
from .weight import Unit, Weight, any_sharded


class RawReadCheck:
    """Walks a forward's autograd graph, in which every path to a parameter must pass through the lender."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._applies = any_sharded(weights)
        self._names = {id(weight.parameter): weight.layout.name for weight in weights}
        self._checked = Seen()

    def require_none(self, outputs: Sequence[Tensor], first_node: int, uses: Sequence[Unit]) -> None:
        """The graph is walked once for each order of uses and number of autograd nodes."""
        if self._applies and torch.is_grad_enabled():
            node_count = internals.next_node_number() - first_node
            self._checked.once((node_count, *uses), lambda: self._walk(outputs, first_node))

    def _walk(self, outputs: Sequence[Tensor], first_node: int) -> None:
        waiting: list[Any] = [output.grad_fn for output in outputs]
        visited = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in visited or is_lending_node(node):
                continue
            visited.add(node)
            leaf = getattr(node, "variable", None)
            if id(leaf) in self._names:
                raise UsageError(
                    f"forward uses the shard of {self._names[id(leaf)]}, as parameters() gives it. "
                    "Under zero=, forward must read weights as attributes of their modules"
                )
            if internals.node_number(node) >= first_node:
                waiting += [child for child, _ in node.next_functions]
