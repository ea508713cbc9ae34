"""Let unwrapped torch optimizers drive a sharded model, through hooks around every optimizer's step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autotp.core import patches
from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context, context_of
from autotp.runtime.outside import scope
from autotp.runtime.outside.shard import pause_watching, resume_watching
from autotp.zero.offload.host import Host
from autotp.zero.offload.swap import is_swapped, unmap_pages
from autotp.zero.weight import on_plain_shards

from . import state_dicts
from .optimizers import FusedOptimizer
from .owners import MADE_UNDER_WHOLE
from .sparse import require_sparse_gradients
from .stand_in import parameters_of
from .trial import Need, need_of, note_new_group
from .whole_matrix import take_over_step


@functools.cache
def install() -> None:
    """Add the hooks, once. Each does nothing for an optimizer without a parameter of autotp's."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    patches.wrap("torch.optim.Optimizer.zero_grad", on_plain_shards)
    patches.wrap("torch.optim.Optimizer.add_param_group", _noting_new_groups)
    patches.wrap("torch.optim.Optimizer.state_dict", _marking_the_rank)
    patches.wrap("torch.optim.Optimizer.load_state_dict", _loading_own_part)


def _noting_new_groups(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def add_param_group(self: Optimizer, *args: Any, **kwargs: Any) -> None:
        stock(self, *args, **kwargs)
        note_new_group(self)
        if any(map(scope.is_entered, state_dicts.contexts_of(self))):
            vars(self)[MADE_UNDER_WHOLE] = True

    return add_param_group


def _marking_the_rank(stock: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    @functools.wraps(stock)
    def state_dict(self: Optimizer, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return state_dicts.marked(self, stock(self, *args, **kwargs))

    return state_dict


def _loading_own_part(stock: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock)
    def load_state_dict(self: Optimizer, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        own = state_dicts.own_part(self, state_dict)
        stock(self, own, *args, **kwargs)
        state_dicts.after_loading(self, own)

    return load_state_dict


def _parameters_by_model(optimizer: Optimizer) -> dict[Context, list[Tensor]]:
    found: dict[Context, list[Tensor]] = {}
    for parameter in parameters_of(optimizer):
        if context := context_of(parameter):
            found.setdefault(context, []).append(parameter)
    return found


@torch.compiler.disable  # a script may compile its optimizer's step
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Prepare the update now, or after the step's closure if there is one. ``args`` starts with the optimizer."""
    models = _parameters_by_model(optimizer)
    if not models:
        return None
    if need_of(optimizer) is Need.WHOLE_TENSORS:
        take_over_step(optimizer)
    closure_is_positional = len(args) > 1
    closure = args[1] if closure_is_positional else kwargs.get("closure")
    if not closure:
        _prepare_update(optimizer, models)
        return None

    def closure_and_prepare() -> Any:
        loss = closure()
        _prepare_update(optimizer, models)
        return loss

    if closure_is_positional:
        return (args[0], closure_and_prepare, *args[2:]), kwargs
    return args, kwargs | {"closure": closure_and_prepare}


def _prepare_update(optimizer: Optimizer, models: dict[Context, list[Tensor]]) -> None:
    """Make the last changes to the gradients, and judge them. Every rank comes here before each update."""
    for context, parameters in models.items():
        if context.coordinator:
            context.coordinator.finish_gradients()
        require_sparse_gradients(optimizer, parameters)
        _guard_update(optimizer, context, parameters)
    if need_of(optimizer) is Need.KNOWN_ELEMENTS and not internals.has_step_hooks(optimizer):
        pause_watching()


def _guard_update(optimizer: Optimizer, context: Context, parameters: Sequence[Tensor]) -> None:
    """Block the update if a tp group got different batches, or if a gradient is not finite.

    Both are vetoes on the device. autotp's kernels heed them there; for any other update they are read, in one go.
    """
    coordinator = context.coordinator
    host = coordinator.host if coordinator else None
    batches_differ = context.batch_check.veto(host.device if host else parameters[0].device)
    overflow = None
    if coordinator:
        covered_by_norm = set(map(id, parameters)) if isinstance(optimizer, FusedOptimizer) else set()
        coordinator.before_step(covered_by_norm)
        overflow = coordinator.verdict.overflow
    vetoes = [veto for veto in (batches_differ, overflow) if veto is not None]
    if not vetoes:
        return
    if isinstance(optimizer, FusedOptimizer) and not host:
        optimizer.add_vetoes(vetoes)
        return
    values = torch.stack([veto.to(vetoes[-1].device) for veto in vetoes]).tolist()
    if batches_differ is not None and values[0]:
        context.batch_check.stop()
    if coordinator and overflow is not None:
        coordinator.verdict.heed(values[-1])


@torch.compiler.disable
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    models = _parameters_by_model(optimizer)
    if not models:
        return
    resume_watching()
    for context, parameters in models.items():
        coordinator = context.coordinator
        if coordinator and coordinator.host and coordinator.host.keeps_state_in_files:
            _move_state_to_files(optimizer, parameters, coordinator.host)
        if coordinator:
            coordinator.after_step(parameters)
    is_as_before = vars(optimizer).get("_autotp_watched") == len(optimizer.state)
    if not is_as_before or need_of(optimizer) is Need.ELEMENTS:
        state_dicts.watch_state(optimizer)
        vars(optimizer)["_autotp_watched"] = len(optimizer.state)
    for context in models:
        context.scaler.after_step()


def _move_state_to_files(optimizer: Optimizer, parameters: Sequence[Tensor], host: Host) -> None:
    """torch's optimizers make their state in memory. Once it has moved, they reach it through the files' mapping."""
    for parameter in parameters:
        state = optimizer.state.get(parameter, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim and value.numel() and not is_swapped(value):
                state[key] = host.copy(host.zeros(value.shape, value.dtype, "nvme"), value)
    unmap_pages()
