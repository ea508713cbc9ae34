"""tp's policy: decide a strategy for every node of an ATen graph. Nothing is traced or run."""

from __future__ import annotations

import math
from collections.abc import Collection

from torch import fx

from .boundary import SHARD, UNSHARD, decode
from .placement import WHOLE, Placement
from .redistribute import routes
from .strategy import Settings, Strategy, build, choose, is_random, on_whole_tensors
from .walk import Ops, Value, Walk

_GAIN_FOR_A_FORK = 0.75  # several reductions in place of one must save this much


class Propagation(Walk[Placement]):
    """Pieces enter at each ``unshard``. A first walk puts off every reduction, to find where that is worth it."""

    def __init__(self, graph: fx.Graph, settings: Settings) -> None:
        super().__init__(Ops(graph), settings)
        self._delaying: Collection[Value] | None = None  # the partial sums that may be passed on unreduced
        self.walk_forward()
        self._delaying = self._worth_delaying()
        self.walk_forward()
        self.walk_backward()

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

    def _following_operands(self, node: fx.Node) -> Strategy | None:
        if node.target is UNSHARD:
            return Strategy({"local": WHOLE}, [_boundary_placement(node)])
        if node.target is SHARD:
            return Strategy({"whole": _boundary_placement(node)}, [WHOLE])
        placements = self.placements(node)
        if all(placement == WHOLE for placement in placements.values()):
            return None
        if rule := self.ops.rule(node):
            return choose(rule, placements, self.settings, self._lazy_operands(node))
        return on_whole_tensors(self.ops.call(node))

    def _lazy_operands(self, node: fx.Node) -> list[str]:
        """The operands that may stay partial. None may if the reduction would then be of more elements."""
        call = self.ops.call(node)
        result_size = sum(result.numel for result in call.results if result)
        lazy = []
        for name, value in self.ops.operands[node].items():
            may_delay = self._may_delay(value) if self._delaying is None else value in self._delaying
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
                readers = self.readers((node, index))
                later = sum(costs[user] if self.wanted(user, name).partial else math.inf for user, name in readers)
                limit = spec.nbytes if len(readers) == 1 else spec.nbytes * _GAIN_FOR_A_FORK
                if later < limit:
                    worth.add((node, index))
                total += min(later, spec.nbytes)
            placements = self.placements(node)
            passed_on = [name for name in placements if placements[name].partial and strategy.operands[name].partial]
            costs[node] = total / max(len(passed_on), 1)
        return worth

    def _following_readers(self, node: fx.Node) -> Strategy | None:
        """Where every user takes the same piece of a result, compute only that piece."""
        wishes = self.wishes((node, 0))
        return self._narrowed(node, wishes.pop()) if len(wishes) == 1 else None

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
        placements = self.placements(node)
        strategy = build(rule, placements, *lifted)
        if strategy is None or strategy.coupled or strategy.results[0] != piece:
            return None
        if any(routes(placements[name], wanted, self.ranks) for name, wanted in strategy.operands.items()):
            return None
        return strategy

    def ignores(self, user: fx.Node, name: str) -> bool:
        rule = self.ops.rule(user) if user in self.strategies else None
        return rule is not None and name in rule.ignored


def _boundary_placement(node: fx.Node) -> Placement:
    placement, _ = decode(str(node.args[1]))
    return placement
