"""A copy of a model that can be run without a trace of it reaching the model itself."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from autotp.passes import torch_internals as internals


def copy_structure(
    model: nn.Module,
    stand_in: Callable[[Tensor], Tensor],
    class_of: Callable[[nn.Module], Any] = type,
    attributes_of: Callable[[nn.Module], dict[str, Any]] = vars,
) -> nn.Module:
    """Copy the modules, with ``stand_in(tensor)`` in place of each tensor.

    The copy has no hooks, so neither what forward stores on a module nor what hooks do reaches the model.
    """
    copies: dict[int, nn.Module] = {}

    def copy_value(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return copy_module(value)
        if type(value) in (dict, OrderedDict):
            return type(value)((key, copy_value(item)) for key, item in value.items())
        if type(value) is list:
            return [copy_value(item) for item in value]
        return stand_in(value) if isinstance(value, Tensor) else value

    def copy_module(module: nn.Module) -> nn.Module:
        if id(module) in copies:
            return copies[id(module)]
        copied = copies[id(module)] = object.__new__(class_of(module))
        for name, value in attributes_of(module).items():
            vars(copied)[name] = OrderedDict() if internals.is_hook_table(name) else copy_value(value)
        if type(module).forward is not nn.Module.forward:
            vars(copied).pop("forward", None)  # one that was set on the instance would run the model, not the copy
        config = vars(module).get("config")
        if hasattr(config, "to_dict"):
            vars(copied)["config"] = copy.copy(config)
        return copied

    return copy_module(model)
