"""A traced forward and backward, and what any plan would make of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from autotp.passes.boundary import SHARD, UNSHARD, encode
from autotp.passes.propagate import Propagation
from autotp.passes.redistribute import Group
from autotp.passes.splits.cost import transfers
from autotp.passes.strategy import Settings

from .plans import Plan
from .tracing import Trace


@dataclass
class Step:
    """The graph of a forward and backward under a plan."""

    trace: Trace
    propagation: Propagation
    forward: set[fx.Node]  # the nodes that belong to forward
    weights: dict[fx.Node, str]  # the nodes that give whole weights, with their names

    @staticmethod
    def of(trace: Trace, plan: Plan, frozen: Collection[str] = ()) -> Step:
        """Copy the trace's graph, with weights that come in as pieces and gradients that leave as pieces."""
        losses, gradients = trace.backward
        gradients = {name: node for name, node in gradients.items() if name not in frozen}
        graph = fx.Graph()
        group = Group("", 0, plan.tp)

        def across_boundary(op: Any, node: fx.Node, name: str) -> fx.Node:
            placement = plan[name].placement
            if placement.cut is None:
                return node
            marked = graph.call_function(op, (node, encode(placement, group)))
            marked.meta.update(node.meta)
            return marked

        names = {trace.copies[node]: name for node, name in trace.weights.items()}
        copies: dict[fx.Node, fx.Node] = {}
        for node in trace.backward_graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in names:
                copies[node] = across_boundary(UNSHARD, copies[node], names[node])
        gradient_pieces = [across_boundary(SHARD, copies[node], name) for name, node in gradients.items()]
        graph.output([*(copies[node] for node in losses), *gradient_pieces])
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))

        forward = {copies[node] for node in trace.copies.values()}
        weights = {copies[node]: name for node, name in names.items()}
        return Step(trace, Propagation(graph, Settings(plan.tp)), forward, weights)

    def times(self, node: fx.Node) -> int:
        """How often the whole model runs what this node stands for."""
        block = self.trace.block_of(node)
        return 1 + len(block.twins) if block else 1

    def recomputed(self) -> set[fx.Node]:
        """What checkpointed blocks run again: whatever their backward reads, and all that leads there."""
        block_of = self.trace.block_of
        found: set[fx.Node] = set()
        waiting = [node for node in self.propagation.ops.operands if node not in self.forward and block_of(node)]
        while waiting:
            node = waiting.pop()
            for source in node.all_input_nodes:
                if source in self.forward and source not in found and block_of(source) is block_of(node):
                    found.add(source)
                    waiting.append(source)
        return found

    def collectives(self) -> Mapping[str, int]:
        """How many collectives of each kind the whole model's step makes."""
        counts: Counter[str] = Counter()
        for route, amount in transfers(self.propagation):
            counts[route] += self.times(amount.node)
        return counts
