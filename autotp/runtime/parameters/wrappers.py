"""Refuse torch's own ways of spreading a model over the ranks, around a parallel model or inside it."""

from __future__ import annotations

import functools
import sys

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from autotp.core import places
from autotp.core.errors import UsageError

_SHARDING_PACKAGES = {"torch.distributed.fsdp": "FSDP", "torch.distributed.tensor": "DTensor"}
_REMEDY = (
    "autotp itself averages gradients over the ranks that tp leaves, and zero= shards them. "
    "Leave it out; with Accelerate, call prepare() on an autotp.accelerator(...)"
)


@functools.lru_cache(maxsize=256)
def wrapping_tool(cls: type) -> str | None:
    """The name of the tool that a class of modules or parameters belongs to, if it is one that spreads a model."""
    if issubclass(cls, (DistributedDataParallel, DataParallel)):
        return cls.__name__
    return next(filter(None, (_tool_of(base.__module__) for base in cls.__mro__)), None)


def refuse_wrapped(model: nn.Module) -> None:
    """``fully_shard`` wraps nothing, but it changes the classes of the modules and parameters."""
    for cls in dict.fromkeys(map(type, [*model.modules(), *model.parameters()])):
        if tool := wrapping_tool(cls):
            raise refusal(tool)


def refusal(tool: str) -> UsageError:
    return UsageError(f"{tool} cannot be combined with autotp. {_REMEDY}. Seen at {places.users_line(sys._getframe())}")


def transform_refused() -> UsageError:
    return UsageError(
        "vmap, torch.func.grad and torch.jit.trace cannot run a parallel model. Use a batch or torch.autograd.grad, "
        f"or load its state_dict into a plain model. Seen at {places.users_line(sys._getframe())}"
    )


def _tool_of(module: str) -> str | None:
    return next((tool for package, tool in _SHARDING_PACKAGES.items() if module.startswith(package)), None)
