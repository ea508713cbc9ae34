"""The terms in which costs are stated: numbers, or sympy expressions in the batch, length, mesh and stage."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import sympy

Expression = Any  # of sympy, or a plain number

BATCH, LENGTH, TP, DP = sympy.symbols("batch length tp dp", positive=True, integer=True)
STAGE = sympy.Symbol("stage", nonnegative=True, integer=True)
FLOAT32_BYTES = 4

# Nominal figures for hosts of H100s. ``Cluster`` says what they mean.
DEVICES_A_HOST = 8
FLOPS = 500e12
LINK = 200e9
NETWORK = 40e9


@dataclass(frozen=True)
class Setting:
    """One way to train. ``recompute="blocks"`` stands for the model's own gradient checkpointing."""

    tp: int = 1
    dp: Expression = DP
    stage: Expression = STAGE
    cp: int = 1
    ep: int = 1
    group_size: int | None = None
    sequence_parallel: bool = False
    recompute: float | Literal["all", "blocks"] | None = None
    offload: bool = False
    offloads_parameters: bool = False
    pp: int = 1
    micro_batches: int = 1  # in a step of one dp rank
    expert_parts: int = 1  # tp, if its ranks hold whole experts. ``cost_of`` fills it in

    def holders(self, of_experts: bool) -> Expression:
        """How many ranks compute with the same piece of a weight."""
        ranks = self.dp * self.cp
        return divide(ranks, self.ep) if of_experts else ranks

    def shards(self, of_experts: bool) -> Expression:
        """Over how many of them ZeRO shards it."""
        ranks = self.holders(of_experts)
        if self.group_size:
            ranks = least(ranks, max(self.group_size // self.ep, 1) if of_experts else self.group_size)
        return when(self.stage < 1, 1, ranks)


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
    cp_traffic: Expression = 0
    ep_traffic: Expression = 0
    gradients: Expression = 0  # a part of the state
    moments: Expression = 0  # another
    offloaded: Expression = 0  # in the host's memory, and so not a part of it
    pp_traffic: Expression = 0

    @property
    def memory(self) -> Expression:
        """The bytes on the device: state, activations and workspace."""
        return self.state + self.activations + self.workspace

    @property
    def weights(self) -> Expression:
        """The rest of the state: masters and compute copies."""
        return self.state - self.gradients - self.moments

    @property
    def traffic(self) -> Expression:
        """The bytes that the rank sends, over all axes."""
        in_stage = self.tp_traffic + self.dp_traffic + self.replica_traffic + self.cp_traffic + self.ep_traffic
        return in_stage + self.pp_traffic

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


# The formulas are written once, with these. On plain numbers they are quick enough to try thousands of settings.


def _is_symbolic(*values: Expression) -> bool:
    return any(isinstance(value, sympy.Basic) for value in values)


def when(condition: Any, then: Expression, otherwise: Expression) -> Expression:
    if _is_symbolic(condition):
        return sympy.Piecewise((then, condition), (otherwise, True))
    return then if condition else otherwise


def most(*values: Expression) -> Expression:
    return sympy.Max(*values, evaluate=False) if _is_symbolic(*values) else max(values)


def least(*values: Expression) -> Expression:
    return sympy.Min(*values, evaluate=False) if _is_symbolic(*values) else min(values)


def divide(numerator: Expression, denominator: Expression) -> Expression:
    """Whole numbers stay whole where they can."""
    is_whole = isinstance(numerator, int) and isinstance(denominator, int) and numerator % denominator == 0
    return numerator // denominator if is_whole else numerator / denominator
