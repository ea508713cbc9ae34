"""Decide a strategy for every node of an ATen graph. Nothing is traced or run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Mapping

import torch
from torch import fx

from .boundary import SHARD, UNSHARD, decode
from .call import Call, members, named
from .operations import operation_of
from .placement import WHOLE, Placement
from .redistribute import routes
from .rules.finding import rule_for
from .rules.rule import Rule
from .strategy import Settings, Strategy, build, choose, is_random, on_whole_tensors

Value = tuple[fx.Node, int]  # one result of a node
_GAIN_FOR_A_FORK = 0.75  # several reductions in place of one must save this much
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


class Propagation:
    """The strategy of each node of a graph.

    Placements flow forward from each ``unshard``, and backward from each use of only a piece.
    A node without an entry in ``strategies`` runs on whole tensors.
    """

    def __init__(self, graph: fx.Graph, settings: Settings) -> None:
        self.ops = Ops(graph)
        self.settings = settings
        self.strategies: dict[fx.Node, Strategy] = {}
        self._forward(None)
        self._forward(self._worth_delaying())
        self._backward()

    def placement(self, value: Value) -> Placement:
        """How the value is placed when it is made."""
        node, index = value
        strategy = self.strategies.get(node)
        return strategy.results[index] if strategy else WHOLE

    def wanted(self, user: fx.Node, name: str) -> Placement:
        """How a node needs its operand ``name`` to be placed."""
        strategy = self.strategies.get(user)
        return strategy.operands[name] if strategy else WHOLE

    def gathering_nodes(self) -> dict[fx.Node, bool]:
        """The ops that get a whole tensor made from pieces, and whether each has a rule."""
        gathering = {}
        for value, users in self.ops.users.items():
            for user, name in users:
                collectives = routes(self.placement(value), self.wanted(user, name), self.ranks)
                if user.op != "output" and "all_gather" in collectives:
                    gathering[user] = user.target is SHARD or self.ops.rule(user) is not None
        return gathering

    @property
    def ranks(self) -> int:
        return self.settings.ranks

    def _placements(self, node: fx.Node) -> Mapping[str, Placement]:
        return {name: self.placement(value) for name, value in self.ops.operands[node].items()}

    def _forward(self, delaying: Collection[Value] | None) -> None:
        """Only the partial sums in ``delaying``, if that is given, may be passed on without being reduced."""
        self.strategies = {}
        for node in self.ops.operands:
            placements = self._placements(node)
            if node.target is UNSHARD:
                self.strategies[node] = Strategy({"local": WHOLE}, [_boundary_placement(node)])
            elif node.target is SHARD:
                self.strategies[node] = Strategy({"whole": _boundary_placement(node)}, [WHOLE])
            elif all(placement == WHOLE for placement in placements.values()):
                continue
            elif rule := self.ops.rule(node):
                self.strategies[node] = choose(rule, placements, self.settings, self._lazy_operands(node, delaying))
            else:
                self.strategies[node] = on_whole_tensors(self.ops.call(node))

    def _lazy_operands(self, node: fx.Node, delaying: Collection[Value] | None) -> list[str]:
        """The operands that may stay partial. None may if the reduction would then be of more elements."""
        call = self.ops.call(node)
        result_size = sum(result.numel for result in call.results if result)
        lazy = []
        for name, value in self.ops.operands[node].items():
            may_delay = self._may_delay(value) if delaying is None else value in delaying
            if may_delay and result_size <= call.operands[name].numel:
                lazy.append(name)
        return lazy

    def _may_delay(self, value: Value) -> bool:
        """Several users must each be linear in it alone, or the residual path would stay partial."""
        users = self.ops.users[value]
        if len(users) == 1 or not self.placement(value).partial:
            return True
        return all(self._is_linear_in(user, name) for user, name in users)

    def _is_linear_in(self, node: fx.Node, name: str) -> bool:
        rule = self.ops.rule(node)
        return rule is not None and [name] in rule.linear

    def _worth_delaying(self) -> set[Value]:
        """A reduction is put off only on the way to another partial sum, or to smaller tensors."""
        worth: set[Value] = set()
        costs: dict[fx.Node, float] = {}  # the bytes reduced after a node, for each partial operand that it passes on
        for node, strategy in reversed(self.strategies.items()):
            total = 0.0
            for index, spec in enumerate(self.ops.call(node).results):
                if spec is None or not strategy.results[index].partial:
                    continue
                readers = self._readers((node, index))
                later = sum(costs[user] if self.wanted(user, name).partial else math.inf for user, name in readers)
                limit = spec.nbytes if len(readers) == 1 else spec.nbytes * _GAIN_FOR_A_FORK
                if later < limit:
                    worth.add((node, index))
                total += min(later, spec.nbytes)
            placements = self._placements(node)
            passed_on = [name for name in placements if placements[name].partial and strategy.operands[name].partial]
            costs[node] = total / max(len(passed_on), 1)
        return worth

    def _backward(self) -> None:
        """Where every user takes the same piece of a result, compute only that piece."""
        for node in reversed(self.ops.operands):
            wanted = {self.wanted(user, name) for user, name in self._readers((node, 0))}
            narrowed = self._narrowed(node, wanted.pop()) if len(wanted) == 1 else None
            if narrowed:
                self.strategies[node] = narrowed

    def _narrowed(self, node: fx.Node, piece: Placement) -> Strategy | None:
        """The strategy that computes only ``piece`` of the node's result, if that takes no collective."""
        current = self.placement((node, 0))
        if not piece.cut or piece.partial or piece == current or routes(current, piece, self.ranks):
            return None
        rule = self.ops.rule(node)
        if rule is None or len(rule.call.results) > 1 or is_random(rule.call):
            return None
        lifted = rule.lift(0, piece)
        if lifted is None:
            return None
        placements = self._placements(node)
        strategy = build(rule, placements, *lifted)
        if strategy is None or strategy.coupled or strategy.results[0] != piece:
            return None
        if any(routes(placements[name], wanted, self.ranks) for name, wanted in strategy.operands.items()):
            return None
        return strategy

    def _readers(self, value: Value) -> list[tuple[fx.Node, str]]:
        """The users of a value, but for those that read only its type and device."""
        return [(user, name) for user, name in self.ops.users.get(value, ()) if not self.ignores(user, name)]

    def ignores(self, user: fx.Node, name: str) -> bool:
        """Whether the node takes this operand however it is placed."""
        rule = self.ops.rule(user) if user in self.strategies else None
        return rule is not None and name in rule.ignored


def _boundary_placement(node: fx.Node) -> Placement:
    placement, _ = decode(str(node.args[1]))
    return placement
