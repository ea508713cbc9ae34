"""What there is to save of a model and of a process, found the same way for saving and for loading."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.mesh import Mesh, everyone
from autotp.passes import torch_internals as internals
from autotp.runtime.context import find_context
from autotp.zero.scaling import Scaler


def unwrapped(model: nn.Module) -> nn.Module:
    """Without ``torch.compile``'s wrapper or the engine, whose prefixes are no part of the names."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(model).__name__}")
    inner = internals.module_under_compile(model)
    if wrapped := getattr(type(inner), "_autotp_wraps", None):
        inner = inner.get_submodule(wrapped)
    return model if inner is model else unwrapped(inner)


def mesh_of(model: nn.Module) -> Mesh:
    context = find_context(model)
    return context.mesh if context else everyone()


def scaler_of(model: nn.Module) -> Scaler | None:
    context = find_context(model)
    return context.runtime.scaler if context and context.runtime else None


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, under every name that they have."""
    found: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in [*internals.parameter_table(module).items(), *internals.buffer_table(module).items()]:
            if tensor is not None and name not in internals.unsaved_buffers(module):
                found[f"{prefix}.{name}" if prefix else name] = tensor
    return found


def with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((n, m) for n, m in model.named_modules() if type(m).get_extra_state is not nn.Module.get_extra_state)


def group_names(optimizer: Optimizer, model: nn.Module) -> list[dict[str, Tensor]]:
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    for number, group in enumerate(optimizer.param_groups):
        if any(id(parameter) not in names for parameter in group["params"]):
            raise UsageError(f"the optimizer's group {number} has a parameter that is not in the model")
    return [{names[id(parameter)]: parameter for parameter in group["params"]} for group in optimizer.param_groups]


def random_state() -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy.random.get_state()}
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
