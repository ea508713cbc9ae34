"""Let unwrapped torch optimizers drive a parallel model, and refuse those that cannot."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autotp.core import patches
from autotp.core.errors import UsageError
from autotp.core.layout import layout_of
from autotp.runtime.context import Context, context_of, runtime_of
from autotp.zero.offload.swap import is_swapped, unmap_pages
from autotp.zero.coordinator import Runtime

from .optimizers import FusedOptimizer

_elementwise: dict[type, bool] = {}


@functools.cache
def install() -> None:
    """Each of these does nothing for an optimizer without a parameter of autotp's."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    stock = Optimizer.add_param_group

    @functools.wraps(stock)
    def add_param_group(self: Optimizer, param_group: dict[str, Any]) -> None:
        stock(self, param_group)
        require_elementwise(self)

    patches.replace("torch.optim.Optimizer.add_param_group", add_param_group)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _contexts(parameters: Sequence[Tensor]) -> dict[Context, list[Tensor]]:
    """The parameters of each parallel model."""
    found: dict[Context, list[Tensor]] = {}
    for parameter in parameters:
        if context := context_of(parameter):
            found.setdefault(context, []).append(parameter)
    return found


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    require_elementwise(optimizer)  # it may be older than the sharding
    contexts = _contexts(_parameters(optimizer))
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def prepared() -> Any:
        loss = closure() if closure else None
        for context, parameters in contexts.items():
            _finish_gradients(context, parameters)
            _guard_update(optimizer, context, parameters)
        return loss

    if not (closure and contexts):
        return prepared() if contexts else None
    return ((args[0], prepared, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": prepared})


def _finish_gradients(context: Context, parameters: Sequence[Tensor]) -> None:
    """The last changes to the gradients of an optimizer's ``parameters``. Every rank comes here before each update."""
    if context.runtime:
        context.runtime.finish_gradients()


def _guard_update(optimizer: Optimizer, context: Context, parameters: Sequence[Tensor]) -> None:
    """Block the update if a tp group got different batches, or if a gradient is not finite.

    Both are flags on the device. autotp's kernels heed them there; for any other update they are read, in one go.
    """
    runtime, is_fused = context.runtime, isinstance(optimizer, FusedOptimizer)
    host = runtime.host if runtime else None
    veto = context.batch_check.veto(host.device if host else parameters[0].device)
    if runtime:
        runtime.before_step(set(map(id, parameters)) if is_fused else ())
    overflow = runtime.overflow if runtime else None
    flags = [flag for flag in (veto, overflow) if flag is not None]
    if isinstance(optimizer, FusedOptimizer) and not host:
        optimizer.vetoes += flags
    elif flags:
        values = torch.stack([flag.to(flags[-1].device) for flag in flags]).tolist()
        if veto is not None and values[0]:
            context.batch_check.stop()
        if runtime and overflow is not None:
            runtime.heed_overflow(values[-1])


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for context, parameters in _contexts(_parameters(optimizer)).items():
        if runtime := context.runtime:
            if runtime.host and runtime.host.offload.optimizer == "nvme":
                _swap_state(optimizer, runtime)
            runtime.after_step(parameters)


def _swap_state(optimizer: Optimizer, runtime: Runtime) -> None:
    """torch's optimizers make their state in memory, and reach files through the mapping."""
    assert runtime.host is not None
    for state in (state for p, state in optimizer.state.items() if runtime_of(p) is runtime):
        for key, value in state.items():
            if isinstance(value, Tensor) and value.ndim and value.numel() and not is_swapped(value):
                state[key] = runtime.host.copy(runtime.host.zeros(value.shape, value.dtype, "nvme"), value)
    unmap_pages()


def require_elementwise(optimizer: Optimizer) -> None:
    cls = type(optimizer)
    if _elementwise.get(cls) or isinstance(optimizer, FusedOptimizer):
        return
    split = next((layout for layout in map(layout_of, _parameters(optimizer)) if layout and layout.is_split), None)
    if split and not _elementwise.setdefault(cls, _is_elementwise(cls, getattr(optimizer, "defaults", {}))):
        raise UsageError(
            f"{cls.__name__} does not update each element by itself, so on the shards of {split.name} it would "
            "compute something else than on one device. Use an elementwise optimizer, such as AdamW or SGD"
        )


def _is_elementwise(cls: type[Optimizer], defaults: dict[str, Any]) -> bool:
    """Whether steps on a matrix equal steps on its halves. A class that cannot be tried this way gets the benefit."""
    options = {key: value for key, value in defaults.items() if key in inspect.signature(cls).parameters}
    options |= {key: False for key in ("fused", "capturable") if key in options}
    options |= {"lr": 0.01} if options.get("lr") is not None else {}
    generator = torch.Generator().manual_seed(0)
    start, *grads = torch.randn(3, 8, 6, generator=generator, device="cpu") * torch.arange(1, 9, device="cpu")[:, None]

    def moved(rows: slice) -> Tensor:
        parameter = nn.Parameter(start[rows].clone())
        optimizer = cls([parameter], **options)
        for grad in grads:
            optimizer.step(functools.partial(pull, parameter, grad[rows]))
        return parameter.detach() - start[rows]

    def pull(parameter: Tensor, toward: Tensor) -> float:
        parameter.grad = parameter.detach() - toward
        return float(parameter.grad.square().sum() / 2)

    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            whole, halves = moved(slice(8)), torch.cat([moved(slice(4)), moved(slice(4, 8))])
    except Exception:  # it needs other arguments, or another device
        return True
    return bool((whole - halves).norm() <= 1e-3 * whole.norm())
