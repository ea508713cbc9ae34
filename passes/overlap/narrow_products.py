"""Merge narrow products that share an operand, such as a rank's few heads of queries, keys and values.

Splitting leaves them so narrow that each spends its time reading or writing the wide operand, and fills only part of a
GPU. As one product they pass over it once. Inductor fuses most of the copies that this takes into their neighbours.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from ..extents import estimate
from .products import ProductNode, add_node, adds_alike, as_product, as_sum, keeps_rows
from .reordering import is_collective

aten = torch.ops.aten


def merge_narrow_products(module: fx.GraphModule) -> None:
    """Rewrite the graph. No collective is added, removed or moved, as ranks with uneven pieces may merge others."""
    graph = module.graph
    for node in reversed(list(graph.nodes)):
        if node.users and adds_alike(node):
            _merge_sum(node)
    siblings: dict[fx.Node, list[ProductNode]] = defaultdict(list)
    for product in filter(None, map(as_product, graph.nodes)):
        if product.node.users:
            siblings[_without_views(product.left)].append(product)
    for products in siblings.values():
        _merge_siblings(products)
    graph.eliminate_dead_code()
    module.recompile()


def _is_worth_it(narrow: Sequence[Any], wide: Any, rows: Any) -> bool:
    """Joining the weights is a copy, which only many rows pay for."""
    if len(narrow) < 2 or not all(isinstance(size, int) for size in narrow):
        return False
    return 2 * sum(narrow) <= min(estimate(wide), estimate(rows))


def _merge_siblings(products: Sequence[ProductNode]) -> None:
    """``x @ a``, ``x @ b`` become slices of ``x @ [a b]``."""
    left = products[0].left
    graph = left.graph
    rows, wide = _shape(left)
    if not _is_worth_it([_shape(product.right)[1] for product in products], wide, rows):
        return
    biases = [product.bias for product in products if product.bias]
    if len(biases) not in (0, len(products)) or any(len(_shape(bias)) != 1 for bias in biases):
        return
    nodes = [product.node for product in products]
    if not _bring_together(nodes):
        return
    with graph.inserting_before(nodes[0]):
        weights = add_node(graph, aten.cat.default, [_transposed(graph, product.right) for product in products])
        operands = [left, _transposed(graph, weights)]
        if biases:
            merged = add_node(graph, aten.addmm.default, add_node(graph, aten.cat.default, biases), *operands)
        else:
            merged = add_node(graph, aten.mm.default, *operands)
        _replace_with_slices(nodes, merged, dim=1)


def _merge_sum(node: fx.Node) -> None:
    """``g @ a + h @ b`` becomes ``[g h] @ [a; b]``. It is the backward of siblings."""
    graph = node.graph
    first, second = map(as_sum, node.all_input_nodes)
    products = first.products + second.products
    shape = first.shape or second.shape
    lefts = [product.left for product in products]
    if first.others or second.others:
        return
    widths = [_shape(left)[1] for left in lefts]
    if not _is_worth_it(widths, wide=_shape(node)[-1], rows=_shape(lefts[0])[0]):
        return
    with graph.inserting_after(max(lefts)):
        joined = add_node(graph, aten.cat.default, lefts, 1)
    with graph.inserting_before(node):
        weights = add_node(graph, aten.cat.default, [product.right for product in products])
        merged = add_node(graph, aten.mm.default, joined, weights)
        if shape is not None:
            merged = add_node(graph, aten.view.default, merged, shape)
        node.replace_all_uses_with(merged)
    graph.eliminate_dead_code()
    _merge_weight_gradients(lefts, joined)


def _merge_weight_gradients(parts: Sequence[fx.Node], joined: fx.Node) -> None:
    """``g.T @ x``, ``h.T @ x`` become slices of ``[g h].T @ x``, where ``[g h]`` exists already."""
    found = [_products_of_transpose(part) for part in parts]
    for right in found[0]:
        if not all(right in each for each in found):
            continue
        nodes = [each[right].node for each in found]
        if len(set(nodes)) == len(nodes) and _bring_together(nodes):
            graph = joined.graph
            with graph.inserting_before(min(nodes)):
                merged = add_node(graph, aten.mm.default, _transposed(graph, joined), found[0][right].right)
                _replace_with_slices(nodes, merged, dim=0)


def _products_of_transpose(node: fx.Node) -> dict[fx.Node, ProductNode]:
    """The products ``node.T @ x`` without a bias, by their ``x``."""
    found = {}
    for transpose in filter(_is_transpose, node.users):
        for product in filter(None, map(as_product, transpose.users)):
            if not product.bias and _is_transpose(product.left) and product.left.args[0] is node:
                found[_without_views(product.right)] = product
    return found


def _bring_together(nodes: Sequence[fx.Node]) -> bool:
    """Move the nodes, and what reads them in between, to the last one's place. False if that is not safe."""
    first, last = min(nodes), max(nodes)
    moved = set(nodes)
    readers = []
    between = [node for node in last.graph.nodes if first < node <= last]
    for node in between:
        if not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
            readers.append(node)
    if any(node in nodes or is_collective(node) or node.is_impure() for node in readers):
        return False
    following = last.next
    for node in [*sorted(nodes), *readers]:
        following.prepend(node)
    return True


def _replace_with_slices(nodes: Sequence[fx.Node], merged: fx.Node, dim: int) -> None:
    graph = merged.graph
    start = 0
    for node in nodes:
        stop = start + _shape(node)[dim]
        part = add_node(graph, aten.slice.Tensor, merged, dim, start, stop)
        if dim == 1:  # the next graph was traced with dense strides
            part = add_node(graph, aten.clone.default, part, memory_format=torch.contiguous_format)
        node.replace_all_uses_with(part)
        start = stop


def _without_views(node: fx.Node) -> fx.Node:
    return _without_views(node.all_input_nodes[0]) if keeps_rows(node) else node


def _is_transpose(node: fx.Node) -> bool:
    return node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0])


def _transposed(graph: fx.Graph, node: fx.Node) -> fx.Node:
    return node.all_input_nodes[0] if _is_transpose(node) else add_node(graph, aten.permute.default, node, [1, 0])


def _shape(node: fx.Node) -> torch.Size:
    return node.meta["val"].shape
