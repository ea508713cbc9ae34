"""Join each large collective with the products that feed it or read it, so that they overlap chunk by chunk.

The ranks' graphs differ, and all must launch the same collectives in the same order. So a joined op takes the place
of its collective, and how many chunks it makes never depends on which products this rank found.
"""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

import torch
from torch import fx

from ..extents import extent
from . import chunked
from .collectives import replace_collective
from .products import ProductNode, Sum, add_node, as_sum, products_of
from .reordering import is_collective

aten = torch.ops.aten
_collectives = torch.ops._c10d_functional


def pipeline(module: fx.GraphModule, chunks: int | None) -> None:
    """Rewrite the graph. ``chunks`` is for the all-reduces; sequence parallelism's collectives carry their own."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.target is _collectives.all_reduce.default and "follows_product" in node.meta:  # not the model's own
            _join_all_reduce(node, chunks if node.meta["follows_product"] else 1)
        elif node.target is chunked.START_REDUCE_SCATTER:
            _join_reduce_scatter(node)
        elif node.target is chunked.START_GATHER:
            _join_gather(node)
    graph.eliminate_dead_code()
    module.recompile()


def mark_for_async_tp(graph: fx.Graph, ranks: int) -> None:
    """Say which collectives of a joint graph torch's fused ops can take over: those whose pieces need no padding.

    For a dynamic length that adds a guard, which would come too late once backward is being compiled.
    """
    for node in graph.nodes:
        if node.target is chunked.START_GATHER:
            node.meta["async_tp"] = bool(node.meta["val"].shape[0] % ranks == 0)
        elif node.target is chunked.START_REDUCE_SCATTER:
            node.meta["async_tp"] = bool(node.all_input_nodes[0].meta["val"].shape[0] % ranks == 0)


def reduce_in_place(module: fx.GraphModule) -> None:
    """Have all-reduces overwrite the product that they are given. Without Inductor they would first copy it."""
    for node in module.graph.find_nodes(op="call_function", target=_collectives.all_reduce.default):
        terms = as_sum(node.args[0])
        if len(terms.products) == 1 and terms.others in ([], [terms.products[0].bias]):
            node.target = _collectives.all_reduce_.default


def _may_be_cut(node: fx.Node, chunks: int | None) -> bool:
    """Whether some call of the graph would run this collective in several chunks."""
    value = node.meta["val"]
    rows = math.prod(value.shape[:-1])
    most_rows = rows if isinstance(rows, int) else sys.maxsize
    count = chunks or chunked.default_chunks(most_rows, value.device)
    return count > 1


def _join_all_reduce(node: fx.Node, chunks: int | None) -> None:
    """Even in one chunk, several products gain: each adds to the last one's result, with no pass for the sum."""
    graph = node.graph
    source, _, group = _arguments(node)
    wait = next(iter(node.users))
    terms = as_sum(source)
    if not (len(terms.products) > 1 or _may_be_cut(node, chunks)):
        return
    with graph.inserting_before(node):
        started = add_node(graph, chunked.START_ALL_REDUCE, *_operands(graph, terms), chunks, group)
    with graph.inserting_before(wait):
        total = add_node(graph, wait.target, started)
        if terms.shape is not None:
            total = add_node(graph, aten.view.default, total, terms.shape)
    replace_collective(node, total)


def _join_reduce_scatter(node: fx.Node) -> None:
    graph = node.graph
    source, _, _, ranks, chunks, group = _arguments(node)
    terms = as_sum(source)
    if not terms.products:
        return
    with graph.inserting_before(node):
        addend, lefts, rights = _operands(graph, terms)
        is_one_product = len(lefts) == 1 and (addend is None or extent(addend.meta["val"].shape[0]) == 1)
        if node.meta.get("async_tp") and is_one_product:
            replace_collective(node, _async_reduce_scatter(node, lefts[0], rights[0], addend, group))
        else:
            node.args = (addend, lefts, rights, ranks, chunks, group)


def _async_reduce_scatter(node: fx.Node, left: fx.Node, right: fx.Node, bias: fx.Node | None, group: str) -> fx.Node:
    """torch's op takes one product and no bias, so the ranks' shares of that are summed apart."""
    graph = node.graph
    fused = torch.ops.symm_mem.fused_matmul_reduce_scatter.default
    piece = graph.call_function(fused, (left, right, "sum", 0, group))
    piece.meta["val"] = node.meta["val"]
    if bias is None:
        return piece
    started = add_node(graph, _collectives.all_reduce.default, bias, "sum", group)
    return add_node(graph, aten.add.Tensor, piece, add_node(graph, _collectives.wait_tensor.default, started))


def _operands(graph: fx.Graph, terms: Sum) -> tuple[fx.Node | None, list[fx.Node], list[fx.Node]]:
    """The addend, lefts and rights that the chunked reductions take."""
    if not terms.products:
        return terms.others[0], [], []
    addend = None
    for other in terms.others:
        matrix = add_node(graph, aten.reshape.default, other, [-1, other.meta["val"].shape[-1]])
        addend = matrix if addend is None else add_node(graph, aten.add.Tensor, addend, matrix)
    return addend, [product.left for product in terms.products], [product.right for product in terms.products]


def _join_gather(node: fx.Node) -> None:
    graph = node.graph
    piece, rows, ranks, chunks, group = _arguments(node)
    wait = next(iter(node.users))
    if not (node.meta.get("async_tp") or _may_be_cut(node, chunks)):
        return
    products = [product for product in products_of(wait) if move_before(product.right, node)]
    if not products:
        return
    rights = [product.right for product in products]
    with graph.inserting_before(node):
        if node.meta.get("async_tp"):
            whole, *results = _async_gather(node, piece, products, group)
        else:
            joined = add_node(graph, chunked.GATHER_PRODUCTS, piece, rights, rows, ranks, chunks, group)
            whole, *results = _picks(joined, 1 + len(rights))
    for product, result in zip(products, results, strict=True):
        if product.bias:
            with graph.inserting_before(product.node):
                result = add_node(graph, aten.add.Tensor, result, product.bias)
        product.node.replace_all_uses_with(result)
    replace_collective(node, whole)


def _async_gather(node: fx.Node, piece: fx.Node, products: list[ProductNode], group: str) -> list[fx.Node]:
    graph = node.graph
    fused = torch.ops.symm_mem.fused_all_gather_matmul.default
    joined = graph.call_function(fused, (piece, [product.right for product in products], 0, group))
    joined.meta["val"] = (node.meta["val"], [product.node.meta["val"] for product in products])
    whole, results = _picks(joined, 2)
    return [whole, *_picks(results, len(products))]


def _picks(node: fx.Node, count: int) -> list[fx.Node]:
    """A new node for each of the node's results."""
    return [add_node(node.graph, operator.getitem, node, index) for index in range(count)]


def move_before(node: fx.Node, anchor: fx.Node) -> bool:
    """Compute ``node`` before ``anchor``, unless that would move a collective or change what is drawn at random."""
    late = set()
    stack = [node]
    while stack:
        each = stack.pop()
        if each >= anchor and each not in late:
            late.add(each)
            stack += each.all_input_nodes
    if any(is_collective(each) or each.is_impure() for each in late):
        return False
    for each in sorted(late):
        anchor.prepend(each)
    return True


def _arguments(node: fx.Node) -> tuple[Any, ...]:
    """The node's arguments, in a type that lets them be unpacked."""
    return node.args
