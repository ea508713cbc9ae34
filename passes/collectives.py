"""Change the size of a lowered graph's all-reduces: merge small ones, and halve large ones behind their product.

The ranks' graphs differ, and all must change the same collectives. So the choice is made on the graph at whole shapes,
which they share, and reaches these passes as a mark.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import fx

aten, _collectives = torch.ops.aten, torch.ops._c10d_functional
SMALL = 2**16  # elements
LONG = {"cuda": 4096}  # rows from which half a product still fills the device. On CPUs the same cores would do both


def _add(graph: fx.Graph, op: Any, *args: Any) -> fx.Node:
    node = graph.call_function(op, args)
    values = fx.node.map_arg(args, lambda arg: arg.meta["val"])
    node.meta["val"] = op(*values)
    return node


def is_final(node: fx.Node) -> bool:
    """Nothing but casts and views waits for it, as with the gradient of a weight."""
    return all(user.op == "output" or (len(user.all_input_nodes) == 1 and is_final(user)) for user in node.users)


def mark(made: list[fx.Node], final: bool, source: fx.Node) -> None:
    """``made`` sums the partial results of ``source``."""
    for node in filter(_is_sum, made):
        node.meta.update(is_final=final, follows_product=source.target is aten.mm.default)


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
    for nodes in (nodes for nodes in kinds.values() if len(nodes) > 1):
        output, late = graph.output_node(), set(nodes)
        behind = [node for node in graph.nodes if not late.isdisjoint(node.all_input_nodes) and not late.add(node)]  # type: ignore[func-returns-value]
        with graph.inserting_before(output):
            rows = [_add(graph, aten.reshape.default, node.args[0], [1, -1]) for node in nodes]
            started = _add(graph, nodes[0].target, _add(graph, aten.cat.default, rows, 1), *nodes[0].args[1:])
            merged, start = _add(graph, _collectives.wait_tensor.default, started), 0
            for node in nodes:
                like, (wait,) = node.meta["val"], node.users
                part = _add(graph, aten.slice.Tensor, merged, 1, start, start := start + like.numel())
                own = _add(graph, aten.clone.default, _add(graph, aten.view.default, part, list(like.shape)))
                wait.replace_all_uses_with(own)
                behind.remove(wait)
                graph.erase_node(wait)
                graph.erase_node(node)
        for node in behind:
            if node is not output:
                output.prepend(node)
    module.recompile()


def pipeline(module: fx.GraphModule) -> None:
    """In forward nothing else can hide an all-reduce, so the second half of its product hides the first half's."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=_collectives.all_reduce.default):
        product, like = node.args[0], node.meta["val"]
        rows = like.shape[0] if node.meta.get("follows_product") else None
        if not isinstance(rows, int) or rows < LONG.get(like.device.type, rows + 1):
            continue
        (wait,), is_plain = node.users, product.target is aten.mm.default  # Inductor may have padded it on one rank
        with graph.inserting_before(wait):
            started = []
            for span in ((0, rows // 2), (rows // 2, rows)):
                half = _add(graph, aten.slice.Tensor, product.args[0] if is_plain else product, 0, *span)
                half = _add(graph, aten.mm.default, half, product.args[1]) if is_plain else half
                started.append(_add(graph, node.target, half, *node.args[1:]))
            halves = [_add(graph, _collectives.wait_tensor.default, each) for each in started]
            wait.replace_all_uses_with(_add(graph, aten.cat.default, halves))
        for old in (wait, node, product):
            if not old.users:
                graph.erase_node(old)
    module.recompile()
