"""The tables inside an ``nn.Module``: its parameters, buffers and hooks."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase as BatchOrInstanceNorm

from .versions import require

__all__ = [
    "BatchOrInstanceNorm",
    "buffer_table",
    "forward_pre_hooks",
    "has_forward_hooks",
    "in_module_hook",
    "initialiser_of",
    "is_hook_table",
    "loading_hooks",
    "parameter_table",
    "unsaved_buffers",
]

require(nn.Module(), "_parameters _buffers _non_persistent_buffers_set _forward_pre_hooks _forward_hooks")
require(nn.Module(), "_load_state_dict_pre_hooks")


def loading_hooks(module: nn.Module) -> dict[int, Any]:
    """The hooks that run before the module loads a ``state_dict``."""
    return module._load_state_dict_pre_hooks


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters. Reading or writing here goes past properties and hooks."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers, as the dict that it keeps them in."""
    return module._buffers


def unsaved_buffers(module: nn.Module) -> Collection[str]:
    """The names of the module's own buffers that ``state_dict`` leaves out."""
    return module._non_persistent_buffers_set


def forward_pre_hooks(module: nn.Module) -> Collection[Callable[..., Any]]:
    return module._forward_pre_hooks.values()


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_hook_table(attribute: str) -> bool:
    """Whether an attribute of a module is one of the dicts in which torch keeps its hooks."""
    return attribute.startswith("_") and attribute.endswith("_hooks")


def initialiser_of(module: nn.Module) -> Callable[[], None] | None:
    """The method with which a layer fills its own parameters. ``MultiheadAttention`` keeps it private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def in_module_hook() -> bool:
    """Whether the innermost module call on the stack is running one of its hooks, and not its forward.

    torch keeps no record of that, and calls both from one function, so only that function's current line tells.
    """
    for frame, line_number in traceback.walk_stack(None):
        if frame.f_code.co_filename == torch.nn.modules.module.__file__:
            return "hook(" in linecache.getline(frame.f_code.co_filename, line_number)
    return False
