"""Decide for every node of an ATen graph what each rank of a cp group computes of it. Nothing is traced or run."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from torch import fx

from ..call import name_of
from ..extents import extent
from ..placement import PARTIAL, WHOLE
from ..propagate import Ops, Value, value_of
from ..rules.attention_rules import ATTENTION
from ..rules.movement_rules import RESHAPES
from ..rules.rule import Rule
from ..strategy import is_random
from .choosing import Choice, Setting, choose, follow, on_whole_tensors, passing_on, tokens_given_up
from .ops import STRIPE, UNSTRIPE
from .stripes import Spread, Stripe
from .token_rules import token_rule

# These only rearrange or repeat, so it makes no difference to them whether a collective comes before or after.
_REARRANGING = {*RESHAPES, "alias", "clone", "detach", "expand", "permute", "squeeze", "t", "transpose", "unsqueeze"}


class Striping:
    """The choice for each node of a graph. One that has none runs on whole tensors.

    Stripes flow forward from each ``unstripe``, and backward from each use of only a stripe. ``weight_gradients`` are
    outputs that may stay partial sums, since ZeRO adds them up anyway.
    """

    def __init__(self, graph: fx.Graph, setting: Setting, weight_gradients: Collection[fx.Node] = ()) -> None:
        self.ops = Ops(graph, token_rule)
        boundaries = [node for node in graph.nodes if node.target in (STRIPE, UNSTRIPE)]
        self.setting = dataclasses.replace(setting, tokens=tuple(dict.fromkeys(map(_stripe_at, boundaries))))
        self.choices: dict[fx.Node, Choice] = {}
        self.weight_gradients = set(map(value_of, weight_gradients))
        self.repeated: set[fx.Node] = set()  # by backward: they rearrange what was gathered, or widen a mask
        self.traded_back: dict[Value, Stripe] = {}  # results of attention by heads, which at once return to tokens
        self._only_for_weights = self._find_only_for_weights()
        for node in self.ops.operands:
            if choice := self._forward(node):
                self.choices[node] = choice
                self._trade_back(node, choice)
        for node in reversed(self.ops.operands):
            self._backward(node)
            for name in self.ops.operands[node].keys() & ("attn_mask", "attn_bias"):
                self.repeated.update(self._made_from_flags(self.ops.operands[node][name][0]))

    def spread(self, value: Value) -> Spread:
        """What a rank has of the value when it is made."""
        node, index = value
        if value in self.traded_back:
            return self.traded_back[value]
        return self.choices[node].results[index] if node in self.choices else WHOLE

    def wanted(self, user: fx.Node, name: str) -> Spread | None:
        """What a node needs of its operand ``name``. ``None`` if it reads only its type and device."""
        if user not in self.ops.operands:
            return WHOLE
        rule = self._rule(user)
        if rule is not None and name in rule.ignored:
            return None
        return self.choices[user].operands[name] if user in self.choices else WHOLE

    def meets_stripe(self, node: fx.Node) -> bool:
        return any(isinstance(spread, Stripe) for spread in self._spreads(node).values())

    def _rule(self, node: fx.Node) -> Rule | None:
        return None if node.target in (STRIPE, UNSTRIPE) else self.ops.rule(node)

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

    def _spreads(self, node: fx.Node) -> dict[str, Spread]:
        return {name: self.spread(value) for name, value in self.ops.operands[node].items()}

    def _forward(self, node: fx.Node) -> Choice | None:
        if node.target is UNSTRIPE:
            return Choice({"piece": WHOLE, "ruler": WHOLE}, [_stripe_at(node)])
        if node.target is STRIPE:
            return Choice({"whole": _stripe_at(node), "ruler": WHOLE}, [WHOLE])
        spreads = self._spreads(node)
        if all(spread == WHOLE for spread in spreads.values()):
            return None
        rule = self._rule(node)
        if self.meets_stripe(node):
            choice = choose(self.ops.call(node), rule, spreads, self.setting)
        else:
            choice = (rule and self._may_pass_on(node) and passing_on(rule, spreads)) or None  # type: ignore[assignment]
        return None if choice == on_whole_tensors(self.ops.call(node)) else choice

    def _trade_back(self, node: fx.Node, choice: Choice) -> None:
        call = self.ops.call(node)
        if call.name in ATTENTION and choice.factor == "h":
            for value in self._results(node):
                if tokens := tokens_given_up(call, choice, self._spreads(node), value[1]):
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

    def _backward(self, node: fx.Node) -> None:
        """Compute only the stripe that all users take. Where all take the whole, gather before repeating."""
        wanted = {}
        for value in self._results(node):
            spreads = {self.wanted(*use) for use in self.ops.users.get(value, ())} - {None}
            if spreads:
                wanted[value[1]] = spreads
        if not wanted or node.target in (STRIPE, UNSTRIPE):
            return
        if node not in self.choices:
            self._narrow(node, wanted)
        elif wanted == {0: {WHOLE}} and name_of(node) in _REARRANGING and self.spread((node, 0)) != PARTIAL:
            del self.choices[node]
            self.repeated.add(node)

    def _narrow(self, node: fx.Node, wanted: dict[int, set[Spread | None]]) -> None:
        index, (stripe, *others) = next(iter(wanted.items()))
        if others or not isinstance(stripe, Stripe):
            return
        rule = self._rule(node)
        choice = rule and not is_random(rule.call) and follow(rule, index, stripe)
        if not choice or any(spreads != {choice.results[index]} for index, spreads in wanted.items()):
            return
        self.choices[node] = choice


def _stripe_at(boundary: fx.Node) -> Stripe:
    _, ruler, dim, inner = boundary.args
    assert isinstance(ruler, fx.Node) and isinstance(dim, int)
    length, rows, _ = map(extent, ruler.meta["val"].shape)
    return Stripe(dim, length, rows, inner)
