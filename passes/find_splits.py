"""Find which dimension of each weight to cut, from the data flow of a forward graph alone.

Every product that contracts an activation with a weight is a candidate for a row split. Its cut is pulled backward
through the rules. If that ends at the outputs of other weights, they become its columns, and everything between
runs on pieces. Fused weights need no special case: each use asks for its own rows, and the requests are united.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import sympy
from torch import fx

from . import torch_internals as internals
from .call import name_of
from .placement import Cut, Placement, cut, deal, place, reshaped
from .product_rules import GROUPED, SCALED, SCALED_GROUPED
from .propagate import Ops, Value, value_of
from .rule import Reshape
from .spans import Spans

PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "convolution", *GROUPED, *SCALED, *SCALED_GROUPED)
LOOKUPS = ("embedding", "index", "index_select")
_MIN_ROWS_A_RANK = 4  # a smaller table is not worth a collective


@dataclass(frozen=True)
class Choice:
    """``dims`` says which dimension a column, row or vocabulary split of this weight would cut."""

    style: str = "replicated"
    placement: Placement = field(default_factory=Placement)
    reason: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)


@dataclass
class _Pull:
    """What a cut asks of the graph behind it."""

    demands: dict[Value, Placement] = field(default_factory=dict)
    products: list[fx.Node] = field(default_factory=list)  # weight products that would be cut by column
    exact: bool = True  # no rank needs rows that another has too
    failure: str = ""


def find_splits(
    graph: fx.Graph,
    weights: Mapping[fx.Node, str],
    inputs: set[fx.Node],
    ranks: int,
    raw: Collection[fx.Node] = (),
    is_part: bool = False,
) -> dict[str, Choice]:
    """A choice for each of the placeholders ``weights``, under its name. ``inputs`` are the ones that carry data.

    The weights in ``raw`` are also read in a way that the graph does not show, and stay whole.
    With ``is_part``, the outputs go on into a model that is not seen, and should be whole.
    """
    finder = _Finder(graph, weights, inputs, ranks)
    finder.pinned |= dict.fromkeys(raw, "forward reads it, or a weight split with it, other than as an attribute")
    return finder.choices(is_part)


class _Finder:
    def __init__(self, graph: fx.Graph, weights: Mapping[fx.Node, str], inputs: set[fx.Node], ranks: int) -> None:
        self.graph, self.weights, self.ranks, self.ops = graph, weights, ranks, Ops(graph)
        self.order = {node: index for index, node in enumerate(graph.nodes)}
        self.claims: dict[fx.Node, tuple[str, Placement]] = {}
        self.reasons: dict[fx.Node, str] = {}
        self.data, weighted = set(inputs), set(weights)
        self.projected: set[fx.Node] = set()  # comes after a weight product
        self.products: dict[fx.Node, tuple[str, str]] = {}  # the names of the activation and of the weight
        self.lookups: list[fx.Node] = []
        self.pinned: dict[fx.Node, str] = {}  # weights that must stay whole, and why
        for node in graph.nodes:
            for marked in (self.data, weighted, self.projected):
                if not marked.isdisjoint(node.all_input_nodes):
                    marked.add(node)
            if node in self.ops.operands and node in weighted:
                self._classify(node, weighted)

    def _classify(self, node: fx.Node, weighted: set[fx.Node]) -> None:
        name, operands = name_of(node), self.ops.operands[node]
        if isinstance(node.target, internals.OpOverload) and internals.schema_of(node.target).is_mutable and operands:
            target = next(iter(operands.values()))[0]
            while getattr(target.target, "is_view", False):
                target = self.ops.operands[target]["self"][0]
            if target in self.weights:
                self.pinned[target] = "forward writes to it, or to a weight that is split with it"
        fixed = [key for key, (source, _) in operands.items() if source in weighted and source not in self.data]
        if name in LOOKUPS and fixed == list(operands)[:1] and self.ops.rule(node):
            self.lookups.append(node)
        elif name in PRODUCTS and node in self.data and (rule := self.ops.rule(node)):
            contracted = sorted((key for key in operands if rule.dim_of(key, "k") is not None), key=fixed.count)
            if [key in fixed for key in contracted] == [False, True]:
                self.products[node] = (contracted[0], contracted[1])
                self.projected.add(node)

    def choices(self, is_part: bool) -> dict[str, Choice]:
        if self.ranks > 1:
            vocabularies = self._split_tables()
            self._split_heads(vocabularies)
            # Narrowing products first, so that the two halves of a low-rank product are not taken for a pair.
            for node in sorted(self.products, key=lambda node: -min(self._narrowing(node), 1)):
                self._split_pair(node)
            if not is_part:
                self._split_heads(None)
            self._split_experts()
        dims, choices = self._dims(), {}
        for node, name in self.weights.items():
            style, placement = self.claims.get(node, ("", Placement()))
            if filled := self._filled(placement):
                choices[name] = Choice(style, filled, dims={**dims.get(node, {}), style: filled.dim})
            else:
                choices[name] = Choice(reason=self._reason(node), dims=dims.get(node, {}))
        return choices

    # The kinds of split

    def _split_tables(self) -> set[int]:
        sizes = set()
        for node in self.lookups:
            table = next(iter(self.ops.operands[node]))
            rows = self._length(node, table, "v")
            pull = self._pull(self._seed(node, table, "v", deal(rows, self.ranks)))
            if node not in self.data:
                self._explain(pull, "looked up by position, not by token")
            elif rows < _MIN_ROWS_A_RANK * self.ranks:
                self._explain(pull, "too few rows to be worth a collective")
            elif pull.failure:
                self._explain(pull, pull.failure)
            else:
                self._claim(pull, "vocabulary")
                sizes.add(rows)
        return sizes

    def _split_heads(self, vocabularies: set[int] | None) -> None:
        """Cut by column the last products before a loss or an output. Without ``vocabularies``: any that widens."""
        ends = [(value_of(node), -1, False) for node in self.graph.output_node().all_input_nodes]
        for node, operands in self.ops.operands.items():
            if name_of(node) in ("nll_loss_forward", "nll_loss2d_forward"):
                ends.insert(0, (operands["self"], min(1, self.ops.call(node).first.ndim - 1), True))
        for value, dim, is_loss in ends:
            shape = self._shape(value)
            if not shape or not isinstance(shape[dim], int) or shape[dim] < _MIN_ROWS_A_RANK * self.ranks:
                continue
            pull = self._pull({value: place(deal(shape[dim], self.ranks), dim % len(shape))})
            if not pull.failure and len(pull.products) == 1 and pull.exact:
                known, widens = shape[dim] in (vocabularies or ()), self._narrowing(pull.products[0]) < 1
                if known or (widens and (is_loss or vocabularies is None)):
                    self._claim(pull, "vocabulary" if known or is_loss else "column")

    def _split_experts(self) -> None:
        """Whole experts cost an all-reduce after each product, so they are dealt only where width cannot be."""
        for node, (_, weight) in self.products.items():
            if (count := self._length(node, weight, "e")) >= self.ranks:
                pull = self._pull(self._seed(node, weight, "e", deal(count, self.ranks)))
                if not pull.failure and not any(reached in self.claims for reached, _ in self._reached(pull)):
                    self._claim(pull, "expert")

    def _split_pair(self, node: fx.Node) -> None:
        activation, weight = self.products[node]
        length = self._length(node, weight, "k")
        probe, tried = self._pull(self._seed(node, weight, "k", deal(length, 2))), []
        # A weight with more than two dimensions may have been flattened with its heads on the inside.
        inner = [size for w, _ in self._reached(probe) if w.meta["val"].ndim > 2 for size in w.meta["val"].shape]
        for period in dict.fromkeys(size for size in [length, *inner] if length % size == 0):
            for along in self._cuts(period):
                rows = self._pull(self._seed(node, weight, "k", along))
                columns = self._pull(self._seed(node, activation, "k", along), node)
                if rows.failure or columns.failure:
                    self._explain(probe, rows.failure or columns.failure)
                    return
                if columns.products:
                    tried.append((rows, columns))
                if rows.exact and columns.exact and along.disjoint:
                    break
        if not tried:
            self._explain(probe, "its input does not come from a product that can be split")
            return
        rows, columns = min(tried, key=lambda pair: self._price(*pair))
        self._claim(rows, "row")
        self._claim(columns, "column")

    def _cuts(self, length: int) -> Iterator[Cut]:
        """Cuts from the finest to the coarsest; then those that keep each rank within one group."""
        counts = sympy.divisors(length)[::-1]
        options = [(units, groups) for groups in range(1, self.ranks) for units in counts if units % groups == 0]
        seen = set()
        for along in (deal(length, self.ranks, units, groups) for units, groups in options):
            if along and along not in seen:
                seen.add(along)
                yield along

    def _price(self, rows: _Pull, columns: _Pull) -> tuple[int, int, float, float]:
        """Most products split; then fewest weights with shared rows, as those cost collectives; then least held."""
        saved, shared = [0.0] * self.ranks, 0
        for node, placement in [*self._reached(rows), *self._reached(columns)]:
            shared += placement.cut is not None and not placement.cut.disjoint
            along = (self._filled(placement) or Placement()).cut
            for rank, piece in enumerate(along.pieces if along else ()):
                saved[rank] += node.meta["val"].numel() * (1 - piece.count / along.size)  # type: ignore[union-attr]
        return -len(columns.products), shared, -min(saved), -sum(saved)

    # Pulling a cut backward

    def _pull(self, seeds: Mapping[Value, Placement], seed: fx.Node | None = None) -> _Pull:
        pull = _Pull({value: placement for value, placement in seeds.items() if placement.cut})
        waiting = [(-self.order[node], index, node) for node, index in pull.demands]
        while waiting and not pull.failure:
            _, index, node = heapq.heappop(waiting)  # all of a node's users come before it
            demand = pull.demands[node, index]
            pull.failure = self._objection((node, index), demand, pull, seed)
            for value, wanted in self._through(node, index, demand, pull):
                if value not in pull.demands:
                    heapq.heappush(waiting, (-self.order[value[0]], value[1], value[0]))
                pull.demands[value] = self._united(value, pull.demands.get(value), wanted)
        return pull

    def _through(self, node: fx.Node, index: int, demand: Placement, pull: _Pull) -> Iterator[tuple[Value, Placement]]:
        rule = self.ops.rule(node)
        if rule is None or not (lifted := rule.lift(index, demand, holes=True)):
            return
        if node in self.products and rule.dim_of(self.products[node][1], lifted[0]) is not None:
            pull.products.append(node)
        for name, value in self.ops.operands[node].items():
            wanted = rule.project(name, *lifted)
            if wanted is None:
                pull.exact = False
                if not isinstance(rule, Reshape):
                    continue
                wanted = reshaped(demand, rule.call.result.shape, rule.call.first.shape)
            if wanted and wanted.cut and any(wanted.cut.pieces):
                pull.exact &= wanted.cut.disjoint
                yield value, wanted

    def _objection(self, value: Value, demand: Placement, pull: _Pull, seed: fx.Node | None) -> str:
        node = value[0]
        if node in self.claims and self.claims[node][1].dim != demand.dim:
            return "its input is a sum over the ranks, and no later product contracts its output"
        if node in self.pinned:
            return self.pinned[node]
        if node not in self.projected:
            return ""
        for user, name in self.ops.users.get(value, ()):
            if seed is None or user is seed or user not in self.ops.operands:
                continue
            skips = self.ops.call(user).name == "add" and self.order[user] > self.order[seed]
            widens = user in self.products and self._contracts(user, name, demand) and self._narrowing(user) <= 1
            if skips or widens:
                return "its input is on the residual path, and no later product contracts its output"
        return ""

    def _contracts(self, node: fx.Node, name: str, demand: Placement) -> bool:
        rule = self.ops.rule(node)
        return rule is not None and rule.dim_of(name, "k") == demand.dim

    def _seed(self, node: fx.Node, name: str, factor: str, along: Cut | None) -> dict[Value, Placement]:
        rule = self.ops.rule(node)
        placement = rule.project(name, factor, along) if rule and along else None
        return {self.ops.operands[node][name]: placement} if placement else {}

    def _united(self, value: Value, old: Placement | None, new: Placement) -> Placement:
        if old is None or old == new or old.cut is None or new.cut is None or old.dim != new.dim:
            return old or new
        length = self._shape(value)[old.dim]
        if not isinstance(length, int):
            return old
        pieces = tuple(a | b for a, b in zip(old.cut.over(length), new.cut.over(length), strict=True))
        return Placement(cut(length, pieces), old.dim)

    # Results

    def _reached(self, pull: _Pull) -> list[tuple[fx.Node, Placement]]:
        return [(node, wanted) for (node, _), wanted in pull.demands.items() if node in self.weights and wanted.cut]

    def _claim(self, pull: _Pull, style: str) -> None:
        for node, wanted in self._reached(pull):
            first, held = self.claims.get(node, (style, None))
            self.claims[node] = (first, self._united((node, 0), held, wanted))

    def _explain(self, pull: _Pull, reason: str) -> None:
        for node, _ in self._reached(pull):
            self.reasons.setdefault(node, reason)

    def _filled(self, placement: Placement) -> Placement | None:
        """Rows that no split asked for, such as a lone key head in a fused weight, go to every rank."""
        if placement.cut is None:
            return None
        along = placement.cut
        rest = Spans.span(0, along.size) - Spans.union(along.pieces)
        filled = cut(along.size, tuple(piece | rest for piece in along.pieces), along.inner)
        return Placement(filled, placement.dim) if filled and filled.covers else None

    def _dims(self) -> dict[fx.Node, dict[str, int]]:
        dims: dict[fx.Node, dict[str, int]] = {}
        uses = [
            (node, next(iter(self.ops.operands[node])), {"vocabulary": "v", "column": "e"}) for node in self.lookups
        ]
        for node, (activation, weight) in self.products.items():
            rule = self.ops.rule(node)
            outer = "n" if rule and rule.dim_of(weight, "n") is not None else "m"
            uses.append((node, weight, {"row": "k", "column": outer, "expert": "e"}))
            uses += [(node, name, {"column": outer}) for name in self.ops.operands[node].keys() - {activation, weight}]
        for node, name, factors in uses:
            for style, factor in factors.items():
                length = self._length(node, name, factor)
                for weight_node, wanted in self._reached(self._pull(self._seed(node, name, factor, deal(length, 2)))):
                    dims.setdefault(weight_node, {}).setdefault(style, wanted.dim)
        return dims

    def _reason(self, node: fx.Node) -> str:
        if self.ranks == 1:
            return "tp is 1"
        if not node.users:
            return "not used by the example inputs"
        if node.meta["val"].ndim > 1 and (op := self._unknown_op_after(node)):
            return f"no rule for {op}"
        return self.reasons.get(node, "applied to activations that every rank holds whole")

    def _unknown_op_after(self, start: fx.Node) -> str | None:
        """An op without a rule between a weight and the next product."""
        frontier = [(start, False)]
        seen: set[fx.Node] = set()
        while frontier and len(seen) < 64:
            node, past_product = frontier.pop(0)
            for user in node.users:
                if user in seen or user.op == "output" or (past_product and user in self.products):
                    continue
                if user in self.ops.operands and self.ops.rule(user) is None:
                    return str(user.target)
                seen.add(user)
                frontier.append((user, past_product or user in self.data))
        return None

    def _shape(self, value: Value) -> tuple[int, ...]:
        node, index = value
        result = node.meta.get("val")
        result = result[index] if isinstance(result, (list, tuple)) else result
        return tuple(getattr(result, "shape", ()))

    def _length(self, node: fx.Node, name: str, factor: str) -> int:
        rule = self.ops.rule(node)
        dim = rule.dim_of(name, factor) if rule else None
        length = 1 if dim is None else self.ops.call(node).operands[name].shape[dim]
        return length if isinstance(length, int) else 1

    def _narrowing(self, node: fx.Node) -> float:
        """How many times wider a product's input is than its output."""
        weight = self.products[node][1]
        return self._length(node, weight, "k") / max(self._length(node, weight, "n"), self._length(node, weight, "m"))
