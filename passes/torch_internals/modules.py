"""The tables inside an ``nn.Module``: its parameters, buffers and hooks."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Callable, Collection
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase as BatchOrInstanceNorm

from .versions import require

__all__ = [
    "MODULE_CALLING_CODE",
    "BatchOrInstanceNorm",
    "buffer_table",
    "forward_pre_hooks",
    "has_forward_hooks",
    "in_module_hook",
    "initialiser_of",
    "is_hook_table",
    "is_right_on_shards",
    "parameter_table",
    "state_dict_hooks",
    "unsaved_buffers",
]

require(nn.Module(), "_parameters _buffers _non_persistent_buffers_set _forward_pre_hooks _forward_hooks")
require(nn.Module(), "_call_impl _apply _save_to_state_dict _load_from_state_dict")
require(nn.Module(), "_state_dict_hooks _load_state_dict_pre_hooks")

MODULE_CALLING_CODE = (nn.Module._call_impl.__code__, nn.Module.apply.__code__)
_RIGHT_METHODS = (nn.Module._apply, nn.Module._save_to_state_dict, nn.Module._load_from_state_dict, nn.Module.zero_grad)
_RIGHT_MODULES = ("torch.optim.", "torch.nn.utils.clip_grad", "torch.amp.", "torch.cuda.amp.")
_COMPILER_MODULES = ("torch._dynamo", "torch._inductor", "torch._subclasses", "torch.fx")


def is_right_on_shards(module: str, code: CodeType) -> bool:
    """Whether this is code of torch's that must get a parameter's shard as it is. ``module`` is where it stands."""
    if module == "torch.optim.swa_utils":  # it makes a script's own calls
        return False
    is_right_method = any(code is method.__code__ for method in _RIGHT_METHODS)
    return is_right_method or module.startswith(_RIGHT_MODULES + _COMPILER_MODULES)


def state_dict_hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    """The hooks that run after the module has filled a ``state_dict``, and those before it loads one."""
    return module._state_dict_hooks, module._load_state_dict_pre_hooks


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
