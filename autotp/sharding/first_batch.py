"""Plan a model again from the arguments of its first forward, where no inputs could be guessed for it.

Until then, each part of it that can be traced by itself is split, so that a large model already fits.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.passes.torch_internals import pytree
from autotp.planner.example_inputs import ExampleCall
from autotp.planner.planning import derive_plan, plan_of_parts
from autotp.planner.plans import Plan
from autotp.runtime.context import Context
from autotp.runtime.parameters.access import full_copy
from autotp.runtime.parameters.whole_tensor import WholeTensor
from autotp.serving import scope


def plan_of_rank_0(outline: nn.Module, context: Context) -> Plan:
    """dp ranks have different batches, which might give different plans. Every rank must call this."""
    tp, text = context.mesh["tp"].size, ""
    if context.mesh.rank == 0:
        try:
            text = derive_plan(outline, tp, context.options.example_inputs, count_collectives=False).to_json()
        except UsageError as error:
            context.slow_paths.warn_once("first batch", f"only parts of the model are split, since {error}")
            text = plan_of_parts(outline, tp).to_json()
    return Plan.from_json(context.mesh.text_of_rank_0(text))


def as_example(args: Any, kwargs: Any) -> ExampleCall:
    """A copy, since forward may write to its arguments."""
    return ExampleCall(*copy.deepcopy(pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs))))


def take_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Empty an optimizer that has loaded state for the old layouts, and return that state whole, on the host."""
    with scope.together():
        state = pytree.tree_map_only(WholeTensor, lambda tensor: full_copy(tensor).cpu(), optimizer.state_dict())
    optimizer.state.clear()
    return state
