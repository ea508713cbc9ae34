"""``compile``, ``shard`` and ``topology``."""

from __future__ import annotations

import os
from typing import TypeVar

import torch
from torch import nn

from .context import Context, context_of, require_context
from .errors import UsageError
from .example_inputs import Inputs
from .graph_compiler import device_of
from .mesh import Topology, arrange, everyone, local_device, shared_errors
from .offload.host import Host
from .planning import derive_plan
from .plans import Plan
from .settings import Offload, Precision, Zero
from .sharding import lay_out, shard_model

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    tp: int = 1,
    *,
    zero: int | Zero = 0,
    dtype: torch.dtype | Precision | None = None,
    offload: str | Offload | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    example_inputs: Inputs | None = None,
    inductor: bool | None = None,
    exact_rng: bool = False,
) -> Model:
    """Like :func:`compile`, but the model runs op by op until it is given to ``torch.compile``."""
    with shared_errors():
        _require_shardable(model)
        zero = zero if isinstance(zero, Zero) else Zero(zero)
        precision = dtype if isinstance(dtype, Precision) else Precision(dtype)
        offload = offload if offload is None or isinstance(offload, Offload) else Offload(offload)
        if offload and offload.parameters and zero.stage < 3:
            raise UsageError(f"parameters can be offloaded only at ZeRO stage 3, not {zero.stage}")
    places = offload and (offload.optimizer, offload.parameters)
    everyone().require_same("tp or another option", repr((tp, zero, precision, places, exact_rng)))
    device = device_of(list(model.parameters()))
    device = local_device() if offload and device.type == "cpu" else device
    ranks = arrange(tp, device)
    tensors = [(name, x.shape, x.dtype) for name, x in [*model.named_parameters(), *model.named_buffers()]]
    ranks.require_same("the model", repr(tensors))
    with shared_errors():
        if plan is None:
            plan = derive_plan(model, tp, example_inputs, count_collectives=False)
        elif not isinstance(plan, Plan):
            plan = Plan.load(plan)
        plan.require_fit(model, tp)
        layouts = lay_out(model, plan, ranks, zero)
        sizes = ([layouts[n].stride for n, p in model.named_parameters() if p.requires_grad == k] for k in (1, 0))
        host = Host(offload, device, *sizes) if offload else None
    ranks.require_same("the plan", repr([plan[name].placement for name in sorted(plan)]))
    shard_model(model, layouts, Context(ranks, exact_rng, inductor), zero, precision, host)
    return model


def compile(
    model: Model,
    tp: int = 1,
    *,
    zero: int | Zero = 0,
    dtype: torch.dtype | Precision | None = None,
    offload: str | Offload | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    example_inputs: Inputs | None = None,
    inductor: bool | None = None,
    exact_rng: bool = False,
) -> Model:
    """Plan, shard and compile ``model`` in place, and return it. Every rank must call this.

    Args:
        tp: How many ranks share each layer. It must divide the world size; the quotient is dp.
        zero: What to shard over dp: 1 optimizer state, 2 also gradients, 3 also weights. Or a :class:`Zero`.
        dtype: The compute type; parameters become float32 masters. Or a :class:`Precision`.
        offload: ``"cpu"`` keeps masters and optimizer state in host memory. Or an :class:`Offload`.
        plan: A plan, or the path of a saved one, in place of the derived plan.
        example_inputs: Arguments for one forward, as a tuple or a dict. Needed only if none can be derived.
        inductor: Whether to generate fused kernels. By default, wherever Inductor can run.
        exact_rng: Draw the same dropout masks at every tp, at the cost of each rank drawing whole masks.
    """
    shard(
        model,
        tp,
        zero=zero,
        dtype=dtype,
        offload=offload,
        plan=plan,
        example_inputs=example_inputs,
        inductor=inductor,
        exact_rng=exact_rng,
    )
    require_context(model).compiled = True
    return model


def topology(model: nn.Module) -> Topology:
    """Where this rank sits in the mesh of a compiled or sharded model."""
    return require_context(model).ranks.topology


def _require_shardable(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"autotp takes a torch.nn.Module, not {type(model).__name__}")
    if any(map(context_of, model.modules())):
        raise UsageError("this model, or a part of it, is already sharded")
    if empty := [name for name, parameter in model.named_parameters() if parameter.is_meta]:
        raise UsageError(f"{empty[0]} is on the meta device and has no values. Load or initialise the weights first")
