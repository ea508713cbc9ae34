"""Mark which all-reduces of a lowered graph may be merged or cut into chunks, and merge the small ones.

The ranks' graphs differ, and all must change the same collectives. So the choice is made on the graph at whole shapes,
which they share, and reaches these passes as a mark.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import fx

from .products import add_node, follows_product

aten = torch.ops.aten
_collectives = torch.ops._c10d_functional
SMALL = 2**16  # elements


def is_final(node: fx.Node) -> bool:
    """Whether nothing but casts and views waits for it, as with the gradient of a weight."""
    return all(user.op == "output" or (len(user.all_input_nodes) == 1 and is_final(user)) for user in node.users)


def mark(made: list[fx.Node], final: bool, source: fx.Node) -> None:
    """Mark the all-reduces among the nodes ``made``, which sum the partial results of ``source``."""
    for node in filter(_is_sum, made):
        node.meta.update(is_final=final, follows_product=follows_product(source))


def _is_sum(node: fx.Node) -> bool:
    """An all-reduce, or the swap of one row that stands for it."""
    swaps = node.target is _collectives.all_to_all_single.default and sum(node.args[1]) == 1  # type: ignore[arg-type]
    return swaps or node.target is _collectives.all_reduce.default


def merge_small(module: fx.GraphModule) -> None:
    """Have the small final all-reduces, such as those for the gradients of norm weights, travel as one at the end."""
    by_kind = defaultdict(list)
    for node in filter(_is_small_and_final, module.graph.nodes):
        by_kind[node.target, repr(node.args[1:]), node.meta["val"].dtype].append(node)
    for nodes in by_kind.values():
        if len(nodes) > 1:
            _merge(module.graph, nodes)
    module.recompile()


def _is_small_and_final(node: fx.Node) -> bool:
    if not node.meta.get("is_final"):
        return False
    size = node.meta["val"].numel()
    return isinstance(size, int) and size <= SMALL


def _merge(graph: fx.Graph, nodes: list[fx.Node]) -> None:
    output = graph.output_node()
    late = set(nodes)  # and all that depends on them
    for node in graph.nodes:
        if node is not output and not late.isdisjoint(node.all_input_nodes):
            late.add(node)
    with graph.inserting_before(output):
        rows = [add_node(graph, aten.reshape.default, node.args[0], [1, -1]) for node in nodes]
        joined = add_node(graph, aten.cat.default, rows, 1)
        started = add_node(graph, nodes[0].target, joined, *nodes[0].args[1:])
        merged = add_node(graph, _collectives.wait_tensor.default, started)
        start = 0
        for node in nodes:
            like = node.meta["val"]
            part = add_node(graph, aten.slice.Tensor, merged, 1, start, start + like.numel())
            shaped = add_node(graph, aten.view.default, part, list(like.shape))
            late -= {node, *node.users}
            replace_collective(node, add_node(graph, aten.clone.default, shaped))
            start += like.numel()
    for node in sorted(late):  # the casts and views that follow
        output.prepend(node)


def merge_waits(graph: fx.Graph) -> None:
    """Leave each collective one wait. Newer versions of torch merge equal collectives, and keep the waits of both."""
    first: dict[object, fx.Node] = {}
    for wait in sorted(graph.find_nodes(op="call_function", target=_collectives.wait_tensor.default)):
        kept = first.setdefault(wait.args[0], wait)
        if kept is not wait:
            wait.replace_all_uses_with(kept)
            graph.erase_node(wait)


def replace_collective(start: fx.Node, result: fx.Node) -> None:
    """Remove a collective and the wait for it, and give its users ``result``."""
    (wait,) = start.users
    wait.replace_all_uses_with(result)
    start.graph.erase_node(wait)
    start.graph.erase_node(start)


def drop_unused(module: fx.GraphModule) -> None:
    """Remove forward's collectives from a backward graph, where nothing reads their results.

    The partitioner repeats them, unused, on whichever ranks saved their operands. Backward's own must stay: a rank
    that shares no row with another reads nothing of a sum, and must still take part in it.
    """

    def must_stay(node: fx.Node) -> bool:
        if node.target is _collectives.wait_tensor.default:
            return node.meta.get("partitioner_tag") == "is_backward"
        return node.is_impure()

    module.graph.eliminate_dead_code(must_stay)
