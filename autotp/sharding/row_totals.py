"""Follow the *totals* in a trace: what has been added up over the rows, and what is computed from that.

Micro-batches give the whole batch's value of a total if it is a sum or a mean. Its *growth* tells which: the power of
the number of rows that it grows with, so 1 for a sum and 0 for a mean. It is NaN where the trace cannot tell.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from autotp.passes.call import AVERAGED, SUMMED, UNREDUCED, Call, as_list, name_of
from autotp.planner.tracing import Trace

_COUNTS = ("count_nonzero", "bincount", "histc")
_SUMS = ("sum", "nansum", "dot", "mv", "mm", "bmm", "addmm", "index_add", "scatter_add", *_COUNTS)
_MEANS = ("mean", "nanmean")
_PICKS = ("select", "unbind", "index", "index_select", "slice")  # as code does that goes through the rows one by one
_ADDITIONS = ("add", "sub", "rsub", "stack", "cat")
_MOVES = ("", "neg", "_to_copy", "clone", "detach", "alias", "view", "_unsafe_view", "squeeze", "unsqueeze", "expand")
_LINEAR = (*_MOVES, *_SUMS, *_MEANS, *_PICKS, "t", "transpose", "permute", "where", "masked_fill", "nan_to_num")
_GROWTH_BY_REDUCTION = {AVERAGED: 0.0, SUMMED: 1.0}


class RowTotals:
    """``doubled`` traces the same forward on twice the rows, which shows how a plain number in it depends on them."""

    def __init__(self, traced: Trace, has_rows: Callable[[fx.Node], bool], doubled: Callable[[], Trace | None]) -> None:
        self._traced, self._has_rows, self._doubled = traced, has_rows, doubled
        self.learnt = set(traced.weights)  # the floats that depend on weights
        self.growth: dict[fx.Node, float] = {}
        self.faults: dict[fx.Node, str] = {}  # the totals that are neither sums nor means, with where that began
        self.picked: set[fx.Node] = set()  # single rows
        for position, node in enumerate(traced.graph.nodes):
            if node.op == "call_function":
                self._follow(node, position)

    def _follow(self, node: fx.Node, position: int) -> None:
        inputs = node.all_input_nodes
        if floats_of(node) and self.learnt.intersection(inputs):
            self.learnt.add(node)
        if self._has_rows(node):
            return
        if any(map(self._has_rows, inputs)) and name_of(node) not in _PICKS:
            growth = _of_reduction(node)
        elif any(each in self.growth for each in inputs):
            growth = math.nan if self.picked.intersection(inputs) else self._of_arithmetic(node, position)
        else:
            if any(self._has_rows(each) or each in self.picked for each in inputs):
                self.picked.add(node)
            return
        self.growth[node] = math.nan if growth is None else growth
        if node in self.learnt:
            earlier = next((self.faults[each] for each in inputs if each in self.faults), None)
            if earlier or growth is None:
                self.faults[node] = earlier or node.meta.get("place", "forward")

    def _of_arithmetic(self, node: fx.Node, position: int) -> float | None:
        """``None`` if it is not linear in the totals."""
        name = name_of(node)
        operands = as_list(node.args[0]) if name in ("stack", "cat") else list(node.args[:2])
        are_learnt_totals = [isinstance(x, fx.Node) and x in self.growth and x in self.learnt for x in operands]
        if name in ("mul", "div"):
            first, second = (self._of_operand(each, position, index) for index, each in enumerate(operands))
            if all(are_learnt_totals) or (name == "div" and are_learnt_totals[1]):
                return None
            return first + second if name == "mul" else first - second
        numbers = [each for each in node.all_input_nodes if name_of(each) != "eq"]  # as in count + (count == 0)
        totals = [self.growth[each] for each in numbers if each in self.growth]
        if name in _ADDITIONS and node in self.learnt:
            terms = [self.growth.get(each, 0.0) for each in node.all_input_nodes if each in self.learnt]
            return math.nan if any(map(math.isnan, terms)) else terms[0] if len(set(terms)) == 1 else None
        is_guard = name.startswith(("clamp", "max")) and node not in self.learnt  # of a count, against zero
        if name in _LINEAR or name in _ADDITIONS or is_guard:
            return totals[0] if len(set(totals)) == 1 else math.nan
        return None

    def _of_operand(self, operand: Any, position: int, index: int) -> float:
        if isinstance(operand, fx.Node):
            return self.growth.get(operand, 0.0 if self._is_constant(operand) else math.nan)
        doubled = None if self._traced.has_guessed_number else self._doubled()
        if doubled is None or len(doubled.graph.nodes) != len(self._traced.graph.nodes) or not operand:
            return math.nan
        ratio = list(doubled.graph.nodes)[position].args[index] / operand
        return round(math.log2(ratio), 6) if ratio > 0 else math.nan

    def _is_constant(self, node: fx.Node) -> bool:
        """A tensor that forward has made from plain numbers may hold the number of rows."""
        if node.op == "placeholder":
            return True
        is_made = name_of(node).startswith("lift_fresh") or not node.all_input_nodes
        return not is_made and all(map(self._is_constant, node.all_input_nodes))


def _of_reduction(node: fx.Node) -> float | None:
    """``None`` for a maximum, a norm and the like."""
    name = name_of(node)
    if name in _SUMS or name in _MEANS:
        return float(name in _SUMS)
    if not name:  # one of an op's several results
        return math.nan
    return _GROWTH_BY_REDUCTION.get(Call.of_node(node).arguments.get("reduction", UNREDUCED))


def floats_of(node: fx.Node) -> list[Tensor]:
    return [x for x in as_list(node.meta.get("val")) if isinstance(x, Tensor) and x.is_floating_point()]
