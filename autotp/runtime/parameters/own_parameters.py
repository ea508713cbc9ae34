"""The parameters that a module had when it was sharded, and the refusal of others in their place."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of, own_shard
from autotp.core.places import users_line
from autotp.core.replicas import dense_gradient
from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context
from autotp.serving.memory import Memory

from .weight_reads import weight_reads_of
from .whole_tensor import WholeTensor
from .wrappers import refuse_wrapped


@dataclass
class OwnParameters:
    """Those of a module and of the modules in it. Each comes with its module, that one's table, and its name there."""

    places: list[tuple[nn.Module, dict[str, Any], str, Tensor]] = field(default_factory=list)

    @staticmethod
    def of(module: nn.Module) -> OwnParameters:
        places = []
        for inner in module.modules():
            table = internals.parameter_table(inner)
            places += [(inner, table, name, parameter) for name, parameter in table.items() if parameter is not None]
        return OwnParameters(places)

    def require_unchanged(self, context: Context) -> None:
        """``functional_call`` and FSDP write to the tables, past the hooks that see an assignment."""
        while context.replaced:
            shards, name, parameter = context.replaced.pop()
            shards[name] = own_shard(parameter)
        for module, table, name, parameter in self.places:
            other = table.get(name)
            if other is parameter:
                continue
            if not can_replace(parameter, other, context):
                refuse_wrapped(context.root or module)
                layout = layout_of(parameter)
                raise replacement_refused(f"replacing {layout.name if layout else name}, as functional_call does,")
            if (reads := weight_reads_of(module)) and name in reads.shards:
                is_computed = isinstance(other, WholeTensor) and own_shard(other) is other
                reads.shards[name] = _AsShard.apply(other) if is_computed else own_shard(other)
                context.replaced.append((reads.shards, name, parameter))


class _AsShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: WholeTensor) -> Tensor:
        ctx.layout, ctx.context = tensor.memory.layout, tensor.memory.context
        return tensor.memory.local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return WholeTensor.of(Memory(dense_gradient(grad).contiguous(), ctx.layout, ctx.context))


def can_replace(parameter: Tensor, other: Tensor | None, context: Context) -> bool:
    """Whether forward is right with another tensor in a parameter's place. ZeRO would go on lending the old one."""
    layout = layout_of(parameter)
    if context.coordinator or layout is None:
        return False
    if isinstance(other, WholeTensor):
        return isinstance(parameter, WholeTensor) and other.lines_up_with(parameter.memory)
    return not layout.is_split and (other is None or internals.has_own_memory(other))


def replacement_refused(what: str) -> UsageError:
    return UsageError(
        f"{what} is not possible in a parallel model. Tie, prune or replace weights before autotp.compile, or write "
        f"new values into them. Seen at {users_line(sys._getframe())}"
    )
