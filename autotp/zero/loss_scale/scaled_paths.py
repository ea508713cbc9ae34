"""Refuse a float16 loss whose gradient would reach the model without passing through the loss scale."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from .seen import Seen

_REMEMBERED_FORWARDS = 256
_roots: list[Tensor] = []  # what the running backward started from


@functools.cache
def _watch_roots() -> None:
    """autograd does not tell a running backward's roots, so they are noted on the way in."""
    patches.wrap("torch.autograd.backward", _noting_roots)


def _noting_roots(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        outer_roots = _roots[:]
        if not outer_roots:
            _roots[:] = internals.tensors_in(tensors)
        try:
            stock(tensors, *args, **kwargs)
        finally:
            _roots[:] = outer_roots

    return backward


class ScaledPathCheck:
    """Walks a loss's autograd graph, in which every path into a forward must pass through a node that scales."""

    def __init__(self, is_scaling_node: Callable[[Any], bool]) -> None:
        self._is_scaling_node = is_scaling_node
        self._forwards: deque[range] = deque(maxlen=_REMEMBERED_FORWARDS)  # the numbers of each one's autograd nodes
        self._checked = Seen()
        _watch_roots()

    def note_forward(self, first_node: int) -> None:
        self._forwards.append(range(first_node, internals.next_node_number()))

    def require_scaled(self) -> None:
        """Check the running backward, unless a loss that was built in the same way has passed."""
        if not self._forwards:
            return
        # A loss that is built in another way has another last node, or another number of nodes.
        forward = self._forwards[-1]
        last_nodes = [root.grad_fn for root in _roots if root.grad_fn]
        losses = [(node.name(), internals.node_number(node) - forward.stop) for node in last_nodes]
        self._checked.once((len(forward), *losses), self._walk)

    def _walk(self) -> None:
        waiting: list[Any] = [root.grad_fn for root in _roots]
        visited = set()
        while waiting:
            node = waiting.pop()
            if node is None or node in visited or self._is_scaling_node(node):
                continue
            visited.add(node)
            waiting += [child for child, _ in node.next_functions]
            if self._is_in_a_forward(node):
                raise UsageError(
                    "in float16 the loss must be computed from what forward returns, in tensors, tuples or dicts. "
                    f"This one also uses a tensor that left another way ({node.name()}), which cannot be scaled"
                )

    def _is_in_a_forward(self, node: Any) -> bool:
        number = internals.node_number(node)
        return any(number in forward for forward in reversed(self._forwards))
