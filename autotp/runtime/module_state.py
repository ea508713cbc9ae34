"""What autotp keeps on each module of a sharded model, under the one attribute ``_autotp``."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from autotp.zero.weight import Unit

from .context import Context
from .experts.modules import HeldExperts
from .loss.heads import HeadLayer
from .parameters.own_parameters import OwnParameters
from .parameters.weight_reads import WeightReads
from .regions.region import Region

Forward = Callable[..., Any]


@dataclass(eq=False)
class ModuleState:
    context: Context
    regions: dict[Hashable, Region]  # of the whole model, by kind
    is_root: bool
    own_forward: Forward | None  # a forward that was set on the instance
    has_config: bool
    modules: tuple[nn.Module, ...]  # it and those inside it
    parameters: OwnParameters
    weights: WeightReads | None = None
    head: HeadLayer | None = None
    region: Region | None = None
    experts: HeldExperts | None = None  # under ep or cp, if the module holds a stack of them
    takes_tokens: bool = False  # under cp, whether its first argument is given to it striped
    routes_rows: bool = False  # it holds experts, and can be given the computed tokens alone
    unit: Unit = ()  # the weights that ZeRO lends to each call
    cache_layer: int | None = None  # the one layer of a key-value cache that it was seen to update
    outermost: bool = False  # its last call came from outside the model
    adopted: list[Forward] = field(default_factory=list)  # forwards that were wrapped around the sharded one
    replaced: dict[str, Any] = field(default_factory=dict)  # the attributes that autotp has set, with what they were


def attach_states(model: nn.Module, context: Context) -> None:
    regions: dict[Hashable, Region] = {}
    for module in model.modules():
        own_forward, has_config = vars(module).get("forward"), hasattr(module, "config")
        inside, parameters = tuple(module.modules()), OwnParameters.of(module)
        state = ModuleState(context, regions, module is model, own_forward, has_config, inside, parameters)
        state.head = HeadLayer.of(module)
        vars(module)["_autotp"] = state


def state_of(module: nn.Module) -> ModuleState:
    return vars(module)["_autotp"]


def find_state(module: nn.Module) -> ModuleState | None:
    return vars(module).get("_autotp")
