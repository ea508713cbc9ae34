"""Make a module's weights read as whole tensors inside forward, and as the parameters themselves outside it.

The module gets a subclass of its own class with a property for each weight, so the model's code runs unchanged.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from autotp.core.layout import ExpertLayout, layout_of, own_shard
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD, decode, encode
from autotp.runtime import devices
from autotp.runtime.context import Context, cannot_pickle, context_of, coordinator_of
from autotp.runtime.experts.modules import HeldExperts
from autotp.runtime.regions.arguments import pack, unpack
from autotp.runtime.running import running
from autotp.runtime.tensors.blank import Blank
from autotp.runtime.tensors.lent_memory import mark_as_weight
from autotp.runtime.tensors.split_tensor import wrap_weight

from .access import load_whole_tensors
from .weight_reads import WeightReads, weight_reads_of


def read_weights_whole(module: nn.Module, context: Context, experts: HeldExperts | None) -> WeightReads | None:
    """Give a property to each of the module's own parameters that has a shard or is lent by ZeRO.

    ``experts`` are those that the module is, or is a part of.
    """
    coordinator = context.coordinator
    if coordinator or context.mesh["tp"].size > 1:
        vars(module)["named_parameters"] = types.MethodType(_named_parameters, module)
    placements = {}
    shards = {}
    slots = {}
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        layout = layout_of(parameter)
        if own_shard(parameter) is not parameter:
            shards[name] = own_shard(parameter)
        if layout and layout.placement.cut and not (experts and experts.tp_parts > 1):
            placements[name] = encode(layout.placement, context.tp_group)
        if coordinator and (weight := coordinator.weight_of(parameter)):
            slots[name] = coordinator.lender.slot_of(weight)
        if name in placements or name in slots:
            shards[name] = own_shard(parameter)
    has_device = devices.needs_device(module, coordinator.host if coordinator else None)
    if not (shards or has_device):
        return None
    module.__class__ = _with_weight_properties(type(module), tuple(shards), has_device)  # type: ignore[arg-type]
    return WeightReads(shards, placements, slots, experts=experts, loading_hook=load_whole_tensors(module))


def _named_parameters(module: nn.Module, prefix: str = "", *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    """In a region that is being captured, each parameter is what its module's attribute gives."""
    if not (torch.compiler.is_dynamo_compiling() and internals.tracing_one_graph()):
        return type(module).named_parameters(module, prefix, *args, **kwargs)
    return _named_weights(module, prefix, type(module).named_parameters(module, "", *args, **kwargs))


def _named_weights(module: nn.Module, prefix: str, parameters: Any) -> Iterator[tuple[str, Tensor]]:
    for name, _ in parameters:
        found: Any = module
        for step in name.split("."):
            found = getattr(found, step)
        yield (f"{prefix}.{name}" if prefix else name), found


@functools.cache
def _with_weight_properties(cls: type, names: tuple[str, ...], has_device: bool) -> type:
    namespace = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "__doc__": cls.__doc__}
    properties = {name: _weight_property(name) for name in names}
    if has_device:
        properties["device"] = devices.device_property(cls)
    methods = {"__reduce_ex__": _refuse_pickle, "__copy__": _shallow_copy, "_autotp_plain_class": cls}
    return type(cls.__name__, (cls,), namespace | properties | methods)


def _refuse_pickle(module: nn.Module, protocol: int) -> NoReturn:
    raise cannot_pickle()


def _shallow_copy(module: nn.Module) -> nn.Module:
    copied = object.__new__(type(module))
    vars(copied).update(vars(module))
    return copied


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
        is_in_forward = running.in_forward or internals.recomputing()
    if not is_in_forward:
        return internals.parameter_table(module)[name]

    reads = module._autotp.weights
    if not is_traced and running.stage and name in reads.slots:
        return weight_in_forward(reads.shards[name])
    if reads.experts is not None and not reads.experts.is_readable:
        return _unreadable(reads.shards[name])
    if name in reads.stand_ins:
        weight, packed = reads.stand_ins[name]
        return unpack(packed, []) if is_traced else weight
    if name in reads.slots:
        piece = reads.slots[name].tensor
        if piece is None:  # it is read from outside the region that it belongs to
            piece = _borrow(module, name)
    else:
        piece = reads.shards[name]

    if not is_traced and name in reads.slots:
        _hand_to_uncompiled_code(piece, reads.shards[name])
    if name not in reads.placements:
        return piece
    encoded = reads.placements[name]
    if is_traced:
        return UNSHARD(piece, encoded)
    return wrap_weight(piece, decode(encoded)[0], module._autotp.context)


def _hand_to_uncompiled_code(copy: Tensor, parameter: Tensor) -> None:
    coordinator = coordinator_of(parameter)
    if coordinator and coordinator.rounded_gathers:
        coordinator.rounded_gathers.make_exact(copy)
    mark_as_weight(copy, parameter)


def call_with_weight(module: Any, name: str, weight: Tensor, call: Callable[[], Any]) -> Any:
    """Make a call during which a module's attribute gives ``weight``, which was computed from the module's own."""
    has_property = isinstance(getattr(type(module), name, None), property)
    table = module._autotp.weights.stand_ins if has_property else vars(module)
    before = table.get(name)
    table[name] = (weight, pack(weight)) if has_property else weight  # Dynamo cannot read a split tensor
    try:
        return call()
    finally:
        if before is None:
            del table[name]
        else:
            table[name] = before


def weight_in_forward(parameter: Tensor) -> Tensor:
    """What forward would get for a parameter's shard by reading its module's attribute."""
    context, layout = context_of(parameter), layout_of(parameter)
    assert context is not None and layout is not None
    if isinstance(layout, ExpertLayout):
        return _unreadable(parameter)
    piece = parameter
    if context.coordinator and (weight := context.coordinator.weight_of(parameter)):
        if running.stage:
            return running.stage.read_weight(parameter, weight.dtype, weight_in_forward)
        lent = context.coordinator.lender.slot_of(weight).tensor
        piece = context.coordinator.lender.borrow(weight) if lent is None else lent
        _hand_to_uncompiled_code(piece, parameter)
    return wrap_weight(piece, layout.placement, context) if layout.placement.cut else piece


@torch.compiler.disable(reason="under ep, the weights of experts can be read only in their own module")
def _unreadable(parameter: Tensor) -> Tensor:
    layout, context = layout_of(parameter), context_of(parameter)
    assert layout is not None and context is not None
    kind = torch.empty(0, dtype=context.options.precision.dtype or parameter.dtype, device=context.device)
    blank = internals.wrapper_tensor(Blank, layout.shape, layout.strides, 0, kind)
    blank.refusal = (
        "under ep a rank holds only some experts, so forward can read their weights only in their own module. "
        "Move that line out of forward"
    )
    return blank


def with_change(module: Any, name: str, changes: Sequence[Tensor]) -> Tensor:
    """A module's weight plus tensors of its whole shape. Of experts, it is this rank's."""
    reads = weight_reads_of(module)
    experts = reads.experts if reads else None
    if experts is None or experts.context.mesh.ep.size == 1:
        return sum(changes, getattr(module, name))
    with experts.reading():
        return sum(map(experts.own_part, changes), getattr(module, name))


@torch.compiler.disable(reason="under zero=, dtype=, offload= or dp > 1, weights are handed to one region at a time")
def _borrow(module: Any, name: str) -> Tensor:
    coordinator = module._autotp.context.coordinator
    weight = coordinator.weight_of(module._autotp.weights.shards[name])
    return coordinator.lender.borrow(weight)
