"""Turn a model into one rank's part of it, in place.

A parameter keeps its name and its whole shape, and holds only this rank's shard.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import pprint
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor, nn

from autotp.checkpoint.initialising import initial_values
from autotp.checkpoint.stored import Stored
from autotp.core import patches
from autotp.core.counting import count_groups_as_processes
from autotp.core.errors import UsageError
from autotp.core.gpus import take_gpu
from autotp.core.layout import ExpertLayout, Layout, keep_own_shard, layout_of
from autotp.core.mesh import Mesh, arrange, divided, everyone, local_device, shared_errors, sizes_in
from autotp.core.options import Options, Zero
from autotp.ops.kernels.routing import route_kernels
from autotp.ops.liger import refuse_later_patch
from autotp.ops.quantized import converting
from autotp.passes.placement import WHOLE
from autotp.planner.costs import expert_splits
from autotp.planner.costs.choosing import choose_options, device_memory
from autotp.planner.costs.pricing import Costs
from autotp.planner.example_inputs import CannotGuessInputs
from autotp.planner.experts import expert_weights
from autotp.planner.plan_cache import cached_plan
from autotp.planner.planning import derive_plan, optional_weights, plan_of_parts
from autotp.planner.plans import Entry, Plan
from autotp.runtime.context import Context, context_of
from autotp.runtime.parameters.wrappers import refuse_wrapped
from autotp.runtime.regions.flex import route_flex_attention
from autotp.runtime.regions.float8 import require_float8
from autotp.runtime.regions.graph_compiler import device_of
from autotp.serving import changes
from autotp.serving.desk import desk_for
from autotp.serving.history import UPDATES, begin_history
from autotp.zero.building import is_lent, make_host
from autotp.zero.offload.host import Host

from . import first_batch
from .adding import replace_lora_on_parameters, watch_peft
from .cutting import stages_as_before, stages_of_weights
from .installing import install
from .originals import at_whole_shapes, uninstall
from .stage_survey import uses_by_registration, uses_in_order


def shard_model(
    model: nn.Module, options: Options, sources: Mapping[str, Stored] | None = None, may_wait: bool = False
) -> Context:
    """Leave each rank its part of the model. Every rank must call this.

    ``sources`` has the values of the tensors that are on the meta device. With ``may_wait``, a model whose inputs
    cannot be guessed is planned from its first batch.
    """
    with shared_errors():
        patches.check_all("torch")
        replace_lora_on_parameters(model)
        _require_shardable(model, sources or ())
        converting.unwrap_for_fsdp(model)
        converting.convert(model)
    everyone().require_same("an option", options.shared_by_ranks())
    everyone().require_same("the model", _describe(model))
    take_gpu(model, everyone())
    may_have_adapters = sys.modules.get("peft") or (sources and importlib.util.find_spec("peft"))
    if may_have_adapters:
        watch_peft(shard_again)
    if options.tp == "auto":
        options = _chosen(model, options)
    tp = int(options.tp)
    is_empty = any(parameter.is_meta for parameter in model.parameters())
    device = device_of(list(model.parameters()))
    if is_empty or (options.offload_settings and device.type == "cpu"):
        device = local_device()
    zero = options.zero_settings
    mesh = divided(arrange(device, **sizes_in(options)), zero.group_size if zero.stage else None, options.ep)
    if is_empty and sources is None:
        seed = mesh.text_of_rank_0(str(int(torch.randint(2**62, (), device="cpu"))))
        sources = initial_values(model, int(seed))
    plan, waits = _agreed_plan(model, options, mesh, may_wait)
    stages, stages_wait = _agreed_stages(model, options, mesh, plan, may_wait)
    with shared_errors():
        if options.precision.float8:
            require_float8(device)
        route_flex_attention()
        route_kernels(model)
        refuse_later_patch(model)
        layouts = _lay_out(model, plan, stages, mesh, zero)
        host = make_host(model, layouts, options, device)
    if sources:
        with shared_errors():
            _read_shards(model, layouts, sources, device, host)
    if host:
        with shared_errors():
            host.take_share_of_cores(mesh)
    _keep_own_shards(model, layouts, mesh, host)
    count_groups_as_processes(tp, options.cp, options.pp, is_for_front_end=False)
    context = Context(mesh, options, plan_from_batch=_plan_from_batch if waits or stages_wait else None)
    context.history = begin_history(context, mesh, desk_for(everyone()))
    install(model, context, host)
    return context


def shard_again(model: nn.Module, context: Context, options: Options | None = None) -> None:
    """Plan and shard a parallel model anew, since it has gained parameters or is to have other options.

    ``model`` may be a wrapper around the one that was sharded. Every rank must call this.
    """
    _shard_again(model, context, options or context.options, _plan_again)


@torch.inference_mode(False)
@torch.enable_grad()
def _plan_from_batch(context: Context, args: Any, kwargs: Any) -> None:
    assert context.root is not None
    model = context.root
    options = dataclasses.replace(context.options, example_inputs=first_batch.as_example(args, kwargs))
    context.plan_from_batch, scale = None, context.scaler.state_dict()
    plan = _shard_again(model, context, options, first_batch.plan_of_rank_0)
    layouts = {name: layout_of(parameter) for name, parameter in model.named_parameters()}
    if context.optimizers and any(each and each.placement != plan[name].placement for name, each in layouts.items()):
        states = {optimizer: first_batch.take_state(optimizer) for optimizer in context.optimizers}
        context.optimizers.clear()
        _shard_again(model, context, options, lambda *_: plan)
        for optimizer, state in states.items():
            optimizer.load_state_dict(state)
    context.scaler.load_state_dict(scale)


def _plan_again(outline: nn.Module, context: Context) -> Plan:
    tp, options = context.mesh["tp"].size, context.options
    if context.plan_from_batch:
        return plan_of_parts(outline, tp)
    return _for_ep(derive_plan(outline, tp, options.example_inputs, count_collectives=False), outline, options)


def _shard_again(
    model: nn.Module, context: Context, options: Options, make_plan: Callable[[nn.Module, Context], Plan]
) -> Plan:
    with changes.changing(context.history, UPDATES, waits=True):
        mesh, old_host = context.mesh, context.coordinator.host if context.coordinator else None
        replace_lora_on_parameters(model)
        wrapped = uninstall(model)
        context.options = options
        outline = at_whole_shapes(model)
        everyone().require_same("the model", _describe(outline))
        with shared_errors():
            _require_values(model, ())
        with shared_errors():
            plan = make_plan(outline, context)
            if make_plan is first_batch.plan_of_rank_0 and options.pp > 1:
                uses_in_order(outline, options.example_inputs)  # for its refusals
            stages = stages_as_before(model) if options.pp > 1 else {}
            layouts = _lay_out(outline, plan, stages, mesh, options.zero_settings)
            if options.plan is not None or context.optimizers:  # the user's choices, and optimizer state, stay
                for name, parameter in model.named_parameters():
                    if old := layout_of(parameter):
                        layouts[name] = dataclasses.replace(old, name=name)
            host = make_host(model, layouts, options, old_host.device) if old_host else None
        if host:
            with shared_errors():
                host.take_share_of_cores(mesh)
        _keep_own_shards(model, layouts, mesh, host)
        install(model, context, host, wrapped)
    return plan


def _require_shardable(model: nn.Module, known: Collection[str]) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"autotp takes a torch.nn.Module, not {type(model).__name__}")
    if any(map(context_of, model.modules())):
        raise UsageError("this model, or a part of it, is already sharded")
    if everyone().size > 1:
        refuse_wrapped(model)
    _require_values(model, known)


def _require_values(model: nn.Module, known: Collection[str]) -> None:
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
                description[f"config.{key}"] = pprint.pformat(value, width=sys.maxsize)  # it sorts keys
    return description


def _chosen(model: nn.Module, options: Options) -> Options:
    mesh = everyone()
    if mesh.size == 1:
        return dataclasses.replace(options, tp=1)
    least_memory = min(map(int, mesh.exchange(str(device_memory()))))
    return choose_options(model, options, mesh.size, least_memory)


def _agreed_plan(
    model: nn.Module, options: Options, mesh: Mesh, may_wait: bool, trusts_cache: bool = True
) -> tuple[Plan, bool]:
    """The plan, and whether it only serves until the first batch. If the ranks differ, a cache may be stale."""
    with shared_errors():
        try:
            plan, waits = _plan_for(model, mesh["tp"].size, options, trusts_cache), False
        except CannotGuessInputs:
            if not may_wait:
                raise
            plan, waits = plan_of_parts(model, mesh["tp"].size), True
    try:
        mesh.require_same("the plan", {name: f"{plan[name].style} {plan[name].pieces or []}" for name in sorted(plan)})
    except UsageError:
        if not trusts_cache:
            raise
        return _agreed_plan(model, options, mesh, may_wait, trusts_cache=False)
    return plan, waits


def _agreed_stages(
    model: nn.Module, options: Options, mesh: Mesh, plan: Plan, may_wait: bool
) -> tuple[Mapping[str, tuple[int, ...]], bool]:
    """The stages of each parameter under pp, and whether the model can only be traced on its first batch."""
    if options.pp == 1:
        return {}, False
    with shared_errors():
        try:
            uses, waits = uses_in_order(model, options.example_inputs), False
        except CannotGuessInputs:
            if not may_wait:
                raise
            uses, waits = uses_by_registration(model), True
        stages = stages_of_weights(model, uses, options, plan.cuts)
    mesh.require_same("the stage of a weight", stages)
    return stages, waits


def _plan_for(model: nn.Module, tp: int, options: Options, trusts_cache: bool) -> Plan:
    if options.plan is None and options.inductor is False:
        plan = derive_plan(model, tp, options.example_inputs, count_collectives=False)
    elif options.plan is None:
        plan = cached_plan(model, tp, options.example_inputs, trusts_cache)
    elif isinstance(options.plan, Plan):
        plan = options.plan
    else:
        plan = Plan.load(options.plan)
    plan.require_fit(model, tp)
    return _for_ep(plan, model, options) if options.plan is None else plan


def _for_ep(plan: Plan, model: nn.Module, options: Options) -> Plan:
    if plan.tp == 1 or options.ep == 1 or not expert_weights(model):
        return plan
    return Costs(model, options.precision.dtype, options.example_inputs).for_ep(plan, options.ep)


def _lay_out(
    model: nn.Module, plan: Plan, stages: Mapping[str, tuple[int, ...]], mesh: Mesh, zero: Zero
) -> dict[str, Layout]:
    layouts = {}
    optional = optional_weights(model) if zero.stage == 3 and mesh["dp"].size > 1 else set()
    experts = _experts_to_divide(model, mesh)
    are_dealt = all(_is_dealt(plan[name], mesh) for name in experts)
    for name, parameter in model.named_parameters():
        shards = mesh.sharding.size if zero.stage and is_lent(parameter) else 1
        own_stages = stages.get(name, ()) if is_lent(parameter) else ()
        is_vocabulary = plan[name].style == "vocabulary"
        shape, placement = tuple(parameter.shape), plan[name].placement
        layouts[name] = Layout(name, shape, placement, mesh, shards, is_vocabulary, name in optional, own_stages)
        if name in experts:
            assert mesh.of_experts is not None
            shards = mesh.ep.size * (mesh.of_experts.sharding.size if zero.stage else 1)
            is_by_width = placement.cut is not None and placement.cut.disjoint and placement.dim > 0
            placement = placement if is_by_width or are_dealt else WHOLE
            layouts[name] = ExpertLayout(name, shape, placement, mesh, shards, stages=own_stages)
    return layouts


def _is_dealt(entry: Entry, mesh: Mesh) -> bool:
    count, tp = entry.shape[0], mesh["tp"].size
    return expert_splits.can_deal(count, tp, mesh.ep.size) and entry.placement == expert_splits.dealt(count, tp)


def _experts_to_divide(model: nn.Module, mesh: Mesh) -> Collection[str]:
    ep = mesh.ep.size
    if ep == 1:
        return ()
    weights = expert_weights(model)
    if not weights:
        raise UsageError(
            f"ep={ep} found no experts. They must be one module whose weights count them in their first dimension, "
            "called with rows and each row's experts and factors, or each expert's number of rows. Its forward must "
            "also run on a CPU, where autotp tries it. Or leave ep out"
        )
    for name, experts in weights.items():
        if experts.count < ep:
            raise UsageError(f"ep={ep} is more than the {experts.count} experts of {name}")
    return weights


def _read_shards(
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
        if tensor.is_meta:
            _fill(tensor, sources[name], layouts.get(name), device, host)
        elif not host:
            tensor.data = tensor.data.to(device)


def _fill(tensor: Tensor, source: Stored, layout: Layout | None, device: torch.device, host: Host | None) -> None:
    """Give a tensor on the meta device its values, and keep its identity. A buffer has no layout."""
    shape = layout.local_shape if layout else tensor.shape
    if host and layout:
        local = host.zeros(shape, tensor.dtype, host.offload.optimizer)
    else:
        local = torch.empty(shape, dtype=tensor.dtype, device=device)
    local = source.read_into(local, layout)
    filled = nn.Parameter(local, tensor.requires_grad) if layout else local
    vars(filled).update(vars(tensor))
    torch.utils.swap_tensors(tensor, filled)
    if layout:
        layout.attach(tensor)


def _keep_own_shards(model: nn.Module, layouts: Mapping[str, Layout], mesh: Mesh, host: Host | None) -> None:
    """Take the first rank's values for all that is still whole, and keep only this rank's shard of each parameter."""
    for buffer in model.buffers():
        mesh.take_from_first(buffer)
        if host:
            buffer.data = buffer.data.to(host.device)
    for name, parameter in model.named_parameters():
        layout = layouts[name]
        parameter.grad = None
        old = layout_of(parameter)
        is_whole = old is None or not old.matches(layout)
        if old and is_whole:
            parameter.data = old.whole_from(parameter.data).contiguous()
        if is_whole:
            mesh.take_from_first(parameter)
        if is_whole and layout.is_split:
            keep_own_shard(parameter, layout)
        if host and not is_lent(parameter):
            parameter.data = parameter.data.to(host.device)
        layout.attach(parameter)
