"""Have the product that gives a weight's gradient add it straight to that gradient's float32 sum.

Otherwise it is written in 16 bits, and read again to be widened or added. The graph returns no gradient for a weight
that was served so. Each backward decides anew, since only then is it known whether anything else must see the gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autotp.passes import torch_internals as internals
from autotp.passes.overlap.products import add_node
from autotp.zero.coordinator import Coordinator
from autotp.zero.gradients import Accumulator
from autotp.zero.lending import wanted_weight

aten = torch.ops.aten
LEAST_ELEMENTS = 2**20  # of a piece. For a smaller one, the pass that is saved is shorter than the host's extra work
Compiled = Callable[..., Any]


class _LentToCall(NamedTuple):
    """On the autograd node of one call of a graph."""

    coordinator: Coordinator
    copies: dict[int, Tensor]  # by their position among the graph's inputs


def lent_to_running_call() -> _LentToCall | None:
    return getattr(internals.running_node(), "lent_to_call", None)


def _accumulator_for(position: int) -> Accumulator | None:
    call = lent_to_running_call()
    if call is None:
        return None
    weight = wanted_weight(call.copies[position])
    return call.coordinator.accumulator_for(weight) if weight else None


def _unaccumulated() -> dict[int, Tensor]:
    """The gradients that the running backward graph has to return after all, by position."""
    return vars(internals.running_node()).setdefault("unaccumulated", {})


def _gradient_mm(left: Tensor, right: Tensor, position: int) -> Tensor:
    """Its result is empty, and only keeps the op in its graph."""
    if accumulator := _accumulator_for(position):
        accumulator.add_product(left, right)
    else:
        _unaccumulated()[position] = torch.mm(left, right)
    return left.new_empty(0)


_library = torch.library.Library("autotp_graph", "FRAGMENT")  # ``custom_op`` would cost the host more for each call
_library.define("gradient_mm(Tensor left, Tensor right, int position) -> Tensor")
_library.impl("gradient_mm", _gradient_mm, "CompositeExplicitAutograd")
torch.library.register_fake("autotp_graph::gradient_mm", lambda left, *_: left.new_empty(0), lib=_library)


class AccumulatingProducts:
    """Of one graph that Dynamo captured. ``weights`` are the positions of the inputs whose gradients go to ZeRO."""

    def __init__(self, coordinator: Coordinator | None, weights: Collection[int]) -> None:
        self._coordinator = coordinator
        self._weights = weights if coordinator and coordinator.reducer.keeps_whole_sums else ()
        self._marked: list[int] = []
        self._positions: dict[int, int] = {}  # behind each output of backward that has been rewritten

    def mark(self, joint: fx.GraphModule) -> None:
        """Say which products of a lowered graph are gradients. The partitioner keeps the marks."""
        self._marked = []
        for position, gradient in internals.input_gradients(joint).items():
            if position in self._weights and (product := self._product_to_mark(gradient)):
                product.meta["gradient_of"] = position
                self._marked.append(position)

    def _product_to_mark(self, gradient: fx.Node) -> fx.Node | None:
        found = product_behind(gradient)
        return found[0] if found and can_accumulate(gradient.meta["val"]) else None

    def rewrite(self, backward: fx.GraphModule) -> None:
        """Replace the marked products that other passes have left."""
        graph = backward.graph
        output = graph.output_node()
        values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        self._positions = positions = {}
        for index, value in enumerate(values):
            found = product_behind(value) if isinstance(value, fx.Node) and values.count(value) == 1 else None
            if found and "gradient_of" in found[0].meta:
                product, is_transposed = found
                positions[index] = product.meta["gradient_of"]
                values[index] = _replacement(product, is_transposed)
        if positions:
            output.args = (tuple(values),)
            graph.eliminate_dead_code()
            backward.recompile()

    def around_forward(self, compiled: Compiled) -> Compiled:
        """Give each call's autograd node the compute copies of that call."""
        coordinator, marked = self._coordinator, self._marked
        if not (coordinator and marked):
            return compiled

        def run(*args: Any) -> Any:
            results = compiled(*args)
            if node := _node_behind(results, args[marked[0]]):
                node.lent_to_call = _LentToCall(coordinator, {position: args[position] for position in marked})
            return results

        return run

    def around_backward(self, compiled: Compiled) -> Compiled:
        """Put the gradients that were not accumulated in their places among the outputs."""
        positions = self._positions
        if not positions:
            return compiled

        def run(inputs: list[Any]) -> Any:
            gradients = _unaccumulated()
            gradients.clear()  # of a backward that raised
            results = list(compiled(inputs))
            for index, position in positions.items():
                results[index] = gradients.pop(position, None)
            return results

        return run


def _node_behind(results: Sequence[Any], copy: Tensor) -> Any:
    """The autograd node of the call that took ``copy``. A result that was only passed on has another call's."""
    edge = copy.grad_fn, copy.output_nr
    for result in results:
        node: Any = getattr(result, "grad_fn", None)
        if internals.custom_function_of(node) and not hasattr(node, "lent_to_call") and edge in node.next_functions:
            return node
    return None


def can_accumulate(gradient: Tensor) -> bool:
    """Only a GPU has a product that widens its result."""
    widens = gradient.is_cuda and gradient.dtype in (torch.bfloat16, torch.float16)
    size = gradient.numel()
    return (widens or gradient.dtype == torch.float32) and isinstance(size, int) and size >= LEAST_ELEMENTS


def product_behind(gradient: fx.Node) -> tuple[fx.Node, bool] | None:
    """The product that is this gradient and nothing else, and whether it is transposed."""
    if len(gradient.users) != 1:
        return None
    if gradient.target is aten.mm.default:
        return gradient, False
    transposes = gradient.target is aten.t.default or (
        gradient.target is aten.permute.default and gradient.args[1] == [1, 0]
    )
    found = product_behind(gradient.all_input_nodes[0]) if transposes else None
    return found and (found[0], not found[1])


def _replacement(product: fx.Node, is_transposed: bool) -> fx.Node:
    graph = product.graph
    operands: Sequence[Any] = product.args
    with graph.inserting_before(product):
        if is_transposed:
            operands = [add_node(graph, aten.permute.default, operand, [1, 0]) for operand in reversed(operands)]
        return add_node(graph, torch.ops.autotp_graph.gradient_mm.default, *operands, product.meta["gradient_of"])
