"""cp's policy: decide for every node of an ATen graph what each rank computes of it. Nothing is traced or run."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from torch import fx

from ..call import name_of
from ..extents import extent
from ..placement import PARTIAL, WHOLE
from ..rules.attention_rules import ATTENTION
from ..rules.movement_rules import RESHAPES
from ..rules.rule import Rule
from ..strategy import Settings, Strategy, is_random, on_whole_tensors
from ..walk import Ops, Value, Walk, value_of
from .choosing import choose, follow, passing_on, tokens_given_up
from .ops import BOUNDARIES, OWN_TERM, STRIPE, UNSTRIPE
from .stripes import Spread, Stripe
from .token_rules import token_rule

# These only rearrange or repeat, so it makes no difference to them whether a collective comes before or after.
_REARRANGING = {*RESHAPES, "alias", "clone", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze"}


class Striping(Walk[Spread]):
    """Stripes enter at each ``unstripe``. ``weight_gradients`` may stay partial sums, since ZeRO adds them up."""

    def __init__(self, graph: fx.Graph, settings: Settings, weight_gradients: Collection[fx.Node] = ()) -> None:
        boundaries = [node for node in graph.nodes if node.target in (STRIPE, UNSTRIPE)]
        tokens = tuple(dict.fromkeys(map(_stripe_at, boundaries)))
        super().__init__(Ops(graph, token_rule), dataclasses.replace(settings, tokens=tokens))
        self.weight_gradients = set(map(value_of, weight_gradients))
        self.repeated: set[fx.Node] = set()  # by backward: they rearrange what was gathered, or widen a mask
        self.traded_back: dict[Value, Stripe] = {}  # results of attention by heads, which at once return to tokens
        self._only_for_weights = self._find_only_for_weights()
        self.walk_forward()
        self.walk_backward()
        for operands in self.ops.operands.values():
            for name in operands.keys() & ("attn_mask", "attn_bias"):
                self.repeated.update(self._made_from_flags(operands[name][0]))

    def placement(self, value: Value) -> Spread:
        return self.traded_back.get(value) or super().placement(value)

    def ignores(self, user: fx.Node, name: str) -> bool:
        rule = self._rule(user)
        return rule is not None and name in rule.ignored

    def meets_stripe(self, node: fx.Node) -> bool:
        return any(isinstance(spread, Stripe) for spread in self.placements(node).values())

    def _rule(self, node: fx.Node) -> Rule | None:
        return None if node.target in BOUNDARIES else self.ops.rule(node)

    def _find_only_for_weights(self) -> set[fx.Node]:
        """The nodes on which nothing but weights' gradients depends."""
        found: set[fx.Node] = set()
        for node in reversed(self.ops.operands):
            uses = [(value, user) for value in self._results(node) for user, _ in self.ops.users.get(value, ())]
            if all(user in found or (user.op == "output" and value in self.weight_gradients) for value, user in uses):
                found.add(node)
        return found

    def _results(self, node: fx.Node) -> list[Value]:
        return [(node, index) for index in range(len(self.ops.call(node).results))]

    def _following_operands(self, node: fx.Node) -> Strategy | None:
        if node.target is UNSTRIPE:
            return Strategy({"piece": WHOLE, "ruler": WHOLE}, [_stripe_at(node)])
        if node.target is STRIPE:
            return Strategy({"whole": _stripe_at(node), "ruler": WHOLE}, [WHOLE])
        if node.target is OWN_TERM:
            return Strategy({"term": WHOLE}, [PARTIAL])
        spreads = self.placements(node)
        if all(spread == WHOLE for spread in spreads.values()):
            return None
        rule = self._rule(node)
        if self.meets_stripe(node):
            strategy = choose(self.ops.call(node), rule, spreads, self.settings)
        else:
            strategy = (rule and self._may_pass_on(node) and passing_on(rule, spreads)) or None  # type: ignore[assignment]
        if strategy is None or strategy == on_whole_tensors(self.ops.call(node)):
            return None
        self._trade_back(node, strategy)
        return strategy

    def _trade_back(self, node: fx.Node, strategy: Strategy) -> None:
        call = self.ops.call(node)
        if call.name in ATTENTION and strategy.factor == "h":
            for value in self._results(node):
                if tokens := tokens_given_up(call, strategy, self.placements(node), value[1]):
                    self.traded_back[value] = tokens

    def _made_from_flags(self, mask: fx.Node) -> list[fx.Node]:
        """The nodes that turn a mask of flags, which all blocks share, into this one of numbers."""
        chain = [mask]
        while name_of(chain[-1]) in (*_REARRANGING, "slice", "constant_pad_nd"):
            chain.append(self.ops.operands[chain[-1]]["self"][0])
        return chain if name_of(chain[-1]) == "where" else []

    def _may_pass_on(self, node: fx.Node) -> bool:
        """Whether a partial sum stays unreduced: on its way to a weight, or to a smaller tensor."""
        if node in self._only_for_weights:
            return True
        name = name_of(node)
        is_cheap = name == "sum" or (name in _REARRANGING and self._size_stays(node))
        return is_cheap and all(len(self.ops.users[value]) == 1 for value in self.ops.operands[node].values())

    def _size_stays(self, node: fx.Node) -> bool:
        call = self.ops.call(node)
        return call.first.numel == call.result.numel

    def _following_readers(self, node: fx.Node) -> Strategy | None:
        """Compute only the stripe that all users take. Where all take the whole, gather before repeating."""
        wanted = {value[1]: spreads for value in self._results(node) if (spreads := self.wishes(value))}
        if not wanted or node.target in BOUNDARIES:
            return None
        if node not in self.strategies:
            return self._narrowed(node, wanted)
        if wanted == {0: {WHOLE}} and name_of(node) in _REARRANGING and self.placement((node, 0)) != PARTIAL:
            del self.strategies[node]
            self.repeated.add(node)
        return None

    def _narrowed(self, node: fx.Node, wanted: dict[int, set[Spread]]) -> Strategy | None:
        index, (stripe, *others) = next(iter(wanted.items()))
        rule = self._rule(node)
        if others or not isinstance(stripe, Stripe) or rule is None or is_random(rule.call):
            return None
        strategy = follow(rule, index, stripe)
        suits_all = strategy and all(spreads == {strategy.results[index]} for index, spreads in wanted.items())
        return strategy if suits_all else None


def _stripe_at(boundary: fx.Node) -> Stripe:
    _, ruler, dim, inner = boundary.args
    assert isinstance(ruler, fx.Node) and isinstance(dim, int)
    length, rows, _ = map(extent, ruler.meta["val"].shape)
    return Stripe(dim, length, rows, inner)
