"""What the modules and parameters of a parallel model were, before autotp was installed in them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.layout import is_packed, layout_of, mark_as_packed, own_shard
from autotp.core.model_copy import copy_structure
from autotp.optim.state import local_state
from autotp.passes import torch_internals as internals
from autotp.runtime.calls import wrapped_forwards
from autotp.runtime.context import context_of
from autotp.runtime.module_state import Forward, find_state, state_of
from autotp.runtime.parameters import whole_parameter

Install = Callable[..., None]  # the function of that name, whose module imports its users
Wrapped = dict[nn.Module, list[Forward]]
_OURS = "_autotp"


def note_replaced(module: nn.Module, before: dict[str, Any]) -> None:
    """Remember which methods autotp has set on a module, and those that stood there ``before``."""
    replaced = [name for name, value in vars(module).items() if name not in before or before[name] is not value]
    state_of(module).replaced = {name: before.get(name) for name in replaced}


def plain_class(module: nn.Module) -> type[nn.Module]:
    return vars(type(module)).get("_autotp_plain_class", type(module))


def plain_attributes(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, without autotp's own methods, notes and hooks."""
    attributes, state = dict(vars(module)), find_state(module)
    if state is None:
        return attributes
    for name, original in state.replaced.items():
        attributes.pop(name, None)
        if original is not None:
            attributes[name] = original
    our_hook = state.weights and state.weights.loading_hook
    for name, value in attributes.items():
        if value is internals.loading_hooks(module):
            attributes[name] = OrderedDict((key, hook) for key, hook in value.items() if key != our_hook)
    return attributes


def plain_copy(module: nn.Module, stand_in: Callable[[Tensor], Tensor]) -> nn.Module:
    return copy_structure(module, stand_in, plain_class, plain_attributes)


def at_whole_shapes(model: nn.Module) -> nn.Module:
    """A plain copy whose parameters have their whole shapes, and no values."""

    @functools.cache
    def stand_in(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor
        layout = layout_of(tensor)
        empty = torch.empty(layout.shape if layout else tensor.shape, dtype=tensor.dtype, device="meta")
        outline = nn.Parameter(empty, tensor.requires_grad)
        return mark_as_packed(outline) if is_packed(tensor) else outline

    return plain_copy(model, stand_in)


def parameter_attributes(parameter: Tensor) -> dict[str, Any]:
    ours = (_OURS, *whole_parameter.OF_A_WRAPPER) if own_shard(parameter) is not parameter else _OURS
    return {name: value for name, value in vars(parameter).items() if not name.startswith(ours)}


def uninstall(model: nn.Module) -> Wrapped:
    """Leave plain modules, and plain parameters that hold shards and know their layouts. Every rank must call this.

    It returns the forwards that were wrapped around the sharded ones, for the next installation.
    """
    for context in filter(None, dict.fromkeys(map(context_of, model.modules()))):
        for optimizer in context.optimizers:
            local_state(optimizer).settle()
        if context.coordinator:
            context.coordinator.finish_gradients()
        if context.after_backward:
            context.after_backward.remove()
    wrapped = {module: wrapped_forwards(module) for module in model.modules()}
    for module in wrapped:
        attributes = plain_attributes(module)
        module.__class__ = plain_class(module)
        vars(module).clear()
        vars(module).update(attributes)
    for parameter in model.parameters():
        layout, attributes = layout_of(parameter), parameter_attributes(parameter)
        attributes |= {name: value for name, value in vars(parameter).items() if name in whole_parameter.KEPT}
        whole_parameter.unwrap(parameter)
        vars(parameter).clear()
        vars(parameter).update(attributes)
        if layout:
            layout.attach(parameter)
    return wrapped
