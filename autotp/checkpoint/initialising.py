"""Give values to a model that was built on the meta device, one tensor at a time.

A tensor is made whole, by the model's own initialisation and from a seed of its own, and a rank keeps its shard.
So the values are the same on every topology.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core import transformers_internals
from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from .stored import Stored


def initial_values(model: nn.Module, seed: int) -> dict[str, Stored]:
    """How to make each parameter and buffer that is on the meta device."""
    twin = copy.deepcopy(model)
    return {
        name: Stored.computed(x.shape, x.dtype, functools.partial(_make, twin, name, seed + number))
        for number, (name, x) in enumerate([*model.named_parameters(), *model.named_buffers()])
        if x.is_meta
    }


@torch.no_grad()
def _make(twin: nn.Module, name: str, seed: int) -> Tensor:
    """The twin's other tensors are on the meta device, where initialising them does nothing."""
    *path, key = name.split(".")
    lineage: list[Any] = [twin.get_submodule(".".join(path[:depth])) for depth in range(len(path), -1, -1)]
    empty = getattr(lineage[0], key)
    unset = (
        torch.nan if empty.is_floating_point() else True if empty.dtype == torch.bool else torch.iinfo(empty.dtype).max
    )
    value = torch.full(empty.shape, unset, dtype=empty.dtype, device="cpu")
    setattr(lineage[0], key, nn.Parameter(value, False) if isinstance(empty, nn.Parameter) else value)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        for depth, module in enumerate(lineage):  # an outer module has the last word, as when the model is built
            owner = next(
                (outer for outer in lineage[depth:] if transformers_internals.is_model_class(type(outer))), None
            )
            if reset := internals.initialiser_of(module):
                reset()
            if owner is not None:
                transformers_internals.initialise_part(owner, module)
    value = getattr(lineage[0], key).detach()
    setattr(lineage[0], key, empty)
    if value.is_meta or (value.dtype != torch.bool and (value.isnan() | (value == unset)).any()):
        raise UsageError(
            f"{name} is on the meta device, and no reset_parameters or _init_weights of its modules gives it values"
        )
    return value
