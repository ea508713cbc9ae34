"""What there is to save of a model and of a process, found the same way for saving and for loading."""

from __future__ import annotations

import random
from collections.abc import Iterator
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import Layout, layout_of, own_shard
from autotp.core.mesh import Mesh, everyone
from autotp.passes import torch_internals as internals
from autotp.passes.placement import WHOLE
from autotp.runtime.context import find_context
from autotp.zero.loss_scale.scaling import Scaler


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without ``torch.compile``'s wrapper or the engine, whose prefixes are no part of the names."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(model).__name__}")
    inner = internals.module_under_compile(model)
    wrapped_name = getattr(type(inner), "_autotp_wraps", None)
    if wrapped_name:
        inner = inner.get_submodule(wrapped_name)
    return model if inner is model else unwrapped(inner)


def mesh_of(model: nn.Module) -> Mesh:
    """The model's mesh. For a model that was never sharded, each rank holds a replica."""
    context = find_context(model)
    return context.mesh if context else everyone()


def scaler_of(model: nn.Module) -> Scaler | None:
    context = find_context(model)
    return context.scaler if context else None


def layout_on(mesh: Mesh, tensor: Tensor) -> Layout:
    """A tensor's layout. One that has none, such as a buffer, is whole on every rank."""
    return layout_of(tensor) or Layout("", tuple(tensor.shape), WHOLE, mesh)


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    layout = layout_of(tensor)
    return layout.shape if layout else tuple(tensor.shape)


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters' shards and the persistent buffers, under every name that they have."""
    found: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        for name, tensor in [*internals.parameter_table(module).items(), *internals.buffer_table(module).items()]:
            if tensor is not None and name not in internals.unsaved_buffers(module):
                full_name = f"{prefix}.{name}" if prefix else name
                found[full_name] = own_shard(tensor)
    return found


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in named_tensors(model).items() if not isinstance(tensor, nn.Parameter)}


def names_by_first_name(tensors: dict[str, Tensor]) -> dict[str, list[str]]:
    """All the names of each tensor, under the first of them. A tied parameter has several."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(id(tensor), []).append(name)
    return {aliases[0]: aliases for aliases in names.values()}


def modules_with_extra_state(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for name, module in model.named_modules():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            yield name, module


def random_state() -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy.random.get_state()}
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    numpy.random.set_state(state["numpy"])
    if "cuda" in state and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
