"""The cost model: a rank's memory, traffic and operations as sympy expressions."""

from __future__ import annotations

import torch
from torch import fx, nn

from autotp.core.options import require_count
from autotp.passes.cost import multiplications

from . import memory, traffic
from .cost_terms import BATCH, LENGTH, TP, Cost, Expression
from .example_inputs import Inputs
from .step_sizes import SizedTrace, StepSizes

__all__ = ["BATCH", "LENGTH", "TP", "Cost", "Costs", "Estimate", "cost"]


def cost(
    model: nn.Module,
    tp: int = 1,
    *,
    dtype: torch.dtype | None = None,
    checkpointing: bool = False,
    example_inputs: Inputs | None = None,
) -> Cost:
    """Predict what ``compile(model, tp, dtype=dtype)`` needs. The model may be on the meta device.

    With ``example_inputs``, the batch is that one, whatever ``batch`` and ``length`` are.
    """
    require_count("tp", tp)
    return Costs(model, dtype, example_inputs).under(tp).cost(checkpointing)


class Costs(SizedTrace):
    """One trace of a model, from which its costs at any tp follow."""

    def under(self, tp: int) -> Estimate:
        return Estimate(self, tp)


class Estimate(StepSizes):
    """The costs of a model under its plan for one tp."""

    def cost(self, checkpointing: bool) -> Cost:
        recomputed = self.step.recomputed() if checkpointing else set()

        def times(node: fx.Node) -> int:
            return 2 * self.step.times(node) if node in recomputed else self.step.times(node)

        products = multiplications(self.step.propagation)
        flops = sum(2 * self.amount(product) * times(product.node) for product in products)
        activations, workspace = memory.activations_and_workspace(self, checkpointing)
        return Cost(
            planned_tp=self.tp,
            state=memory.state(self),
            activations=activations,
            workspace=workspace,
            tp_traffic=sum(sent * times(node) for node, _, sent in self.transfers()),
            dp_traffic=traffic.over_dp(self),
            flops=flops * self.tp / TP,
            replica_traffic=traffic.between_replicas(self),
        )

    def transfers(self) -> list[tuple[fx.Node, str, Expression]]:
        """Each collective over tp, with the bytes that a rank sends in a ring."""
        return traffic.over_tp(self)
