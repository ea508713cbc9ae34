"""Find the matrix products on either side of a collective, and add nodes to a graph that is already traced."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from ..extents import extent

aten = torch.ops.aten
_VIEWS = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def add_node(graph: fx.Graph, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """Call ``op`` at the graph's insertion point, and give the node the traced value that later passes read."""
    node = graph.call_function(op, args, kwargs)
    values = fx.node.map_arg(args, lambda arg: arg.meta["val"])
    node.meta["val"] = op(*values, **kwargs)
    return node


@dataclass(frozen=True)
class ProductNode:
    """``node`` is ``left @ right + bias``."""

    node: fx.Node
    left: fx.Node
    right: fx.Node
    bias: fx.Node | None


@dataclass
class Sum:
    """A tensor as a sum of products and other terms, all with one last dimension."""

    products: list[ProductNode] = field(default_factory=list)
    others: list[fx.Node] = field(default_factory=list)
    shape: Any = None  # the argument of a view from a product to the sum, if their shapes differ


def as_sum(node: fx.Node) -> Sum:
    """The node's terms. Only what nothing else reads is taken apart, so that no product would be computed twice."""
    if len(node.users) > 1:
        return Sum(others=[node])
    if product := as_product(node):
        return Sum([product], [product.bias] if product.bias else [])
    if keeps_rows(node):
        inner = as_sum(node.all_input_nodes[0])
        found = Sum(inner.products, inner.others, node.args[1])
    elif adds_alike(node):
        first, second = map(as_sum, node.all_input_nodes)
        shape = first.shape if first.products else second.shape
        found = Sum(first.products + second.products, first.others + second.others, shape)
    else:
        found = Sum()
    return found if found.products else Sum(others=[node])


def follows_product(node: fx.Node) -> bool:
    """Whether a product is among the tensor's terms, whoever else reads them."""
    if keeps_rows(node):
        return follows_product(node.all_input_nodes[0])
    if adds_alike(node):
        return any(map(follows_product, node.all_input_nodes))
    return as_product(node) is not None


def products_of(node: fx.Node) -> list[ProductNode]:
    """The products whose left operand is this matrix, or a view of it."""
    found = []
    for user in node.users:
        product = as_product(user)
        if product and product.left is node:
            found.append(product)
        elif keeps_rows(user) and user.args[0] is node:
            found += products_of(user)
    return found


def as_product(node: fx.Node) -> ProductNode | None:
    """The node as a plain floating-point product of a fixed width, if it is one."""
    operands: Any = node.args
    if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    if not (node.meta["val"].is_floating_point() and isinstance(_width(node), int)):
        return None
    if node.target is aten.mm.default:
        return ProductNode(node, operands[0], operands[1], None)
    bias, left, right = operands
    return ProductNode(node, left, right, bias) if _width(bias) == _width(node) else None


def keeps_rows(node: fx.Node) -> bool:
    """Whether the node is a view that leaves the last dimension as it is."""
    return node.target in _VIEWS and _width(node) is not None and _width(node) == _width(node.all_input_nodes[0])


def adds_alike(node: fx.Node) -> bool:
    """Whether the node adds two tensors, with no factor, broadcast or cast."""
    if node.target is not aten.add.Tensor or node.kwargs or len(node.all_input_nodes) != 2:
        return False
    values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
    if not all(isinstance(value, torch.Tensor) for value in values):
        return False
    return len({(value.dtype, *map(extent, value.shape)) for value in values}) == 1


def _width(node: fx.Node) -> Any:
    shape = node.meta["val"].shape
    return extent(shape[-1]) if shape else None
