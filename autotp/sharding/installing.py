"""Make a model that holds only its shards run, train, copy and save as the whole one did."""

from __future__ import annotations

import functools
from collections import Counter

from torch import nn

from autotp.core import replicas
from autotp.huggingface import adapters
from autotp.huggingface.writing import replace_save_pretrained
from autotp.optim import hooks as optimizer_hooks
from autotp.planner.experts import find_experts
from autotp.runtime import out_of_memory
from autotp.runtime.calls import adopt_forward, intercept_calls
from autotp.runtime.clipping import make_stock_clipping_global
from autotp.runtime.context import Context
from autotp.runtime.data_attribute import watch_data_attribute
from autotp.runtime.experts.modules import HeldExperts
from autotp.runtime.generating import adapt_generation
from autotp.runtime.outside.scope import code_of_model
from autotp.runtime.regions import find_regions
from autotp.runtime.registration import watch_registrations
from autotp.runtime.shard_calls import watch_parameter
from autotp.runtime.weight_properties import read_weights_whole
from autotp.zero.building import make_coordinator, region_size_limit
from autotp.zero.offload.host import Host
from autotp.zero.weight import on_plain_shards

from . import copying, originals, resizing


def install(model: nn.Module, context: Context, host: Host | None) -> None:
    """Every parameter has its layout, and holds this rank's shard."""
    mesh, options = context.mesh, context.options
    zero = options.zero_settings
    attributes = {module: dict(vars(module)) for module in model.modules()}
    found = find_experts(model) if mesh.ep.size > 1 or mesh["cp"].size > 1 else {}
    experts = {module: HeldExperts(module, each, context) for module, each in found.items()}
    inside_experts = {inner: held for module, held in experts.items() for inner in module.modules()}
    regions = list(find_regions(model, region_size_limit(zero, mesh, host)))
    context.coordinator = make_coordinator(model, regions, options, mesh, host)
    context.own_code = code_of_model(model.modules())
    context.root = model
    context.blocks = max(Counter(map(type, regions)).values(), default=1)
    for parameter in model.parameters():
        context.attach(parameter)
        if mesh.size > 1 or context.coordinator:
            watch_parameter(parameter, context)
    if context.coordinator is None:
        context.after_backward = replicas.AfterBackward(model, mesh)
    for module in model.modules():
        context.attach(module)
        read_weights_whole(module, context, inside_experts.get(module))
        vars(module)["__deepcopy__"] = functools.partial(copying.deep_copy, module, install)
        if hasattr(type(module), "resize_token_embeddings"):
            vars(module)["resize_token_embeddings"] = functools.partial(resizing.resize, module, install)
    vars(model)["zero_grad"] = on_plain_shards(model.zero_grad)
    intercept_calls(model, regions, context, experts)
    replace_save_pretrained(model)
    adapters.adapt(model)
    adapt_generation(model, context)
    for module, before in attributes.items():
        originals.note_replaced(module, before)
        for forward in vars(module).pop(originals.WRAPPED_FORWARDS, ()):
            module.forward = forward
            adopt_forward(module)
    _change_torch(context)
    out_of_memory.watch(context)


def _change_torch(context: Context) -> None:
    make_stock_clipping_global()
    watch_registrations()
    optimizer_hooks.install()
    if context.mesh.size > 1 or context.coordinator:
        watch_data_attribute()
