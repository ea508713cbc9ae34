"""Make a model that holds only its shards run, train, copy and save as the whole one did."""

from __future__ import annotations

import functools
import types
from collections import Counter

import torch
from torch import nn

from autotp.core import replicas
from autotp.core.layout import own_shard
from autotp.huggingface import adapters
from autotp.huggingface.writing import replace_save_pretrained
from autotp.optim import hooks as optimizer_hooks
from autotp.planner.experts import find_experts
from autotp.runtime import out_of_memory
from autotp.runtime.calls import adopt_forward, intercept_calls
from autotp.runtime.compact.choosing import Compactor
from autotp.runtime.context import Context
from autotp.runtime.experts.modules import HeldExperts
from autotp.runtime.generation.generating import adapt_generation
from autotp.runtime.module_state import attach_states, state_of
from autotp.runtime.parameters import whole_parameter
from autotp.runtime.parameters.backward import Backward
from autotp.runtime.parameters.clipping import keep_stock_clipping_on_the_device
from autotp.runtime.parameters.data_attribute import watch_data_attribute
from autotp.runtime.parameters.gradients import zero_gradients
from autotp.runtime.parameters.registration import watch_registrations
from autotp.runtime.parameters.weight_properties import read_weights_whole
from autotp.runtime.pipeline.calls import Pipeline
from autotp.runtime.regions.float8 import warn_if_none_is_large_enough
from autotp.runtime.regions.graph_compiler import device_of
from autotp.runtime.regions.region import find_regions
from autotp.zero.building import make_coordinator, needs_coordinator, region_size_limit
from autotp.zero.offload.host import Host

from . import copying, originals, resizing
from .row_mixing import survey_rows
from .stage_survey import layers_of


def install(model: nn.Module, context: Context, host: Host | None, wrapped: originals.Wrapped | None = None) -> None:
    """Every parameter has its layout, and holds this rank's shard."""
    mesh, options = context.mesh, context.options
    zero = options.zero_settings
    attributes = {module: dict(vars(module)) for module in model.modules()}
    found = find_experts(model) if mesh.ep.size > 1 or mesh["cp"].size > 1 else {}
    experts = {module: HeldExperts(module, each, context) for module, each in found.items()}
    inside_experts = {inner: held for module, held in experts.items() for inner in module.modules()}
    regions = list(find_regions(model, region_size_limit(zero, mesh, host)))
    _wrap_parameters(model, regions, context, host)
    if options.precision.float8:
        warn_if_none_is_large_enough(model, context)
    context.root = model
    context.compactor = Compactor(context, originals.plain_copy, regions)
    context.blocks = max(Counter(map(type, regions)).values(), default=1)
    if context.coordinator is None:
        context.after_backward = replicas.AfterBackward(model, mesh)
    attach_states(model, context)
    for module in model.modules():
        state_of(module).weights = read_weights_whole(module, context, inside_experts.get(module))
        vars(module)["__deepcopy__"] = functools.partial(copying.deep_copy, module, install)
        if hasattr(type(module), "resize_token_embeddings"):
            vars(module)["resize_token_embeddings"] = functools.partial(resizing.resize, module, install)
    if type(model).zero_grad is nn.Module.zero_grad:
        vars(model)["zero_grad"] = types.MethodType(_zero_grad, model)
    if mesh["pp"].size > 1:
        survey = functools.partial(survey_rows, dtype=context.options.precision.dtype)
        context.pipeline = Pipeline(context, model, list(layers_of(model).values()), survey)
    intercept_calls(model, regions, experts)
    replace_save_pretrained(model)
    adapters.adapt(model, originals.plain_copy)
    adapt_generation(model, context)
    for module, before in attributes.items():
        originals.note_replaced(module, before)
        for forward in (wrapped or {}).get(module, ()):
            module.forward = forward
            adopt_forward(module)
    _change_torch(context)
    out_of_memory.watch(context)


def _wrap_parameters(model: nn.Module, regions: list[nn.Module], context: Context, host: Host | None) -> None:
    """On one rank without ZeRO, forward uses the parameters themselves, and they stay as they are."""
    mesh, options = context.mesh, context.options
    has_shards = mesh.size > 1 or needs_coordinator(options, mesh, host)
    torch.clear_autocast_cache()  # it refers to weights in a way that keeps them from being swapped
    for parameter in model.parameters():
        if has_shards:
            whole_parameter.split_off_shard(parameter)
        context.attach(parameter)
        context.attach(own_shard(parameter))
    context.coordinator = make_coordinator(model, regions, options, mesh, host)
    if has_shards:
        context.backward = context.backward or Backward(context)
        context.history.device = host.device if host else device_of(list(model.parameters()))
        for parameter in model.parameters():
            if own_shard(parameter) is not parameter:
                whole_parameter.wrap(parameter, context)


def _zero_grad(model: nn.Module, set_to_none: bool = True) -> None:
    zero_gradients(model.parameters(), set_to_none)


def _change_torch(context: Context) -> None:
    keep_stock_clipping_on_the_device()
    watch_registrations()
    optimizer_hooks.install()
    if context.mesh.size > 1 or context.coordinator:
        watch_data_attribute()
