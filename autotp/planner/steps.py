"""A traced forward and backward, and what any plan would make of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from torch import fx

from autotp.passes.boundary import SHARD, UNSHARD, encode
from autotp.passes.cost import transfers
from autotp.passes.propagate import Propagation
from autotp.passes.redistribute import Group
from autotp.passes.strategy import Settings

from .plans import Plan
from .tracing import Trace


@dataclass
class Step:
    """The graph of a step under a plan. ``weights`` names the nodes that give whole weights."""

    trace: Trace
    propagation: Propagation
    forward: set[fx.Node]
    weights: dict[fx.Node, str]

    @staticmethod
    def of(trace: Trace, plan: Plan) -> Step:
        graph, group, (losses, gradients) = fx.Graph(), Group("", 0, plan.tp), trace.backward
        copies: dict[fx.Node, fx.Node] = {}

        def boundary(op: object, node: fx.Node, name: str) -> fx.Node:
            if plan[name].placement.cut is None:
                return node
            marked = graph.call_function(op, (node, encode(plan[name].placement, group)))  # type: ignore[arg-type]
            marked.meta.update(node.meta)
            return marked

        names = {trace.copies[node]: name for node, name in trace.weights.items()}
        for node in trace.backward_graph.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
            if node in names:
                copies[node] = boundary(UNSHARD, copies[node], names[node])
        pieces = [boundary(SHARD, copies[node], name) for name, node in gradients.items()]
        graph.output([*(copies[node] for node in losses), *pieces])
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        forward, weights = {copies[node] for node in trace.copies.values()}, {copies[n]: x for n, x in names.items()}
        return Step(trace, Propagation(graph, Settings(plan.tp)), forward, weights)

    def times(self, node: fx.Node) -> int:
        """How often the whole model runs what this node stands for."""
        block = self.trace.block_of(node)
        return 1 + len(block.twins) if block else 1

    def recomputed(self) -> set[fx.Node]:
        """What checkpointed blocks run again: whatever their backward reads, and all that leads there."""
        block_of, found = self.trace.block_of, set[fx.Node]()
        waiting = [node for node in self.propagation.ops.operands if node not in self.forward and block_of(node)]
        while waiting:
            node = waiting.pop()
            sources = {x for x in node.all_input_nodes if x in self.forward and block_of(x) is block_of(node)} - found
            found |= sources
            waiting += sources
        return found

    def collectives(self) -> Mapping[str, int]:
        counts: Counter[str] = Counter()
        for route, amount in transfers(self.propagation):
            counts[route] += self.times(amount.node)
        return counts
