"""Give values to a model that was built on the meta device, one tensor at a time.

A tensor is made whole, by the model's own initialisation and from a seed of its own, and a rank keeps its shard.
So the values are the same on every topology. torch's ``to_empty`` would need memory for the whole model.
"""

from __future__ import annotations

import copy
import functools

import torch
from torch import Tensor, nn

from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from .stored import Stored


def initial_values(model: nn.Module, seed: int) -> dict[str, Stored]:
    """How to make each parameter and buffer that is on the meta device."""
    twin = copy.deepcopy(model)
    sources = {}
    for number, (name, tensor) in enumerate([*model.named_parameters(), *model.named_buffers()]):
        if tensor.is_meta:
            make = functools.partial(_make, twin, name, seed + number)
            sources[name] = Stored.computed(tensor.shape, tensor.dtype, make)
    return sources


@torch.no_grad()
def _make(twin: nn.Module, name: str, seed: int) -> Tensor:
    """Make one tensor. The twin's others stay on the meta device, where initialising them does nothing."""
    *path, attribute = name.split(".")
    lineage = [twin.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]  # innermost first
    holder = lineage[0]
    empty = getattr(holder, attribute)
    marker = _marker_of_unset(empty)
    value = torch.full(empty.shape, marker, dtype=empty.dtype, device="cpu")
    if isinstance(empty, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(holder, attribute, value)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        _initialise(lineage)
    value = getattr(holder, attribute).detach()
    setattr(holder, attribute, empty)
    if value.is_meta or _is_partly_unset(value, marker):
        raise UsageError(
            f"{name} is on the meta device, and no reset_parameters or _init_weights of its modules gives it values"
        )
    return value


def _initialise(lineage: list[nn.Module]) -> None:
    """Initialise a module and then those around it, so that an outer one has the last word, as in a constructor."""
    for depth, module in enumerate(lineage):
        reset = internals.initialiser_of(module)
        if reset:
            reset()
        for outer in lineage[depth:]:
            if transformers_internals.is_model_class(type(outer)):
                transformers_internals.initialise_part(outer, module)
                break


def _marker_of_unset(tensor: Tensor) -> float:
    """A value that no initialisation gives. A mask has no such value, and starts as all true."""
    if tensor.is_floating_point():
        return torch.nan
    if tensor.dtype == torch.bool:
        return True
    return torch.iinfo(tensor.dtype).max


def _is_partly_unset(value: Tensor, marker: float) -> bool:
    if value.dtype == torch.bool:
        return False
    return bool((value.isnan() | (value == marker)).any())
