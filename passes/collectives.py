"""Mark which all-reduces of a lowered graph may be merged or cut into chunks, and merge the small ones.

The ranks' graphs differ, and all must change the same collectives. So the choice is made on the graph at whole shapes,
which they share, and reaches these passes as a mark.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx

from .products import add_node, follows_product

aten, _collectives = torch.ops.aten, torch.ops._c10d_functional
SMALL = 2**16  # elements


def is_final(node: fx.Node) -> bool:
    """Nothing but casts and views waits for it, as with the gradient of a weight."""
    return all(user.op == "output" or (len(user.all_input_nodes) == 1 and is_final(user)) for user in node.users)


def mark(made: list[fx.Node], final: bool, source: fx.Node) -> None:
    """``made`` sums the partial results of ``source``."""
    for node in filter(_is_sum, made):
        node.meta.update(is_final=final, follows_product=follows_product(source))


def _is_sum(node: fx.Node) -> bool:
    """An all-reduce, or the swap of one row that stands for it."""
    swaps = node.target is _collectives.all_to_all_single.default and sum(node.args[1]) == 1  # type: ignore[arg-type]
    return swaps or node.target is _collectives.all_reduce.default


def merge_small(module: fx.GraphModule) -> None:
    """Final ones, such as those for the gradients of norm weights, travel as one at the end."""
    graph, kinds = module.graph, defaultdict(list)
    for node in (node for node in graph.nodes if node.meta.get("is_final")):
        if isinstance(size := node.meta["val"].numel(), int) and size <= SMALL:
            kinds[node.target, repr(node.args[1:]), node.meta["val"].dtype].append(node)
    for nodes in kinds.values():
        if len(nodes) > 1:
            _merge(graph, nodes)
    module.recompile()


def _merge(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    output, late = graph.output_node(), set(nodes)
    for node in graph.nodes:
        if node is not output and not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    with graph.inserting_before(output):
        rows = [add_node(graph, aten.reshape.default, node.args[0], [1, -1]) for node in nodes]
        started = add_node(graph, nodes[0].target, add_node(graph, aten.cat.default, rows, 1), *nodes[0].args[1:])
        merged, start = add_node(graph, _collectives.wait_tensor.default, started), 0
        for node in nodes:
            like, (wait,) = node.meta["val"], node.users
            part = add_node(graph, aten.slice.Tensor, merged, 1, start, start + like.numel())
            start += like.numel()
            own = add_node(graph, aten.clone.default, add_node(graph, aten.view.default, part, list(like.shape)))
            wait.replace_all_uses_with(own)
            for old in (wait, node):
                late.remove(old)
                graph.erase_node(old)
    for node in sorted(late):  # the casts and views that follow
        output.prepend(node)


def drop_unused(module: fx.GraphModule) -> None:
    """The partitioner repeats a forward collective in backward, unused, on whichever ranks saved its operands."""

    def must_stay(node: fx.Node) -> bool:
        return node.is_impure() and node.target is not torch.ops._c10d_functional.wait_tensor.default

    module.graph.eliminate_dead_code(must_stay)
