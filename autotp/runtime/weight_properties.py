"""Make a module's weights read as whole tensors inside forward, and as the parameters themselves outside it.

The module gets a subclass of its own class with a property for each weight, so the model's code runs unchanged.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.layout import layout_of
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD, decode, encode

from .access import keep_state_dict_whole
from .calls import in_forward
from .context import Context
from .split_tensor import wrap_weight


def read_weights_whole(module: nn.Module, context: Context) -> None:
    """Give a property to each of the module's own parameters that is cut over tp or lent by ZeRO."""
    coordinator = context.coordinator
    placements = {}
    slots = {}
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        layout = layout_of(parameter)
        if layout and layout.placement.cut:
            placements[name] = encode(layout.placement, context.tp_group)
        if coordinator and (weight := coordinator.weight_of(parameter)):
            slots[name] = coordinator.lender.slot_of(weight)
    if not placements and not slots:
        return
    vars(module).update(_autotp_placements=placements, _autotp_slots=slots)
    module.__class__ = _with_weight_properties(type(module), tuple(placements | slots))  # type: ignore[arg-type]
    keep_state_dict_whole(module)


@functools.cache
def _with_weight_properties(cls: type, names: tuple[str, ...]) -> type:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    properties = {name: _weight_property(name) for name in names}
    return type(cls.__name__, (cls,), namespace | properties)


def _weight_property(name: str) -> property:
    def read(module: Any) -> Tensor:
        try:
            return _read_weight(module, name)
        except AttributeError as error:  # nn.Module would take it for a missing attribute, and hand out the bare shard
            raise RuntimeError(f"autotp could not read the weight {name}") from error

    return property(read)


def _read_weight(module: Any, name: str) -> Tensor:
    """Dynamo traces this function when it compiles a region."""
    is_traced = torch.compiler.is_dynamo_compiling()
    if is_traced:  # noqa: SIM108
        is_in_forward = internals.tracing_one_graph()
    else:
        is_in_forward = in_forward() or internals.recomputing()
    if not is_in_forward:
        return internals.parameter_table(module)[name]

    if name in module._autotp_slots:
        piece = module._autotp_slots[name].tensor
    else:
        piece = internals.parameter_table(module)[name]
    if piece is None:  # it is read from outside the region that it belongs to
        piece = _borrow(module, name)

    if name not in module._autotp_placements:
        return piece
    encoded = module._autotp_placements[name]
    if is_traced:
        return UNSHARD(piece, encoded)
    return wrap_weight(piece, decode(encoded)[0], module._autotp_context)


@torch.compiler.disable(reason="under zero=, dtype=, offload= or dp > 1, weights are handed to one region at a time")
def _borrow(module: Any, name: str) -> Tensor:
    coordinator = module._autotp_context.coordinator
    weight = coordinator.weight_of(internals.parameter_table(module)[name])
    return coordinator.lender.borrow(weight)
