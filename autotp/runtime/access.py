"""Read and write parameters, gradients and optimizer state in full precision.

The ``full`` functions deal in the original model's shape and order, and every rank must call them, the setters
with the same value. The ``local`` ones deal in what this rank holds and do not communicate.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import Layout, layout_of

from .context import context_of, coordinator_of
from .outside import scope
from .outside.state_copies import StateCopy
from .outside.whole_tensor import as_whole, plain

_COUNTERS = ("step", "eta", "mu", "mu_product")


def get_full_param(parameter: Tensor) -> Tensor:
    """A copy of the whole parameter."""
    return _whole(parameter, parameter, "get_full_param")


def get_full_grad(parameter: Tensor) -> Tensor | None:
    """A copy of the whole gradient, averaged over dp and unscaled, or ``None`` if there is none."""
    finish_reductions(parameter)
    return None if parameter.grad is None else _whole(parameter, parameter.grad, "get_full_grad")


def get_full_state(optimizer: Optimizer, parameter: Tensor, key: str) -> Any:
    """A copy of the whole state ``key``, such as ``"exp_avg"``. A step count is returned as it is."""
    if _is_on_owner(optimizer, parameter):
        value = _state(optimizer, parameter, key, whole=True)
        return value.clone() if isinstance(value, Tensor) else value
    value = _state(optimizer, parameter, key)
    if is_elementwise(key, value, parameter):
        return _whole(parameter, value, "get_full_state")
    return get_local_state(optimizer, parameter, key)


def set_full_param(parameter: Tensor, value: Tensor) -> None:
    """Write the whole parameter. It takes effect at the next forward."""
    set_local_param(parameter, _local(parameter, value))


def set_full_grad(parameter: Tensor, value: Tensor) -> None:
    """Replace the whole gradient, as the optimizer will see it."""
    finish_reductions(parameter)
    set_local_grad(parameter, _local(parameter, value))


def set_full_state(optimizer: Optimizer, parameter: Tensor, key: str, value: Any) -> None:
    """Write the whole state ``key``, which must exist already."""
    if _is_on_owner(optimizer, parameter):
        _state(optimizer, parameter, key, whole=True)  # so that every rank raises if there is none
        if optimizer.state[parameter]:
            set_local_state(optimizer, parameter, key, value)
        return
    elementwise = is_elementwise(key, _state(optimizer, parameter, key), parameter)
    set_local_state(optimizer, parameter, key, _local(parameter, value) if elementwise else value)


def get_local_param(parameter: Tensor) -> Tensor:
    """A copy of this rank's shard of the parameter."""
    return parameter.detach().clone()


def get_local_grad(parameter: Tensor) -> Tensor | None:
    """A copy of this rank's shard of the gradient, or ``None`` if there is none."""
    return None if parameter.grad is None else parameter.grad.clone()


def get_local_state(optimizer: Optimizer, parameter: Tensor, key: str) -> Any:
    """A copy of this rank's shard of the state ``key``."""
    value = _state(optimizer, parameter, key)
    return value.clone() if isinstance(value, Tensor) else value


def set_local_param(parameter: Tensor, value: Tensor) -> None:
    """Write this rank's shard of the parameter."""
    _write(parameter.detach(), value, parameter)


def set_local_grad(parameter: Tensor, value: Tensor) -> None:
    """Replace this rank's shard of the gradient."""
    parameter.grad = _write(torch.empty_like(parameter.detach()), value, parameter)
    if coordinator := coordinator_of(parameter):
        coordinator.verdict.reopen()


def set_local_state(optimizer: Optimizer, parameter: Tensor, key: str, value: Any) -> None:
    """Write this rank's shard of the state ``key``, which must exist already."""
    current = _state(optimizer, parameter, key)
    if isinstance(current, Tensor):
        _write(current, torch.as_tensor(value), parameter)
    else:
        optimizer.state[parameter][key] = value


def finish_reductions(parameter: Tensor) -> None:
    """Reduce the gradients that ``no_sync`` has held back in the parameter's model."""
    if coordinator := coordinator_of(parameter):
        coordinator.reducer.flush()


def _name(parameter: Tensor) -> str:
    layout = layout_of(parameter)
    return layout.name if layout else "the parameter"


def settled_state(optimizer: Any) -> Any:
    """The optimizer's state, once any work that it does in the background has ended."""
    if hasattr(optimizer, "synchronize"):
        optimizer.synchronize()
    return optimizer.state


def _is_on_owner(optimizer: Optimizer, parameter: Tensor) -> bool:
    """Whether one rank has all of the parameter's state, as with an optimizer that needs whole tensors."""
    return parameter in getattr(optimizer.state, "owners", ())


def _state(optimizer: Optimizer, parameter: Tensor, key: str, whole: bool = False) -> Any:
    states = settled_state(optimizer)
    state = states.from_owner(parameter) if whole else states.get(parameter, {})
    if key not in state:
        has = f"it has {', '.join(state)}" if state else "state appears at the first step in which it has a gradient"
        raise UsageError(f"the optimizer has no {key!r} for {_name(parameter)}; {has}")
    return state[key]


def is_elementwise(key: str, value: Any, parameter: Tensor) -> bool:
    """Whether an optimizer's state has a value for each element of its parameter, and so is sharded like it."""
    if not isinstance(value, Tensor) or value.shape != parameter.shape:
        return False
    return value.ndim > 0 or key not in _COUNTERS  # for a scalar parameter, only the name tells torch's counters


def _whole(parameter: Tensor, local: Tensor, call: str) -> Tensor:
    """A new whole tensor from each rank's ``local``. ``call`` names the meeting, in case a rank is missing."""
    layout = layout_of(parameter)
    local = local.detach()
    if local.is_sparse:  # only a weight that is whole has a sparse gradient
        return local.clone()
    if layout and layout.is_split:
        layout.mesh.meet(f"{call} of {layout.name}")
    whole = layout.whole_from(local) if layout else local
    return whole.clone(memory_format=torch.contiguous_format) if whole is local else whole.contiguous()


def _local(parameter: Tensor, whole: Tensor) -> Tensor:
    layout = layout_of(parameter)
    whole = plain(whole)
    if layout and whole.shape != layout.shape:
        raise UsageError(f"{layout.name} has the whole shape {layout.shape}, not {tuple(whole.shape)}")
    return layout.local_of(whole.detach()) if layout else whole


def _write(target: Tensor, value: Tensor, parameter: Tensor) -> Tensor:
    value = plain(value)
    if value.shape != target.shape:
        raise UsageError(f"this rank holds {tuple(target.shape)} of {_name(parameter)}, not {tuple(value.shape)}")
    return target.copy_(value.detach())


def keep_state_dict_whole(module: nn.Module) -> None:
    """Make ``state_dict`` give, and ``load_state_dict`` take, the whole tensors of a module's own parameters."""
    after_saving = module.register_state_dict_post_hook(_gather_state)
    before_loading = module.register_load_state_dict_pre_hook(_cut_state)
    vars(module)["_autotp_state_hooks"] = (after_saving.id, before_loading.id)


class _Gathered(weakref.WeakValueDictionary[int, Tensor]):
    """Rides on a ``state_dict`` while it is filled, so that tied parameters stay one tensor. It is saved empty."""

    def __reduce__(self) -> Any:
        return OrderedDict, ()

    def __deepcopy__(self, memo: Any) -> Any:
        return _Gathered()


def _gather_state(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    gathered = getattr(state, "__dict__", {}).setdefault("_gathered", _Gathered())
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        layout = layout_of(parameter)
        if layout and layout.is_split and prefix + name in state:
            whole = gathered.get(id(parameter))
            if whole is None:
                whole = gathered[id(parameter)] = _for_state_dict(parameter, layout)
            state[prefix + name] = whole


def _for_state_dict(parameter: Tensor, layout: Layout) -> Tensor:
    """Under ``autotp.whole`` it shares the parameter's memory, as on one device. Elsewhere it is a gathered copy."""
    context = context_of(parameter)
    assert context is not None
    if scope.is_entered(context):
        return as_whole(parameter).detach()
    return StateCopy.of(_whole(parameter, parameter, "state_dict()"), layout.name, context)


def _cut_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any) -> None:
    if metadata.get("assign_to_params_buffers"):
        raise UsageError("load_state_dict(assign=True) would replace sharded parameters. Leave assign out")
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, Tensor):
            state[prefix + name] = _local(parameter, value)
