"""Where weights meet data in a forward graph: its products, its lookups, and the weights that must stay whole."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import fx

from .. import torch_internals as internals
from ..call import name_of, named
from ..placement import Cut, Placement
from ..rules.product_rules import PRODUCTS
from ..rules.table import USER_RULES
from ..walk import Ops, Value
from . import reasons

_LOOKUPS = ("embedding", "index", "index_select")


class WeightProduct(NamedTuple):
    """The names of the two operands that a product contracts."""

    activation: str
    weight: str


def _memory_of(node: fx.Node) -> object:
    value = node.meta.get("val")
    return value.untyped_storage() if isinstance(value, torch.Tensor) and value.layout == torch.strided else node


class WeightFlow:
    """What the search for splits knows of a graph. ``inputs`` and ``raw`` are as in ``find_splits``."""

    def __init__(
        self, graph: fx.Graph, weights: Mapping[fx.Node, str], inputs: Collection[fx.Node], raw: Collection[fx.Node]
    ) -> None:
        self.graph = graph
        self.weights = weights
        self.ops = Ops(graph)
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.from_data = set(inputs)  # the nodes that depend on an input
        self.from_weights = set(weights)  # those that depend on a weight
        self.from_products: set[fx.Node] = set()  # those that depend on a product with a weight
        self.products: dict[fx.Node, WeightProduct] = {}
        self.lookups: list[fx.Node] = []
        self.pinned: dict[fx.Node, str] = {}  # weights that must stay whole, and why
        self._weights_by_memory = {_memory_of(node): node for node in weights}
        for node in graph.nodes:
            for marked in (self.from_data, self.from_weights, self.from_products):
                if not marked.isdisjoint(node.all_input_nodes):
                    marked.add(node)
            self._pin_if_written(node)
            if node in self.ops.operands and node in self.from_weights:
                self._classify(node)
        self.pinned |= dict.fromkeys(raw, reasons.READ_RAW)

    def _pin_if_written(self, node: fx.Node) -> None:
        """By memory, since ``.data`` may give a tensor that no op has made."""
        if not isinstance(node.target, internals.OpOverload) or not internals.schema_of(node.target).is_mutable:
            return
        arguments = named(node.target, node.args, node.kwargs)
        formals = internals.schema_of(node.target).arguments
        written = [arguments.get(formal.name) for formal in formals if formal.alias_info and formal.alias_info.is_write]
        for target in internals.pytree.tree_leaves(written):
            if isinstance(target, fx.Node) and (weight := self._weights_by_memory.get(_memory_of(target))):
                self.pinned[weight] = reasons.written(node)

    def _classify(self, node: fx.Node) -> None:
        operands = self.ops.operands[node]
        of_weights_alone = [
            name
            for name, (source, _) in operands.items()
            if source in self.from_weights and source not in self.from_data
        ]
        if name_of(node) in _LOOKUPS:
            if of_weights_alone == [self.first_operand(node)] and self.ops.rule(node):
                self.lookups.append(node)
        elif node in self.from_data and self._is_product(node):
            contracted = [name for name in operands if self._is_contracted(node, name)]
            weights = [name for name in contracted if name in of_weights_alone]
            activations = [name for name in contracted if name not in of_weights_alone]
            if len(weights) == len(activations) == 1:
                self.products[node] = WeightProduct(activations[0], weights[0])
                self.from_products.add(node)

    def _is_product(self, node: fx.Node) -> bool:
        """A user's op counts as one if its rule sums over ``k``."""
        if node.target not in USER_RULES:
            return name_of(node) in PRODUCTS
        rule = self.ops.rule(node)
        return rule is not None and ("k" in rule.apart or not any("k" in dims for dims in rule.results))

    def _is_contracted(self, node: fx.Node, name: str) -> bool:
        """In a user's op ``k`` may count blocks, and one block is still contracted."""
        rule = self.ops.rule(node)
        if rule and node.target in USER_RULES:
            return "k" in rule.operands.get(name, ())
        return self.dim_of(node, name, "k") is not None

    def first_operand(self, node: fx.Node) -> str:
        return next(iter(self.ops.operands[node]))

    def dim_of(self, node: fx.Node, name: str, factor: str) -> int | None:
        rule = self.ops.rule(node)
        return rule.dim_of(name, factor) if rule else None

    def length(self, node: fx.Node, name: str, factor: str) -> int:
        """The factor's size in this operand. It is 1 if the operand lacks the factor, or if the size is symbolic."""
        dim = self.dim_of(node, name, factor)
        if dim is None:
            return 1
        length = self.ops.call(node).operands[name].shape[dim]
        return length if isinstance(length, int) else 1

    def narrowing(self, node: fx.Node) -> float:
        """How many times wider a product's input is than its output."""
        activation, weight = self.products[node]
        if node.target in USER_RULES:  # ``k`` may count blocks of elements
            return _elements(self.ops.operands[node][activation]) / _elements((node, 0))
        outputs = max(self.length(node, weight, "n"), self.length(node, weight, "m"))
        return self.length(node, weight, "k") / outputs

    def demand(self, node: fx.Node, name: str, factor: str, along: Cut | None) -> dict[Value, Placement]:
        """What cutting ``factor`` asks of one operand. It is empty if the op cannot be cut so."""
        rule = self.ops.rule(node)
        placement = rule.project(name, factor, along) if rule and along else None
        return {self.ops.operands[node][name]: placement} if placement else {}

    def next_products(self, node: fx.Node, limit: int = 32) -> list[fx.Node]:
        """The products that a value reaches first, among the nearest ``limit`` nodes."""
        reached = [node]
        for each in reached:
            if len(reached) < limit and (each is node or each not in self.products):
                reached += [user for user in each.users if user not in reached]
        return [each for each in reached[1:] if each in self.products]

    def product_beside(self, node: fx.Node) -> fx.Node:
        """For the first half of a low-rank convolution, such as LoRA's, the one that it adapts. Otherwise the node."""
        if node not in self.products or name_of(node) != "convolution" or not node.users.keys() <= self.products.keys():
            return node
        source = self.ops.operands[node][self.products[node].activation]
        return next(user for user, _ in self.ops.users[source] if user in self.products)

    def op_without_rule_after(self, weight: fx.Node, limit: int = 64) -> fx.Node | None:
        """An op without a rule between a weight and the next product, among the nearest ``limit`` nodes."""
        frontier = [(weight, False)]
        seen: set[fx.Node] = set()
        while frontier and len(seen) < limit:
            node, has_met_data = frontier.pop(0)
            for user in node.users:
                if user in seen or user.op == "output" or (has_met_data and user in self.products):
                    continue
                if user in self.ops.operands and self.ops.rule(user) is None:
                    return user
                seen.add(user)
                are_indices = getattr(user.meta.get("val"), "dtype", None) == torch.int64
                if not are_indices:  # such as a router's choices, which carry no split onwards
                    frontier.append((user, has_met_data or user in self.from_data))
        return None


def _elements(value: Value) -> int:
    return max(math.prod(size for size in shape_of(value) if isinstance(size, int)), 1)


def shape_of(value: Value) -> tuple[int, ...]:
    node, index = value
    result = node.meta.get("val")
    if isinstance(result, (list, tuple)):
        result = result[index]
    return tuple(getattr(result, "shape", ()))
