"""``compile``, ``shard``, ``from_pretrained`` and ``topology``."""

from __future__ import annotations

import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any, Literal, TypeVar

import torch
from torch import nn

from autotp.checkpoint.initialising import initial_values
from autotp.checkpoint.stored import Stored
from autotp.core.errors import UsageError
from autotp.core.gpus import take_gpu
from autotp.core.mesh import Topology, arrange, everyone, local_device, shared_errors
from autotp.core.options import Offload, Precision, Zero, require_count
from autotp.huggingface.reading import open_model
from autotp.planner.choosing import choose_tp
from autotp.planner.example_inputs import Inputs
from autotp.planner.liger import refuse_later_patch
from autotp.planner.planning import derive_plan
from autotp.planner.plans import Plan
from autotp.runtime.context import Context, context_of, require_context
from autotp.runtime.graph_compiler import device_of
from autotp.runtime.kernels.routing import route_kernels
from autotp.sharding import lay_out, read_shards, shard_model
from autotp.zero.offload.host import Host

Model = TypeVar("Model", bound=nn.Module)


def shard(
    model: Model,
    tp: int | Literal["auto"] = 1,
    *,
    zero: int | Zero = 0,
    dtype: torch.dtype | Precision | None = None,
    offload: str | Offload | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    example_inputs: Inputs | None = None,
    inductor: bool | None = None,
    exact_rng: bool = False,
    sequence_parallel: bool = False,
    chunks: int | None = None,
    async_tp: bool | None = None,
    lazy_logits: bool = False,
) -> Model:
    """Like :func:`compile`, but the model runs op by op until it is given to ``torch.compile``."""
    return _shard(
        model,
        tp,
        None,
        zero=zero,
        dtype=dtype,
        offload=offload,
        plan=plan,
        example_inputs=example_inputs,
        inductor=inductor,
        exact_rng=exact_rng,
        sequence_parallel=sequence_parallel,
        chunks=chunks,
        async_tp=async_tp,
        lazy_logits=lazy_logits,
    )


def _shard(
    model: Model,
    tp: int | Literal["auto"],
    sources: Mapping[str, Stored] | None,
    zero: int | Zero = 0,
    dtype: torch.dtype | Precision | None = None,
    offload: str | Offload | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    example_inputs: Inputs | None = None,
    inductor: bool | None = None,
    exact_rng: bool = False,
    sequence_parallel: bool = False,
    chunks: int | None = None,
    async_tp: bool | None = None,
    lazy_logits: bool = False,
) -> Model:
    """``sources`` has the values of the tensors that are on the meta device."""
    with shared_errors():
        _require_shardable(model, sources or ())
        zero = zero if isinstance(zero, Zero) else Zero(zero)
        precision = dtype if isinstance(dtype, Precision) else Precision(dtype)
        offload = offload if offload is None or isinstance(offload, Offload) else Offload(offload)
        if chunks is not None:
            require_count("chunks", chunks)
        if offload and offload.parameters and zero.stage < 3:
            raise UsageError(f"parameters can be offloaded only at ZeRO stage 3, not {zero.stage}")
    options = {
        "tp": tp,
        **vars(zero),
        **vars(precision),
        "exact_rng": exact_rng,
        "sequence_parallel": sequence_parallel,
        "chunks": chunks,
        "async_tp": async_tp,
        "lazy_logits": lazy_logits,
    }
    everyone().require_same("an option", options | {"offload": offload and (offload.optimizer, offload.parameters)})
    everyone().require_same("the model", _describe(model))
    take_gpu(model, everyone())
    if tp == "auto":
        tp = choose_tp(model, zero.stage, precision.dtype, bool(offload), example_inputs)
    is_empty, device = any(p.is_meta for p in model.parameters()), device_of(list(model.parameters()))
    device = local_device() if is_empty or (offload and device.type == "cpu") else device
    mesh = arrange(tp, device)
    if is_empty and sources is None:
        sources = initial_values(model, int(mesh.exchange(str(int(torch.randint(2**62, (), device="cpu"))))[0]))
    with shared_errors():
        if plan is None:
            plan = derive_plan(model, tp, example_inputs, count_collectives=False)
        elif not isinstance(plan, Plan):
            plan = Plan.load(plan)
        plan.require_fit(model, tp)
        route_kernels()
        refuse_later_patch(model)
        layouts = lay_out(model, plan, mesh, zero)
        sizes = ([layouts[n].stride for n, p in model.named_parameters() if p.requires_grad == k] for k in (1, 0))
        host = Host(offload, device, *sizes) if offload else None
    mesh.require_same("the plan", {name: f"{plan[name].style} {plan[name].pieces or []}" for name in sorted(plan)})
    if sources:
        with shared_errors():
            read_shards(model, layouts, sources, device, host)
    context = Context(mesh, exact_rng, inductor, sequence_parallel, chunks, async_tp, lazy_logits)
    shard_model(model, layouts, context, zero, precision, host)
    return model


def compile(
    model: Model,
    tp: int | Literal["auto"] = 1,
    *,
    zero: int | Zero = 0,
    dtype: torch.dtype | Precision | None = None,
    offload: str | Offload | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    example_inputs: Inputs | None = None,
    inductor: bool | None = None,
    exact_rng: bool = False,
    sequence_parallel: bool = False,
    chunks: int | None = None,
    async_tp: bool | None = None,
    lazy_logits: bool = False,
) -> Model:
    """Plan, shard and compile ``model`` in place, and return it. Every rank must call this.

    A model on the meta device is initialised shard by shard.

    Args:
        tp: How many ranks share each layer. It must divide the world size; the quotient is dp.
            ``"auto"`` takes the one that the cost model expects to be fastest, among those that fit.
        zero: What to shard over dp: 1 optimizer state, 2 also gradients, 3 also weights. Or a :class:`Zero`.
        dtype: The compute type; parameters become float32 masters. Or a :class:`Precision`.
        offload: ``"cpu"`` keeps masters and optimizer state in host memory. Or an :class:`Offload`.
        plan: A plan, or the path of a saved one, in place of the derived plan.
        example_inputs: Arguments for one forward, as a tuple or a dict. Needed only if none can be derived.
        inductor: Whether to generate fused kernels. By default, wherever Inductor can run.
        exact_rng: Draw the same dropout masks at every tp, at the cost of each rank drawing whole masks.
        sequence_parallel: In training, run what lies between split products on a slice of the tokens.
        chunks: Into how many parts to cut a product, so that one part's collective runs behind the next part.
            1 leaves products whole. By default, long products on a GPU are halved.
        async_tp: With ``sequence_parallel``, use torch's fused products and collectives, which need symmetric memory.
        lazy_logits: Return logits uncomputed even without a loss, so that the script's own loss or log-probabilities
            are taken without them. Their first use is then a collective, which every tp rank must make.
    """
    _shard(
        model,
        tp,
        None,
        zero=zero,
        dtype=dtype,
        offload=offload,
        plan=plan,
        example_inputs=example_inputs,
        inductor=inductor,
        exact_rng=exact_rng,
        sequence_parallel=sequence_parallel,
        chunks=chunks,
        async_tp=async_tp,
        lazy_logits=lazy_logits,
    )
    require_context(model).compiled = True
    return model


def from_pretrained(
    name_or_path: str | os.PathLike[str], tp: int | Literal["auto"] = 1, *, model_class: Any = None, **options: Any
) -> Any:
    """Load and compile a transformers model. Each rank reads only its own shards. Every rank must call this.

    Args:
        model_class: A model class or an Auto class. By default, the class that the model was saved from.
        options: Those of :func:`compile`; others, such as ``num_labels`` or ``revision``, go to transformers.
            Without a ``dtype`` the weights keep the type in which they were saved.
    """
    ours = {key: options.pop(key) for key in inspect.signature(shard).parameters if key in options}
    with shared_errors():
        model, sources = open_model(
            name_or_path, model_class, torch.float32 if ours.get("dtype") else "auto", **options
        )
    if ours.get("dtype") == torch.float32:
        del ours["dtype"]  # there is nothing to cast
    return compile_from(model, tp, sources, **ours)


def compile_from(model: Model, tp: int | Literal["auto"], sources: Mapping[str, Stored], **options: Any) -> Model:
    """:func:`compile` for a model on the meta device, whose values ``sources`` has."""
    require_context(_shard(model, tp, sources, **options)).compiled = True
    return model


def topology(model: nn.Module) -> Topology:
    """Where this rank sits in the mesh of a compiled or sharded model."""
    return require_context(model).mesh.topology


def _describe(model: nn.Module) -> dict[str, Any]:
    config: dict[str, Any] = getattr(getattr(model, "config", None), "to_dict", dict)()
    return {
        name: f"{tuple(x.shape)} {x.dtype}" + ", trained" * x.requires_grad + ", without values" * x.is_meta
        for name, x in [*model.named_parameters(), *model.named_buffers()]
    } | {f"config.{key}": x for key, x in sorted(config.items()) if key[0] != "_" and isinstance(x, (int, float, dict))}


def _require_shardable(model: nn.Module, known: Collection[str]) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"autotp takes a torch.nn.Module, not {type(model).__name__}")
    if any(map(context_of, model.modules())):
        raise UsageError("this model, or a part of it, is already sharded")
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta and name not in known]
    if empty and not all(parameter.is_meta for parameter in model.parameters()):
        raise UsageError(f"{empty[0]} is on the meta device and has no values, while other parameters have")
