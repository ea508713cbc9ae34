"""Copy an optimizer's state out and in: whole, or as this rank holds it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import own_shard
from autotp.runtime.parameters.access import copy_into, cut_like, full_copy, name_of, writing_locally

from .state import settled_state


def get_full_state(optimizer: Optimizer, parameter: Tensor, key: str) -> Any:
    """A copy of the whole state ``key``, such as ``"exp_avg"``. A step count is returned as it is."""
    value = _entry_with(key, optimizer, parameter)[key]
    return full_copy(value) if isinstance(value, Tensor) else value


@torch.no_grad()
def set_full_state(optimizer: Optimizer, parameter: Tensor, key: str, value: Any) -> None:
    """Write the whole state ``key``, which must exist already. Every rank must call this, with the same value."""
    entry = _entry_with(key, optimizer, parameter)
    if not isinstance(entry[key], Tensor):
        entry[key] = value
    elif type(entry[key]) is Tensor:
        copy_into(entry[key], torch.as_tensor(value), parameter)
    else:
        entry[key].copy_(cut_like(entry[key], value))


def get_local_state(optimizer: Optimizer, parameter: Tensor, key: str) -> Any:
    """A copy of this rank's shard of the state ``key``."""
    value = _entry_with(key, optimizer, own_shard(parameter))[key]
    return value.clone() if isinstance(value, Tensor) else value


def set_local_state(optimizer: Optimizer, parameter: Tensor, key: str, value: Any) -> None:
    """Write this rank's shard of the state ``key``, which must exist already."""
    entry = _entry_with(key, optimizer, own_shard(parameter))
    if not isinstance(entry[key], Tensor):
        entry[key] = value
        return
    is_owned = own_shard(parameter) in getattr(settled_state(optimizer), "owners", ())
    with writing_locally(entry[key] if is_owned else optimizer.state[parameter][key]):
        copy_into(entry[key], torch.as_tensor(value), parameter)


def _entry_with(key: str, optimizer: Optimizer, parameter: Tensor) -> Any:
    settled_state(optimizer)
    entry: Mapping[str, Any] = optimizer.state.get(parameter, {})
    if key not in entry:
        has = f"it has {', '.join(entry)}" if entry else "state appears at the first step in which it has a gradient"
        raise UsageError(f"the optimizer has no {key!r} for {name_of(parameter)}; {has}")
    return entry
