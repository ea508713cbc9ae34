"""Turn a model into one rank's part of it, in place.

A parameter keeps its name and holds this rank's shard. Inside forward, reading it gives a tensor of the whole shape,
so the model's own code runs unchanged.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from autotp.checkpoint.initialising import initial_values
from autotp.checkpoint.stored import Stored
from autotp.core import replicas
from autotp.core.errors import UsageError
from autotp.core.gpus import take_gpu
from autotp.core.layout import Layout, layout_of
from autotp.core.mesh import Mesh, arrange, everyone, local_device, shared_errors
from autotp.core.options import Options, Precision, Zero
from autotp.huggingface import adapters
from autotp.huggingface.writing import replace_save_pretrained
from autotp.optim import hooks as optimizer_hooks
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD, decode, encode
from autotp.planner.choosing import choose_tp, device_memory
from autotp.planner.liger import refuse_later_patch
from autotp.planner.planning import derive_plan
from autotp.planner.plans import Plan
from autotp.runtime.access import keep_state_dict_whole
from autotp.runtime.calls import in_forward, intercept_calls
from autotp.runtime.clipping import make_stock_clipping_global
from autotp.runtime.context import Context, context_of
from autotp.runtime.graph_compiler import device_of
from autotp.runtime.kernels.routing import route_kernels
from autotp.runtime.kv_cache import generate_in_step
from autotp.runtime.regions import find_regions
from autotp.runtime.split_tensor import wrap_weight
from autotp.zero.offload.cores import share_of_cores
from autotp.zero.offload.host import Host
from autotp.zero.offloaded_weight import OffloadedWeight
from autotp.zero.coordinator import Runtime
from autotp.zero.weight import Weight

# These take 16-bit activations with float32 weights, and not the reverse.
_NORMS = (nn.LayerNorm, nn.GroupNorm, internals.BatchOrInstanceNorm)


def shard_model(model: nn.Module, options: Options, sources: Mapping[str, Stored] | None = None) -> Context:
    """Every rank must call this. ``sources`` has the values of the tensors that are on the meta device."""
    with shared_errors():
        _require_shardable(model, sources or ())
    everyone().require_same("an option", options.shared_by_ranks())
    everyone().require_same("the model", _describe(model))
    take_gpu(model, everyone())
    tp = _choose_tp(model, options) if options.tp == "auto" else options.tp
    is_empty = any(parameter.is_meta for parameter in model.parameters())
    device = device_of(list(model.parameters()))
    if is_empty or (options.offload_settings and device.type == "cpu"):
        device = local_device()
    mesh = arrange(tp, device)
    if is_empty and sources is None:
        seeds = mesh.exchange(str(int(torch.randint(2**62, (), device="cpu"))))
        sources = initial_values(model, int(seeds[0]))
    with shared_errors():
        plan = _plan_for(model, tp, options)
        route_kernels()
        refuse_later_patch(model)
        layouts = _lay_out(model, plan, mesh, options.zero_settings)
        host = _make_host(model, layouts, options, device)
    mesh.require_same("the plan", {name: f"{plan[name].style} {plan[name].pieces or []}" for name in sorted(plan)})
    if sources:
        with shared_errors():
            read_shards(model, layouts, sources, device, host)
    context = Context(mesh, options)
    _install(model, layouts, context, options.zero_settings, options.precision, host)
    return context


def _require_shardable(model: nn.Module, known: Collection[str]) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"autotp takes a torch.nn.Module, not {type(model).__name__}")
    if any(map(context_of, model.modules())):
        raise UsageError("this model, or a part of it, is already sharded")
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta and name not in known]
    if empty and not all(parameter.is_meta for parameter in model.parameters()):
        raise UsageError(f"{empty[0]} is on the meta device and has no values, while other parameters have")


def _describe(model: nn.Module) -> dict[str, Any]:
    """What must be the same on every rank for their models to be one model."""
    description: dict[str, Any] = {}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        description[name] = f"{tuple(tensor.shape)} {tensor.dtype}"
        if tensor.requires_grad:
            description[name] += ", trained"
        if tensor.is_meta:
            description[name] += ", without values"
    config = getattr(model, "config", None)
    if config is not None and hasattr(config, "to_dict"):
        for key, value in sorted(config.to_dict().items()):
            if not key.startswith("_") and isinstance(value, (int, float, dict)):
                description[f"config.{key}"] = value
    return description


def _choose_tp(model: nn.Module, options: Options) -> int:
    mesh = everyone()
    if mesh.size == 1:
        return 1
    least_memory = min(map(int, mesh.exchange(str(device_memory()))))
    return choose_tp(model, options, mesh.size, least_memory)


def _plan_for(model: nn.Module, tp: int, options: Options) -> Plan:
    if options.plan is None:
        plan = derive_plan(model, tp, options.example_inputs, count_collectives=False)
    elif isinstance(options.plan, Plan):
        plan = options.plan
    else:
        plan = Plan.load(options.plan)
    plan.require_fit(model, tp)
    return plan


def _lay_out(model: nn.Module, plan: Plan, mesh: Mesh, zero: Zero) -> dict[str, Layout]:
    layouts = {}
    for name, parameter in model.named_parameters():
        shards = mesh["dp"].size if zero.stage and _is_differentiable(parameter) else 1
        is_vocabulary = plan[name].style == "vocabulary"
        layouts[name] = Layout(name, tuple(parameter.shape), plan[name].placement, mesh, shards, is_vocabulary)
    return layouts


def _make_host(model: nn.Module, layouts: Mapping[str, Layout], options: Options, device: torch.device) -> Host | None:
    if options.offload_settings is None:
        return None
    trained = [layouts[name].stride for name, parameter in model.named_parameters() if parameter.requires_grad]
    frozen = [layouts[name].stride for name, parameter in model.named_parameters() if not parameter.requires_grad]
    return Host(options.offload_settings, device, trained, frozen)


def read_shards(
    model: nn.Module,
    layouts: Mapping[str, Layout],
    sources: Mapping[str, Stored],
    device: torch.device,
    host: Host | None,
) -> None:
    """Give the tensors on the meta device this rank's values, and bring the others to the device."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    shown = sys.stderr.isatty() and next(iter(layouts.values())).mesh.rank == 0
    for name, tensor in track(tensors, "loading", console=Console(stderr=True), transient=True, disable=not shown):
        layout = layouts.get(name)
        if not tensor.is_meta:
            tensor.data = tensor.data if host else tensor.data.to(device)
            continue
        shape = layout.local_shape if layout else tensor.shape
        if host and layout:
            local = host.zeros(shape, tensor.dtype, host.offload.optimizer)
        else:
            local = torch.empty(shape, dtype=tensor.dtype, device=device)
        local = sources[name].read_into(local, layout)
        filled = nn.Parameter(local, tensor.requires_grad) if layout else local
        vars(filled).update(vars(tensor))
        torch.utils.swap_tensors(tensor, filled)
        if layout:
            layout.attach(tensor)


def _install(
    model: nn.Module,
    layouts: Mapping[str, Layout],
    context: Context,
    zero: Zero,
    precision: Precision,
    host: Host | None,
) -> None:
    mesh = context.mesh
    if host:
        with shared_errors():
            host.threads = share_of_cores(mesh)
    for buffer in model.buffers():
        mesh.take_from_first(buffer)
        if host:
            buffer.data = buffer.data.to(host.device)
    for name, parameter in model.named_parameters():
        layout, parameter.grad = layouts[name], None
        if layout_of(parameter) is not layout:  # it is still whole
            mesh.take_from_first(parameter)
            if layout.is_split:
                parameter.data = layout.local_of(parameter.data).clone(memory_format=torch.contiguous_format)
        if host and not _is_differentiable(parameter):
            parameter.data = parameter.data.to(host.device)
        layout.attach(parameter)
        vars(parameter)["_autotp_context"] = context
    releases = (zero.stage > 1 and mesh["dp"].size > 1) or (host and host.offload.parameters)
    regions = list(find_regions(model, zero.max_live_parameters if releases else None))
    if mesh["dp"].size > 1 or precision.dtype or host or not zero.ignore_unused_parameters:
        context.runtime = _make_runtime(model, regions, context, zero, precision, host)
    else:
        replicas.AfterBackward(model, mesh)
    for module in model.modules():
        vars(module)["_autotp_context"] = context
        _read_weights_whole(module, context)
    intercept_calls(model, regions, context)
    replace_save_pretrained(model)
    adapters.adapt(model)
    if mesh["dp"].size > 1 and zero.stage:
        generate_in_step(model)
    make_stock_clipping_global(model.parameters())
    optimizer_hooks.install()


def _is_differentiable(parameter: Tensor) -> bool:
    return parameter.is_floating_point() or parameter.is_complex()


def _make_runtime(
    model: nn.Module, regions: list[nn.Module], context: Context, zero: Zero, precision: Precision, host: Host | None
) -> Runtime:
    wide = {id(p) for module in model.modules() if isinstance(module, _NORMS) for p in module.parameters()}
    weights = {}
    for parameter in filter(_is_differentiable, model.parameters()):
        layout, dtype = layout_of(parameter), precision.dtype if parameter.is_floating_point() else None
        assert layout is not None
        arguments = parameter, layout, dtype and torch.float32 if id(parameter) in wide else dtype
        weights[id(parameter)] = OffloadedWeight(*arguments, host) if host else Weight(*arguments)
    units = (tuple(weights[id(p)] for p in region.parameters() if id(p) in weights) for region in regions)
    return Runtime(list(weights.values()), [unit for unit in units if unit], zero, precision, context.mesh, host)


def _read_weights_whole(module: nn.Module, context: Context) -> None:
    where, slots, runtime = {}, {}, context.runtime
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        layout = layout_of(parameter)
        if layout and layout.placement.cut:
            where[name] = encode(layout.placement, context.tp_group)
        if runtime and id(parameter) in runtime.weights:
            slots[name] = runtime.slots[runtime.weights[id(parameter)]]
    if where or slots:
        vars(module).update(_autotp_where=where, _autotp_slots=slots)
        module.__class__ = _with_weight_properties(type(module), tuple(where | slots))  # type: ignore[arg-type]
        keep_state_dict_whole(module)


@functools.cache
def _with_weight_properties(cls: type, names: tuple[str, ...]) -> type:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    return type(cls.__name__, (cls,), namespace | {name: _weight_property(name) for name in names})


def _weight_property(name: str) -> property:
    def read(module: Any) -> Tensor:
        traced = torch.compiler.is_dynamo_compiling()
        if not (internals.tracing_one_graph() if traced else in_forward() or internals.recomputing()):
            return internals.parameter_table(module)[name]
        piece = (
            module._autotp_slots[name].tensor
            if name in module._autotp_slots
            else internals.parameter_table(module)[name]
        )
        if piece is None:  # read from outside the region that it belongs to
            piece = _borrow(module, name)
        if name not in module._autotp_where:
            return piece
        where = module._autotp_where[name]
        return UNSHARD(piece, where) if traced else wrap_weight(piece, decode(where)[0], module._autotp_context)

    def read_or_fail(module: Any) -> Tensor:
        try:
            return read(module)
        except AttributeError as error:  # nn.Module would take it for a missing attribute, and hand out the bare shard
            raise RuntimeError(f"autotp could not read the weight {name}") from error

    return property(read_or_fail)


@torch.compiler.disable(reason="under zero=, dtype=, offload= or dp > 1, weights are handed to one region at a time")
def _borrow(module: Any, name: str) -> Tensor:
    runtime = module._autotp_context.runtime
    return runtime.borrow((runtime.weights[id(internals.parameter_table(module)[name])],))[0]
