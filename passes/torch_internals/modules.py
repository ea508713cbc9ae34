"""The tables inside an ``nn.Module``: its parameters, buffers and hooks."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.nn.modules.batchnorm import _NormBase as BatchOrInstanceNorm

from .versions import require

require(nn.Module(), "_parameters _buffers _non_persistent_buffers_set _forward_pre_hooks _forward_hooks")
require(nn.Module(), "_load_state_dict_pre_hooks")
require(all_modules, "_global_forward_pre_hooks _global_forward_hooks")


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


def forward_hook_tables(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    """The dicts of the hooks that run around these modules' forwards, those for all modules included."""
    tables = [table for module in modules for table in (module._forward_pre_hooks, module._forward_hooks) if table]
    return [*tables, all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks]


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_hook_table(attribute: str) -> bool:
    """Whether an attribute of a module is one of the dicts in which torch keeps its hooks."""
    return attribute.startswith("_") and attribute.endswith("_hooks")


def initialiser_of(module: nn.Module) -> Callable[[], None] | None:
    """The method with which a layer fills its own parameters. ``MultiheadAttention`` keeps it private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
