"""Copy parameters and gradients out and in, in full precision: whole, or as this rank holds them."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of, own_shard
from autotp.runtime.context import coordinator_of
from autotp.serving import changes
from autotp.serving.history import GRAD
from autotp.serving.memory import Memory

from .reads_and_writes import reduce_held_gradients
from .whole_tensor import WholeTensor, plain, shard_from


def get_full_param(parameter: Tensor) -> Tensor:
    """A copy of the whole parameter, as a plain tensor."""
    return full_copy(parameter)


def get_full_grad(parameter: Tensor) -> Tensor | None:
    """A copy of the whole gradient, averaged over dp and unscaled, or ``None`` if there is none."""
    finish_reductions(parameter)
    return None if parameter.grad is None else full_copy(parameter.grad)


@torch.no_grad()
def set_full_param(parameter: Tensor, value: Tensor) -> None:
    """Write the whole parameter. Every rank must call this, with the same value."""
    parameter.copy_(cut_like(parameter, value))


def set_full_grad(parameter: Tensor, value: Tensor) -> None:
    """Replace the whole gradient, as the optimizer will see it. Every rank must call this, with the same value."""
    finish_reductions(parameter)
    parameter.grad = cut_like(parameter, value).detach().to(parameter, copy=True)


def get_local_param(parameter: Tensor) -> Tensor:
    """A copy of this rank's shard of the parameter."""
    return own_shard(parameter).detach().clone()


def get_local_grad(parameter: Tensor) -> Tensor | None:
    """A copy of this rank's shard of the gradient, or ``None`` if there is none."""
    grad = own_shard(parameter).grad
    return None if grad is None else grad.clone()


def set_local_param(parameter: Tensor, value: Tensor) -> None:
    """Write this rank's shard of the parameter."""
    with writing_locally(parameter):
        copy_into(own_shard(parameter).detach(), value, parameter)


def set_local_grad(parameter: Tensor, value: Tensor) -> None:
    """Replace this rank's shard of the gradient."""
    shard = own_shard(parameter)
    with writing_locally(parameter, GRAD):
        shard.grad = copy_into(torch.empty_like(shard.detach()), value, parameter)
    if coordinator := coordinator_of(parameter):
        coordinator.verdict.reopen()


def finish_reductions(parameter: Tensor) -> None:
    """Reduce the gradients that ``no_sync`` has held back in the parameter's model."""
    if isinstance(parameter, WholeTensor):
        reduce_held_gradients(parameter.memory)


def full_copy(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, WholeTensor):
        return tensor.detach().clone()
    whole = tensor.read(expects_all=True).detach()
    return whole.contiguous() if tensor.memory.layout.is_split else whole.clone(memory_format=torch.contiguous_format)


def cut_like(tensor: Tensor, value: Tensor) -> Tensor:
    """``value``, of which this rank keeps what it holds of ``tensor``. It must be the same on all ranks."""
    if not isinstance(tensor, WholeTensor) or (isinstance(value, WholeTensor) and value.lines_up_with(tensor.memory)):
        return value
    memory = tensor.memory
    return WholeTensor.of(Memory(shard_from(value, memory), memory.layout, memory.context))


def writing_locally(tensor: Tensor, detail: str | None = None) -> contextlib.AbstractContextManager[None]:
    """The write counts, so that no rank is served an older shard. It waits for no other rank."""
    place = tensor.memory.place if isinstance(tensor, WholeTensor) else None
    if place is None:
        return contextlib.nullcontext()
    return changes.counting(tensor.memory.history, place._replace(detail=detail or place.detail))  # type: ignore[attr-defined]


def copy_into(target: Tensor, value: Tensor, parameter: Tensor) -> Tensor:
    value = plain(value)
    if value.shape != target.shape:
        raise UsageError(f"this rank holds {tuple(target.shape)} of {name_of(parameter)}, not {tuple(value.shape)}")
    return target.copy_(value.detach())


def name_of(parameter: Tensor) -> str:
    layout = layout_of(parameter)
    return layout.name if layout else "the parameter"


def load_whole_tensors(module: nn.Module) -> int:
    """In ``load_state_dict``, each rank takes its shards by itself. A plain write would broadcast rank 0's tensors."""
    return module.register_load_state_dict_pre_hook(_cut_state).id


def _cut_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    if metadata.get("assign_to_params_buffers"):
        raise UsageError("load_state_dict(assign=True) would replace sharded parameters. Leave assign out")
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor):
            state[prefix + name] = cut_like(parameter, value)
