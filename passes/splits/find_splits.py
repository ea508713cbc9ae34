"""Find which dimension of each weight to cut, from the data flow of a forward graph alone.

Every product that contracts an activation with a weight is a candidate for a row split. Its cut is pulled backward
through the rules. If that ends at the outputs of other weights, they become its columns, and everything between
runs on pieces. Fused weights need no special case: each use asks for its own rows, and the requests are united.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
from torch import fx

from ..call import name_of
from ..placement import Cut, Placement, cut, deal, place
from ..rules.product_rules import PRODUCTS
from ..spans import Spans
from ..walk import Value, value_of
from . import reasons
from .pulling import Claim, Pull, Puller, united
from .weight_flow import WeightFlow, shape_of

__all__ = ["PRODUCTS", "WeightSplit", "find_splits"]

_MIN_ROWS_A_RANK = 4  # a smaller table is not worth a collective


@dataclass(frozen=True)
class WeightSplit:
    """How one weight is split, or the ``reason`` why it is not.

    ``dims`` says which dimension a column, row or vocabulary split of this weight would cut.
    """

    style: str = "replicated"
    placement: Placement = field(default_factory=Placement)
    reason: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)


def find_splits(
    graph: fx.Graph,
    weights: Mapping[fx.Node, str],
    inputs: set[fx.Node],
    ranks: int,
    raw: Collection[fx.Node] = (),
    is_part: bool = False,
) -> dict[str, WeightSplit]:
    """A choice for each of the placeholders ``weights``, under its name. ``inputs`` are the ones that carry data.

    The weights in ``raw`` are also read in a way that the graph does not show, and stay whole.
    With ``is_part``, the outputs go on into a model that is not seen, and should be whole.
    """
    finder = _Finder(WeightFlow(graph, weights, inputs, raw), ranks)
    if ranks > 1:
        vocabularies = finder.split_tables()
        finder.split_heads(vocabularies)
        finder.split_pairs()
        if not is_part:
            finder.split_heads(None)
        finder.split_experts()
    return finder.choices()


class _Pair(NamedTuple):
    """One way to split a product by row: what it asks of the product's weight, and of its input."""

    rows: Pull
    columns: Pull


class _End(NamedTuple):
    """A dimension of a value that leaves the model or enters its loss."""

    value: Value
    dim: int
    is_loss: bool


class _Finder:
    def __init__(self, flow: WeightFlow, ranks: int) -> None:
        self.flow = flow
        self.ranks = ranks
        self.claims: dict[fx.Node, Claim] = {}
        self.reasons: dict[fx.Node, str] = {}
        self.puller = Puller(flow, self.claims)

    def _pull(self, node: fx.Node, name: str, factor: str, along: Cut | None, off_residual_path: bool = False) -> Pull:
        """Pull a cut of one of the node's factors back from the operand ``name``."""
        return self.puller.pull(self.flow.demand(node, name, factor, along), node, off_residual_path)

    def _probe(self, node: fx.Node, name: str, factor: str) -> Pull:
        """Pull any cut, only to see which weights it reaches."""
        return self._pull(node, name, factor, deal(self.flow.length(node, name, factor), 2))

    def _claim(self, pull: Pull, style: str) -> None:
        """A weight keeps the style of its first claim, and gets the rows of all."""
        for weight, wanted in pull.weights.items():
            first_style, held = self.claims.get(weight, (style, None))
            self.claims[weight] = Claim(first_style, united((weight, 0), held, wanted))

    def _explain(self, pull: Pull, reason: str) -> None:
        for weight in pull.weights:
            self.reasons.setdefault(weight, reason)

    # Tables, heads and experts

    def split_tables(self) -> set[int]:
        """Cut the tables that tokens are looked up in. Returns their numbers of rows."""
        vocabularies = set()
        for node in self.flow.lookups:
            table = self.flow.first_operand(node)
            rows = self.flow.length(node, table, "v")
            pull = self._pull(node, table, "v", deal(rows, self.ranks))
            if node not in self.flow.from_data:
                self._explain(pull, reasons.looked_up_by_position(node))
            elif rows < _MIN_ROWS_A_RANK * self.ranks:
                self._explain(pull, reasons.too_few_rows(node))
            elif pull.failure:
                self._explain(pull, pull.failure)
            else:
                self._claim(pull, "vocabulary")
                vocabularies.add(rows)
        return vocabularies

    def split_heads(self, vocabularies: set[int] | None) -> None:
        """Cut by column the last products before a loss or an output. Without ``vocabularies``: any that widens."""
        for value, dim, is_loss in self._ends():
            shape = shape_of(value)
            width = shape[dim] if shape else None
            if not isinstance(width, int) or width < _MIN_ROWS_A_RANK * self.ranks:
                continue
            pull = self.puller.pull({value: place(deal(width, self.ranks), dim % len(shape))}, value[0])
            if pull.failure or len(pull.products) != 1 or not pull.exact:
                continue
            widens = self.flow.narrowing(pull.products[0]) < 1
            is_vocabulary = vocabularies is not None and width in vocabularies
            if is_vocabulary or (widens and is_loss):
                self._claim(pull, "vocabulary")
            elif widens and vocabularies is None:
                self._claim(pull, "column")

    def _ends(self) -> list[_End]:
        """The classes of each loss, from the last loss to the first; then the last dimension of each output."""
        ops = self.flow.ops
        ends = []
        for node in reversed(ops.operands):
            if name_of(node) in ("nll_loss_forward", "nll_loss2d_forward"):
                classes = min(1, ops.call(node).first.ndim - 1)
                ends.append(_End(ops.operands[node]["self"], classes, is_loss=True))
        for node in self.flow.graph.output_node().all_input_nodes:
            ends.append(_End(value_of(node), -1, is_loss=False))
        return ends

    def split_experts(self) -> None:
        """Whole experts cost an all-reduce after each product, so they are dealt only where width cannot be."""
        for node, product in self.flow.products.items():
            experts = self.flow.length(node, product.weight, "e")
            if experts >= self.ranks:
                pull = self._pull(node, product.weight, "e", deal(experts, self.ranks))
                if not pull.failure and self.claims.keys().isdisjoint(pull.weights):
                    self._claim(pull, "expert")

    # A product by row, with those before it by column

    def split_pairs(self) -> None:
        # Those that do not widen come first, so that the two halves of a low-rank product are not taken for a pair.
        for node in sorted(self.flow.products, key=lambda node: -min(self.flow.narrowing(node), 1)):
            self._split_pair(node)

    def _split_pair(self, node: fx.Node) -> None:
        activation, weight = self.flow.products[node]
        probe = self._probe(node, weight, "k")
        pairs = []
        for period in _periods(self.flow.length(node, weight, "k"), probe):
            for along in self._cuts(period):
                rows = self._pull(node, weight, "k", along)
                columns = self._pull(node, activation, "k", along, off_residual_path=True)
                for pull in (rows, columns):
                    if pull.failure:
                        self._explain(probe, pull.failure)
                        return
                if columns.products:
                    pairs.append(_Pair(rows, columns))
                if rows.exact and columns.exact and along.disjoint:
                    break
        if not pairs:
            self._explain(probe, reasons.no_product_before(node))
            return
        best = min(pairs, key=self._price)
        self._claim(best.rows, "row")
        self._claim(best.columns, "column")

    def _cuts(self, length: int) -> Iterator[Cut]:
        """Cuts from the finest to the coarsest; then those that keep each rank within one group."""
        unit_counts = sympy.divisors(length)[::-1]
        seen = set()
        for groups in range(1, self.ranks):
            for units in unit_counts:
                along = deal(length, self.ranks, units, groups) if units % groups == 0 else None
                if along and along not in seen:
                    seen.add(along)
                    yield along

    def _price(self, pair: _Pair) -> tuple[int, int, float, float]:
        """Most products split; then fewest weights with shared rows, as those cost collectives; then least held."""
        saved = [0.0] * self.ranks
        shared = 0
        for weight, placement in [*pair.rows.weights.items(), *pair.columns.weights.items()]:
            if placement.cut and not placement.cut.disjoint:
                shared += 1
            filled = _filled(placement)
            if filled and filled.cut:
                for rank, piece in enumerate(filled.cut.pieces):
                    saved[rank] += weight.meta["val"].numel() * (1 - piece.count / filled.cut.size)
        return -len(pair.columns.products), shared, -min(saved), -sum(saved)

    # Results

    def choices(self) -> dict[str, WeightSplit]:
        dims_by_weight = self._dims_by_style()
        choices = {}
        for weight, name in self.flow.weights.items():
            dims = dims_by_weight.get(weight, {})
            claim = self.claims.get(weight)
            filled = _filled(claim.placement) if claim else None
            if claim and filled:
                choices[name] = WeightSplit(claim.style, filled, dims=dims | {claim.style: filled.dim})
            else:
                choices[name] = WeightSplit(reason=self._reason(weight), dims=dims)
        return choices

    def _dims_by_style(self) -> dict[fx.Node, dict[str, int]]:
        """The dimension that each style would cut in each weight, for a user who edits the plan."""
        dims: dict[fx.Node, dict[str, int]] = {}
        for node, name, factors in self._uses():
            for style, factor in factors.items():
                for weight, wanted in self._probe(node, name, factor).weights.items():
                    dims.setdefault(weight, {}).setdefault(style, wanted.dim)
        return dims

    def _uses(self) -> Iterator[tuple[fx.Node, str, dict[str, str]]]:
        """Each operand that may come from a weight, with the factor that each style cuts in it."""
        flow = self.flow
        for node in flow.lookups:
            yield node, flow.first_operand(node), {"vocabulary": "v", "column": "e"}
        for node, (activation, weight) in flow.products.items():
            outputs = "m" if flow.dim_of(node, weight, "n") is None else "n"
            yield node, weight, {"row": "k", "column": outputs, "expert": "e"}
            for name in flow.ops.operands[node]:
                if name not in (activation, weight):  # a bias or a scale
                    yield node, name, {"column": outputs}

    def _reason(self, weight: fx.Node) -> str:
        if self.ranks == 1:
            return reasons.ONE_RANK
        if not weight.users:
            return reasons.UNUSED
        obstacle = self.flow.op_without_rule_after(weight) if weight.meta["val"].ndim > 1 else None
        if obstacle:
            return reasons.no_rule(obstacle)
        return self.reasons.get(weight, reasons.WHOLE_ACTIVATIONS)


def _periods(length: int, probe: Pull) -> list[int]:
    """The lengths after which a cut of a contracted dimension might repeat.

    A weight with more than two dimensions may have been flattened with its attention heads on the inside.
    """
    sizes = [length]
    for weight in probe.weights:
        if weight.meta["val"].ndim > 2:
            sizes += weight.meta["val"].shape
    return [size for size in dict.fromkeys(sizes) if length % size == 0]


def _filled(placement: Placement) -> Placement | None:
    """Rows that no split asked for, such as a lone key head in a fused weight, go to every rank."""
    along = placement.cut
    if along is None:
        return None
    rest = Spans.span(0, along.size) - Spans.union(along.pieces)
    filled = cut(along.size, tuple(piece | rest for piece in along.pieces), along.inner)
    return Placement(filled, placement.dim) if filled and filled.covers else None
