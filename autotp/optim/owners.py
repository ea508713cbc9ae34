"""Which rank owns each parameter of an optimizer that needs whole tensors, and so holds its state."""

from __future__ import annotations

import functools
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from autotp.core import agreement, values
from autotp.core.errors import UsageError
from autotp.core.layout import Layout, layout_of
from autotp.core.mesh import Mesh
from autotp.passes.torch_internals import pytree
from autotp.runtime.context import context_of
from autotp.runtime.outside import scope, warning
from autotp.runtime.outside.parts import part_of
from autotp.runtime.outside.scope import Sight
from autotp.runtime.outside.whole_tensor import WholeTensor, plain

State = dict[str, Any]
MADE_UNDER_WHOLE = "_autotp_made_under_whole"


def layout_in(parameter: Tensor) -> Layout:
    layout = layout_of(parameter)
    assert layout is not None
    return layout


def size_of(parameter: Tensor) -> int:
    return math.prod(layout_in(parameter).shape)


class OwnedState(defaultdict[Any, Any]):
    """Such an optimizer's ``state``. A parameter's entry is filled on its owner. Under ``autotp.whole``, all see it."""

    def __init__(self, state: dict[Any, Any], mesh: Mesh, owners: dict[Tensor, int] | None = None) -> None:
        super().__init__(dict, dict.items(state))
        self.mesh = mesh
        self.owners = owners or {}
        self.flags: dict[Tensor, State] = {}  # what each entry held, other than tensors, before the first step

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(dict.items(self))

    def __getitem__(self, key: Any) -> Any:
        return self._seen_by(sys._getframe(1), key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self._seen_by(sys._getframe(1), key) if key in self else default

    def items(self) -> Any:
        frame = sys._getframe(1)
        return [(key, self._seen_by(frame, key)) for key in self]

    def values(self) -> Any:
        frame = sys._getframe(1)
        return [self._seen_by(frame, key) for key in self]

    def _seen_by(self, frame: Any, key: Any) -> Any:
        context = context_of(key)
        sight = scope.sight_of(frame, context) if context and key in self.owners else Sight.SHARD
        if sight is Sight.WHOLE:
            return self.from_owner(key)
        if context and sight is Sight.WATCHED:
            warning.warn(context, f"the optimizer's state of {layout_in(key).name} is on rank {self.owners[key]} alone")
        return super().__getitem__(key)

    def is_mine(self, parameter: Tensor) -> bool:
        return self.owners.get(parameter) == self.mesh.rank

    def from_owner(self, parameter: Tensor) -> State:
        """The owner's own entry, and on other ranks a copy of it. Every rank must call this."""
        context = context_of(parameter)
        assert context is not None and self.mesh.world_host is not None
        scope.meet_once(context)
        owner, own = self.owners[parameter], super().__getitem__(parameter)
        tensors: list[Tensor] = []

        def describe(tensor: Tensor) -> str:
            tensors.append(tensor)
            return json.dumps([tensor.shape, values.encode(tensor.dtype, "", str), tensor.is_cpu])

        def make(description: str) -> Tensor:
            shape, dtype, is_cpu = json.loads(description)
            device = "cpu" if is_cpu else parameter.device
            tensors.append(torch.empty(shape, dtype=values.decode(dtype, make), device=device))
            return tensors[-1]

        encoded = values.encode(own if self.is_mine(parameter) else None, "the optimizer's state", describe)
        text = agreement.gather_json(encoded, self.mesh.world_host)[owner]
        state = own if self.is_mine(parameter) else values.decode(json.loads(text), make)
        for tensor in tensors:
            dist.broadcast(tensor.contiguous(), owner, self.mesh.world_host if tensor.is_cpu else None)
        return state

    def assign(self, parameters: Iterable[Tensor]) -> None:
        """Give each of these an owner: the largest first, to the rank that owns the fewest elements."""
        loads = [0] * self.mesh.size
        for parameter, owner in self.owners.items():
            loads[owner] += size_of(parameter)
        for parameter in sorted(parameters, key=size_of, reverse=True):
            owner = self.owners[parameter] = loads.index(min(loads))
            loads[owner] += size_of(parameter)


def owned_state(optimizer: Optimizer) -> OwnedState:
    """The optimizer's state, which becomes an ``OwnedState`` at the first call."""
    if not isinstance(optimizer.state, OwnedState):
        layouts = [layout_of(parameter) for group in optimizer.param_groups for parameter in group["params"]]
        optimizer.state = OwnedState(optimizer.state, next(filter(None, layouts)).mesh)
    return optimizer.state


def adopt(optimizer: Optimizer, parameters: list[Tensor]) -> None:
    """Give owners to those parameters that have none, and bring them what state there is. Every rank must call this."""
    state = owned_state(optimizer)
    new = [parameter for parameter in parameters if parameter not in state.owners]
    state.assign(new)
    for parameter in new:
        entry = state[parameter]
        whole, flags = {}, {}
        for key, value in entry.items():
            whole[key] = pytree.tree_map_only(Tensor, functools.partial(_whole_of, optimizer, parameter, key), value)
            if not pytree.tree_any_only(Tensor, lambda _: True, value):
                flags[key] = value
        state.flags[parameter] = flags
        state[parameter] = whole if state.is_mine(parameter) else {}


def _whole_of(optimizer: Optimizer, parameter: Tensor, key: str, value: Tensor) -> Tensor:
    """State that the optimizer has made before its first step, as it would have made it for the whole parameter."""
    layout = layout_in(parameter)
    if isinstance(value, WholeTensor):
        return plain(value)
    if not value.ndim or not layout.is_split or MADE_UNDER_WHOLE in vars(optimizer):
        return value
    if value.shape == parameter.shape and part_of(value):
        return layout.whole_from(value.detach()).contiguous()
    raise UsageError(
        f"{type(optimizer).__name__} has made its {key!r} for this rank's shard of {layout.name}, and needs whole "
        "tensors. Create the optimizer inside `with autotp.whole(model):`"
    )
