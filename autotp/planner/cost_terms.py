"""The terms in which costs are stated: sympy expressions in the batch, the length, the mesh and the stage."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy

Expression = Any  # of sympy, or a plain number

BATCH, LENGTH, TP, DP = sympy.symbols("batch length tp dp", positive=True, integer=True)
STAGE = sympy.Symbol("stage", nonnegative=True, integer=True)
SHARDS = sympy.Piecewise((1, STAGE < 1), (DP, True))  # of each piece's master, gradient and moments
FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Cost:
    """Bytes and operations of the busiest rank, for one micro-batch and an Adam update, with gradients held.

    Each is an expression in the symbols ``batch``, ``length``, ``tp``, ``dp`` and ``stage``. Uneven and copied heads
    are counted for ``planned_tp``; at another tp, split tensors only scale.
    """

    planned_tp: int
    state: Expression  # weights, gradients and moments
    activations: Expression
    workspace: Expression  # the most that the step needs besides
    tp_traffic: Expression
    dp_traffic: Expression
    flops: Expression
    replica_traffic: Expression = 0  # over tp, and the same for any batch

    @property
    def memory(self) -> Expression:
        return self.state + self.activations + self.workspace

    @property
    def traffic(self) -> Expression:
        return self.tp_traffic + self.dp_traffic + self.replica_traffic

    def at(self, batch: int, length: int, dp: int = 1, stage: int = 0) -> Cost:
        """The same cost with numbers in place of the symbols."""
        values = {BATCH: batch, LENGTH: length, TP: self.planned_tp, DP: dp, STAGE: stage}
        integers = {symbol: sympy.Integer(value) for symbol, value in values.items()}
        return Cost(*(int(sympy.sympify(term).xreplace(integers)) for term in vars(self).values()))


def typical_value(expression: Expression) -> float:
    """A size for one long row on one rank, by which expressions can be compared."""
    return float(sympy.sympify(expression).xreplace({BATCH: 1, LENGTH: 4096, TP: 1}))


def largest(expressions: Iterable[Expression]) -> Expression:
    return max(expressions, key=typical_value, default=0)
