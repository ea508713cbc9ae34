"""Choose the products of an ATen graph that run in float8: those with a large weight, and that weight's gradient."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from .. import torch_internals as internals
from ..boundary import SHARD, UNSHARD
from ..call import name_of
from ..extents import extent
from .scaling import ALIGNMENT

aten = torch.ops.aten
TRANSPOSES = ("t", "transpose", "permute")
ALIASES = ("alias", "detach")
_VIEWS = (*TRANSPOSES, *ALIASES, "view", "_unsafe_view", "reshape")


@dataclass(frozen=True)
class Float8Choice:
    products: list[fx.Node]  # in the order of the graph
    only_multiplied: set[int]  # the positions of the matrices that nothing but these products reads


def is_large_enough(shape: Sequence[Any], least_width: int) -> bool:
    """Whether a matrix, or a stack of them, gains from float8. With a short side, the casts cost more than is saved."""
    is_fit = [isinstance(size, int) and size >= least_width and size % ALIGNMENT == 0 for size in shape[-2:]]
    return len(shape) in (2, 3) and all(is_fit)


def choose_products(
    module: fx.GraphModule, weights: Collection[int], least_width: int, takes_groups: bool
) -> Float8Choice:
    """``weights`` are positions of inputs. Only whole shapes count, so the choice is the same at every tp."""
    inputs, gradients = internals.user_inputs(module), internals.input_gradients(module)
    chosen: set[fx.Node] = set()
    only_multiplied = set()
    for position in inputs.keys() & weights:
        uses = list(_uses_of(inputs[position]))
        products = {
            user
            for view, user in uses
            if _is_product(user, takes_groups)
            and view in operands_of(user)
            and is_large_enough(view.meta["val"].shape, least_width)
        }
        if not products:
            continue
        chosen |= products
        if position in gradients:
            chosen.update(term for term in _terms_of(gradients[position]) if _is_product(term, takes_groups))
        if all(user in products and not is_grouped(user) for _, user in uses):
            only_multiplied.add(position)
    plain = [product for product in chosen if not is_grouped(product)]
    if plain and not gradients and all(map(_decodes, plain)):
        return Float8Choice([], set())
    return Float8Choice([node for node in module.graph.nodes if node in chosen], only_multiplied)


def is_grouped(product: fx.Node) -> bool:
    return product.target is aten._grouped_mm.default


def operands_of(product: fx.Node) -> tuple[Any, ...]:
    """The left and the right matrix."""
    return product.args[1:3] if product.target is aten.addmm.default else product.args[:2]


def base_of(node: fx.Node) -> fx.Node:
    """The tensor that has the same elements, and is no view."""
    return base_of(node.all_input_nodes[0]) if name_of(node) in _VIEWS else node


def _is_product(node: fx.Node, takes_groups: bool) -> bool:
    if node.kwargs or node.target not in (aten.mm.default, aten.addmm.default, aten._grouped_mm.default):
        return False
    if not is_grouped(node):
        return node.meta["val"].dtype in (torch.bfloat16, torch.float32)
    has_rows_in_groups = operands_of(node)[0].meta["val"].ndim == 2
    return takes_groups and has_rows_in_groups and not any(node.args[3:])


def _decodes(product: fx.Node) -> bool:
    """Whether each sequence has one token. Reading the weight is then all the cost, and a cast would add to it."""
    shapes = [base_of(operand).meta["val"].shape for operand in operands_of(product)]
    return any(len(shape) == 3 and extent(shape[1]) == 1 for shape in shapes)


def _uses_of(weight: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
    """Each form of the whole weight, with each node that reads it."""
    for user in weight.users:
        if user.target is UNSHARD or name_of(user) in (*TRANSPOSES, *ALIASES):
            yield from _uses_of(user)
        else:
            yield weight, user


def _terms_of(gradient: fx.Node) -> Iterator[fx.Node]:
    """The nodes whose sum is a weight's gradient."""
    if gradient.target is SHARD or name_of(gradient) in (*TRANSPOSES, *ALIASES, "add"):
        for source in gradient.all_input_nodes:
            yield from _terms_of(source)
    else:
        yield gradient
