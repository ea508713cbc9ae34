"""Pull a cut backward through a graph's rules, to learn which weights would have to be split for it."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import fx

from ..call import name_of
from ..placement import Placement, cut, reshaped
from ..rules.rule import Reshape
from ..walk import Value
from . import reasons
from .weight_flow import WeightFlow, shape_of


class Claim(NamedTuple):
    """A split that has been decided for a weight."""

    style: str
    placement: Placement


@dataclass
class Pull:
    """What a cut asks of the graph behind it."""

    demands: dict[Value, Placement]
    weights: dict[fx.Node, Placement] = field(default_factory=dict)  # the demands that cut a weight
    products: list[fx.Node] = field(default_factory=list)  # weight products that would be cut by column
    exact: bool = True  # no rank needs rows that another has too
    failure: str = ""  # why the cut cannot be had


@dataclass
class Puller:
    """Pulls cuts through one graph. It refuses those that conflict with the ``claims`` so far."""

    flow: WeightFlow
    claims: Mapping[fx.Node, Claim]

    def pull(self, seeds: Mapping[Value, Placement], origin: fx.Node, off_residual_path: bool = False) -> Pull:
        """``origin`` is the node that asks for the ``seeds``.

        With ``off_residual_path``, the pull fails if it reaches a value that also goes past ``origin``.
        """
        order = self.flow.order
        pull = Pull({value: placement for value, placement in seeds.items() if placement.cut})
        waiting = [(-order[node], index, node) for node, index in pull.demands]
        while waiting and not pull.failure:
            _, index, node = heapq.heappop(waiting)  # all of a node's users come before it
            demand = pull.demands[node, index]
            pull.failure = self._conflict(node, demand, origin)
            if not pull.failure and off_residual_path and self._goes_past((node, index), demand, origin):
                pull.failure = reasons.on_residual_path(origin)
            for value, wanted in self._through(node, index, demand, pull):
                if value not in pull.demands:
                    source, position = value
                    heapq.heappush(waiting, (-order[source], position, source))
                pull.demands[value] = united(value, pull.demands.get(value), wanted)
        for (node, _), wanted in pull.demands.items():
            if node in self.flow.weights and wanted.cut:
                pull.weights[node] = wanted
        return pull

    def _through(self, node: fx.Node, index: int, demand: Placement, pull: Pull) -> Iterator[tuple[Value, Placement]]:
        """What a demand on one result of a node asks of its operands."""
        rule = self.flow.ops.rule(node)
        lifted = rule.lift(index, demand, holes=True) if rule else None
        if rule is None or lifted is None:
            return
        factor, along = lifted
        product = self.flow.products.get(node)
        if product and rule.dim_of(product.weight, factor) is not None:
            pull.products.append(node)
        for name, value in self.flow.ops.operands[node].items():
            wanted = rule.project(name, factor, along)
            if wanted is None:
                pull.exact = False
                if isinstance(rule, Reshape):  # pieces may grow to whole rows
                    wanted = reshaped(demand, rule.call.result.shape, rule.call.first.shape)
            if wanted and wanted.cut and any(wanted.cut.pieces):
                pull.exact &= wanted.cut.disjoint
                yield value, wanted

    def _conflict(self, node: fx.Node, demand: Placement, origin: fx.Node) -> str:
        """Why a weight cannot be cut as demanded, or an empty string."""
        if node in self.claims and self.claims[node].placement.dim != demand.dim:
            return reasons.input_is_a_sum(origin)
        return self.flow.pinned.get(node, "")

    def _goes_past(self, value: Value, demand: Placement, origin: fx.Node) -> bool:
        """Whether the value is added in after ``origin``, or is the input of another product that does not narrow."""
        flow = self.flow
        if value[0] not in flow.from_products:
            return False
        origin = flow.product_beside(origin)
        for user, name in flow.ops.users.get(value, ()):
            if user not in flow.ops.operands or flow.product_beside(user) is origin:
                continue
            if flow.ops.call(user).name == "add" and flow.order[user] > flow.order[origin]:
                return True
            contracts_it = user in flow.products and flow.dim_of(user, name, "k") == demand.dim
            if contracts_it and flow.narrowing(user) <= 1:
                return True
        return self._is_forked(value, origin)

    def _is_forked(self, value: Value, origin: fx.Node) -> bool:
        """Whether the value also enters another convolution, as the input of a block with a shortcut does."""
        flow = self.flow
        convolutions = (each for each in flow.next_products(value[0]) if name_of(each) == "convolution")
        return any(flow.product_beside(each) is not origin for each in convolutions)


def united(value: Value, old: Placement | None, new: Placement) -> Placement:
    """The placement that gives each rank what both give it. Where there is none, the old one stays."""
    if old is None:
        return new
    if old == new or old.cut is None or new.cut is None or old.dim != new.dim:
        return old
    length = shape_of(value)[old.dim]
    if not isinstance(length, int):
        return old
    pairs = zip(old.cut.over(length), new.cut.over(length), strict=True)
    return Placement(cut(length, tuple(first | second for first, second in pairs)), old.dim)
