"""Cut the products that give weights' gradients out of a backward graph, for a pipeline's zero-bubble schedule.

The graph returns their operands instead. The previous stage then gets its gradient sooner, and the products fill a time
in which this stage would wait. All that can be fused stays in the graph.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autotp.passes import torch_internals as internals
from autotp.passes.call import name_of
from autotp.zero.coordinator import Coordinator
from autotp.zero.lending import wanted_weight
from autotp.zero.pipeline.sums import GradientSums
from autotp.zero.weight import Weight

from .accumulating import AccumulatingProducts, Compiled, can_accumulate, lent_to_running_call, product_behind

_PRODUCTS = ("mm", "bmm", "_grouped_mm", "_scaled_mm")


@dataclass
class _LateGradient:
    """One weight's gradient, as a function of some results of the rest of the graph."""

    position: int  # of the weight among the forward's inputs
    output: int  # of the gradient among the backward's outputs
    operands: slice  # likewise
    compute: fx.GraphModule
    is_transposed: bool | None  # ``None`` unless it is one plain product, which can be added straight to a sum

    def add_to(self, sums: GradientSums, weight: Weight, operands: Sequence[Tensor]) -> None:
        if self.is_transposed is None:
            sums.add((weight,), [self.compute.forward(*operands)])
        else:
            left, right = (each.t() for each in reversed(operands)) if self.is_transposed else operands
            sums.accumulator_for(weight).add_product(left, right)


class DeferredProducts(AccumulatingProducts):
    def __init__(self, coordinator: Coordinator | None, weights: Collection[int]) -> None:
        super().__init__(coordinator, weights)
        self._deferred: list[_LateGradient] = []

    def _product_to_mark(self, gradient: fx.Node) -> fx.Node | None:
        chain = _chain_to(gradient)
        return chain[0] if chain else None

    def rewrite(self, backward: fx.GraphModule) -> None:
        output = backward.graph.output_node()
        values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
        self._deferred = []
        for index, value in enumerate(values[:]):
            chain = _chain_to(value) if isinstance(value, fx.Node) and values.count(value) == 1 else []
            if chain and "gradient_of" in chain[0].meta:
                operands = chain[0].all_input_nodes
                plain = product_behind(value) if can_accumulate(value.meta["val"]) and len(operands) == 2 else None
                places = slice(len(values), len(values) + len(operands))
                position = chain[0].meta["gradient_of"]
                self._deferred.append(
                    _LateGradient(position, index, places, _graph_of(chain), plain[1] if plain else None)
                )
                values[index] = None
                values += operands
        if self._deferred:
            output.args = (tuple(values),)
            output.meta.pop("desc", None)
            backward.graph.eliminate_dead_code()
            backward.recompile()

    def around_backward(self, compiled: Compiled) -> Compiled:
        deferred = self._deferred
        if not deferred:
            return compiled

        def run(inputs: list[Any]) -> Any:
            results, call = list(compiled(inputs)), lent_to_running_call()
            sums = call and call.coordinator.sums
            for each in deferred:
                weight = wanted_weight(call.copies[each.position]) if call and sums else None
                if not (weight and sums):
                    results[each.output] = each.compute.forward(*results[each.operands])
                elif sums.deferred is None:
                    each.add_to(sums, weight, results[each.operands])
                else:
                    sums.deferred.append(functools.partial(each.add_to, sums, weight, results[each.operands]))
            return results[: deferred[0].operands.start]

        return run


def _chain_to(gradient: fx.Node) -> list[fx.Node]:
    """A product, and the views and casts that make it this gradient. It is empty if anything else needs them."""
    is_local = isinstance(gradient.target, internals.OpOverload) and gradient.target.namespace in ("aten", "prims")
    if len(gradient.users) != 1 or not is_local:
        return []
    operands = gradient.all_input_nodes
    if name_of(gradient) in _PRODUCTS:
        return [gradient] if all(isinstance(each.meta.get("val"), Tensor) for each in operands) else []
    before = _chain_to(operands[0]) if len(operands) == 1 else []
    return before and [*before, gradient]


def _graph_of(chain: list[fx.Node]) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {operand: graph.placeholder(operand.name) for operand in chain[0].all_input_nodes}
    for node in chain:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}
    graph.output(copies[chain[-1]])
    return fx.GraphModule(torch.nn.Module(), graph)
