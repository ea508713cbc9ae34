"""Decide a strategy for every node of an ATen graph. Nothing is traced or run."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping

import torch
from torch import fx

from .boundary import SHARD, UNSHARD, decode
from .call import Call, members, named
from .operations import operation_of
from .placement import WHOLE, Placement
from .redistribute import routes
from .rule import Rule
from .rules import rule_for
from .strategy import Settings, Strategy, build, choose, is_random, on_whole_tensors

Value = tuple[fx.Node, int]  # one result of a node
_GAIN_FOR_A_FORK = 0.75  # several reductions in place of one must save this much
SIZE_QUERIES = (torch.ops.aten.sym_size.int, torch.ops.aten.sym_numel.default)


def value_of(node: fx.Node) -> Value:
    """The result that a node picks from an op, counted as :func:`as_list` does; or else the node's own."""
    source, index = node.args if node.target is operator.getitem else (None, None)
    if not (isinstance(source, fx.Node) and isinstance(index, int)):
        return node, 0
    if operation_of(source):
        return source, index
    origin, first = value_of(source)
    return (node, 0) if origin is source else (origin, first + index)  # only an op's last result nests


class Ops:
    """The ops of a graph, each with its operands, and its rule once that is asked for."""

    def __init__(self, graph: fx.Graph) -> None:
        self.operands: dict[fx.Node, dict[str, Value]] = {}
        self.users: dict[Value, list[tuple[fx.Node, str]]] = {}
        self._calls: dict[fx.Node, Call] = {}
        self._rules: dict[fx.Node, Rule | None] = {}
        for node in graph.nodes:
            if node.target in SIZE_QUERIES or value_of(node)[0] is not node:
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
            self._rules[node] = rule_for(self.call(node)) if node in self.operands else None
        return self._rules[node]


def label_of(node: fx.Node) -> str:
    operation = operation_of(node)
    return str(operation.op if operation else node.target)


def _is_tensor(arg: object) -> bool:
    return isinstance(arg, fx.Node) and isinstance(arg.meta.get("val"), torch.Tensor)


class Propagation:
    """Placements flow forward from each ``unshard``, and backward from each use of only a piece.

    A node without an entry in ``strategies`` runs on whole tensors.
    """

    def __init__(self, graph: fx.Graph, settings: Settings) -> None:
        self.ops, self.settings = Ops(graph), settings
        self.strategies: dict[fx.Node, Strategy] = {}
        self._forward(None)
        self._forward(self._worth_delaying())
        self._backward()

    def placement(self, value: Value) -> Placement:
        strategy = self.strategies.get(value[0])
        return strategy.results[value[1]] if strategy else WHOLE

    def wanted(self, user: fx.Node, name: str) -> Placement:
        strategy = self.strategies.get(user)
        return strategy.operands[name] if strategy else WHOLE

    def gathering_nodes(self) -> dict[fx.Node, bool]:
        """The ops that get a whole tensor made from pieces, and whether each has a rule."""
        return {
            user: user.target is SHARD or self.ops.rule(user) is not None
            for value, users in self.ops.users.items()
            for user, name in users
            if user.op != "output"
            and "all_gather" in routes(self.placement(value), self.wanted(user, name), self.ranks)
        }

    @property
    def ranks(self) -> int:
        return self.settings.ranks

    def _placements(self, node: fx.Node) -> Mapping[str, Placement]:
        return {name: self.placement(value) for name, value in self.ops.operands[node].items()}

    def _forward(self, delaying: Collection[Value] | None) -> None:
        """Only the partial sums in ``delaying``, if that is given, may be passed on without being reduced."""
        self.strategies = {}
        for node, operands in self.ops.operands.items():
            placements = self._placements(node)
            if node.target is UNSHARD:
                self.strategies[node] = Strategy({"local": WHOLE}, [decode(str(node.args[1]))[0]])
            elif node.target is SHARD:
                self.strategies[node] = Strategy({"whole": decode(str(node.args[1]))[0]}, [WHOLE])
            elif any(placement != WHOLE for placement in placements.values()):
                call, rule = self.ops.call(node), self.ops.rule(node)
                size = sum(result.numel for result in call.results if result)
                lazy = [
                    name
                    for name, value in operands.items()
                    if (self._may_delay(value) if delaying is None else value in delaying)
                    and size <= call.operands[name].numel
                ]
                self.strategies[node] = (
                    choose(rule, placements, self.settings, lazy) if rule else on_whole_tensors(call)
                )

    def _may_delay(self, value: Value) -> bool:
        """Several users must each be linear in it alone, or the residual path would stay partial."""
        users = self.ops.users[value]
        if len(users) == 1 or not self.placement(value).partial:
            return True
        return all((rule := self.ops.rule(user)) and [name] in rule.linear for user, name in users)

    def _worth_delaying(self) -> set[Value]:
        """A reduction is put off only on the way to another partial sum, or to smaller tensors."""
        worth: set[Value] = set()
        costs: dict[fx.Node, float] = {}  # the bytes reduced after a node, for each partial operand that it passes on
        for node, strategy in reversed(self.strategies.items()):
            total = 0.0
            for index, spec in enumerate(self.ops.call(node).results):
                users = [user for user in self.ops.users.get((node, index), ()) if not self._ignores(*user)]
                if spec and strategy.results[index].partial:
                    later = sum(costs[user] if self.wanted(user, name).partial else math.inf for user, name in users)
                    if later < spec.nbytes * (1 if len(users) == 1 else _GAIN_FOR_A_FORK):
                        worth.add((node, index))
                    total += min(later, spec.nbytes)
            passed = [
                name for name, now in self._placements(node).items() if now.partial and strategy.operands[name].partial
            ]
            costs[node] = total / max(len(passed), 1)
        return worth

    def _backward(self) -> None:
        """Where every user takes the same piece of a result, compute only that piece."""
        for node in reversed(self.ops.operands):
            wanted = {self.wanted(*user) for user in self.ops.users.get((node, 0), ()) if not self._ignores(*user)}
            if len(wanted) != 1:
                continue
            piece, current = wanted.pop(), self.placement((node, 0))
            if not piece.cut or piece.partial or piece == current or routes(current, piece, self.ranks):
                continue
            rule = self.ops.rule(node)
            if rule is None or len(rule.call.results) > 1 or is_random(rule.call):
                continue
            placements, lifted = self._placements(node), rule.lift(0, piece)
            narrow = lifted and build(rule, placements, *lifted)
            if not narrow or narrow.coupled or narrow.results[0] != piece:
                continue
            if not any(routes(placements[name], want, self.ranks) for name, want in narrow.operands.items()):
                self.strategies[node] = narrow

    def _ignores(self, user: fx.Node, name: str) -> bool:
        rule = self.ops.rule(user) if user in self.strategies else None
        return rule is not None and name in rule.ignored
