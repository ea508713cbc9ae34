"""What the propagators of tp and cp share: the ops of an ATen graph, and a walk that gives each a strategy."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Generic

import torch
from torch import fx

from .call import Call, members, named
from .operations import operation_of
from .placement import WHOLE, Placement
from .rules.finding import rule_for
from .rules.rule import Rule
from .strategy import Held, Settings, Strategy

Value = tuple[fx.Node, int]  # one result of a node
SIZE_QUERIES = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


def value_of(node: fx.Node) -> Value:
    """The result that a node picks from an op, counted as :func:`as_list` does; or else the node's own."""
    if node.target is not operator.getitem:
        return node, 0
    source, index = node.args
    if not (isinstance(source, fx.Node) and isinstance(index, int)):
        return node, 0
    if operation_of(source):
        return source, index
    origin, first = value_of(source)
    if origin is source:
        return node, 0
    return origin, first + index  # only an op's last result nests


def is_pick(node: fx.Node) -> bool:
    """Whether the node only picks one of an op's results."""
    return value_of(node)[0] is not node


class Ops:
    """The ops of a graph, each with its operands, and its rule once that is asked for."""

    def __init__(self, graph: fx.Graph, find_rule: Callable[[Call], Rule | None] = rule_for) -> None:
        self._find_rule = find_rule
        self.operands: dict[fx.Node, dict[str, Value]] = {}
        self.users: dict[Value, list[tuple[fx.Node, str]]] = {}
        self._calls: dict[fx.Node, Call] = {}
        self._rules: dict[fx.Node, Rule | None] = {}
        for node in graph.nodes:
            if node.target in SIZE_QUERIES or is_pick(node):
                continue
            if operation := operation_of(node):
                inputs = members(named(*operation), _is_tensor)
                self.operands[node] = {name: value_of(arg) for name, arg in inputs}
                uses = list(self.operands[node].items())
            else:
                uses = [("", value_of(arg)) for arg in node.all_input_nodes]
            for name, value in uses:
                self.users.setdefault(value, []).append((node, name))

    def call(self, node: fx.Node) -> Call:
        if node not in self._calls:
            self._calls[node] = Call.of_node(node)
        return self._calls[node]

    def rule(self, node: fx.Node) -> Rule | None:
        if node not in self._rules:
            self._rules[node] = self._find_rule(self.call(node)) if node in self.operands else None
        return self._rules[node]


def label_of(node: fx.Node) -> str:
    """What messages call the node's op."""
    operation = operation_of(node)
    return str(operation.op if operation else node.target)


def _is_tensor(arg: object) -> bool:
    return isinstance(arg, fx.Node) and isinstance(arg.meta.get("val"), torch.Tensor)


class Walk(Generic[Held]):
    """The strategy of each node of a graph. A node without an entry in ``strategies`` runs on whole tensors.

    Placements flow forward from where parts enter the graph, and then backward from each use of only a part.
    A subclass is the policy: it says what each of the two steps makes of a node.
    """

    def __init__(self, ops: Ops, settings: Settings) -> None:
        self.ops = ops
        self.settings = settings
        self.strategies: dict[fx.Node, Strategy[Held]] = {}

    def placement(self, value: Value) -> Held | Placement:
        """What a rank has of the value when it is made."""
        node, index = value
        strategy = self.strategies.get(node)
        return strategy.results[index] if strategy else WHOLE

    def placements(self, node: fx.Node) -> dict[str, Held | Placement]:
        """Those of a node's operands."""
        return {name: self.placement(value) for name, value in self.ops.operands[node].items()}

    def wanted(self, user: fx.Node, name: str) -> Held | Placement:
        """How a node needs its operand ``name`` to be placed."""
        strategy = self.strategies.get(user)
        return strategy.operands[name] if strategy else WHOLE

    def ignores(self, user: fx.Node, name: str) -> bool:
        """Whether the node reads only the type and the device of this operand."""
        raise NotImplementedError

    def readers(self, value: Value) -> list[tuple[fx.Node, str]]:
        """The uses of a value that need its elements."""
        return [use for use in self.ops.users.get(value, ()) if not self.ignores(*use)]

    def wishes(self, value: Value) -> set[Held | Placement]:
        """The placements in which a value is read."""
        return {self.wanted(*use) for use in self.readers(value)}

    def walk_forward(self) -> None:
        self.strategies = {}
        for node in self.ops.operands:
            if strategy := self._following_operands(node):
                self.strategies[node] = strategy

    def walk_backward(self) -> None:
        for node in reversed(self.ops.operands):
            if strategy := self._following_readers(node):
                self.strategies[node] = strategy

    def _following_operands(self, node: fx.Node) -> Strategy[Held] | None:
        raise NotImplementedError

    def _following_readers(self, node: fx.Node) -> Strategy[Held] | None:
        """A strategy in place of the node's present one, now that those of its readers are known."""
        raise NotImplementedError
