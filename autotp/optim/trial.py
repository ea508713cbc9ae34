"""Find out what an optimizer needs to see, by trying a copy of it on small parameters."""

from __future__ import annotations

import copy
import enum
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import face_of, layout_of, own_shard
from autotp.passes import torch_internals as internals
from autotp.runtime.parameters.whole_tensor import WholeTensor

from .stand_in import own_attributes
from .state import local_state, parameters_of, with_inner_ones


class Need(enum.Enum):
    KNOWN_ELEMENTS = enum.auto()  # one of torch's or autotp's, which update each element by itself
    ELEMENTS = enum.auto()  # so its trial has shown
    WHOLE_TENSORS = enum.auto()


_NEED = "_autotp_need"
_ELEMENTWISE = (
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD, optim.SparseAdam),
)
_STEPS = 3
_LARGE = (136, 132)  # some optimizers factor only from 128 rows on, or quantize only from 4,096 elements on
_LARGE_IN_A_GROUP = 2
_TOLERANCE = 1e-3


def has_split_parameter(optimizer: Optimizer) -> bool:
    return any(layout and layout.is_split for layout in map(layout_of, parameters_of(optimizer)))


def need_of(optimizer: Optimizer) -> Need:
    """What the optimizer must be given of a split parameter. Raises if one tensor's update depends on another."""
    if _NEED not in vars(optimizer):
        vars(optimizer)[_NEED] = _find_need(optimizer)
    return vars(optimizer)[_NEED]


def note_new_group(optimizer: Optimizer) -> None:
    """A group's options may ask for more. State that has gone to owners stays with them."""
    if vars(optimizer).get(_NEED) is not Need.WHOLE_TENSORS:
        vars(optimizer).pop(_NEED, None)
    if isinstance(optimizer, optim.LBFGS) and has_split_parameter(optimizer):
        raise coupling_refused(optimizer)


def coupling_refused(optimizer: Optimizer) -> UsageError:
    return UsageError(
        f"{type(optimizer).__name__} makes the update of one tensor depend on others, on a second forward or on other "
        "ranks, and no rank holds the whole model. Use an optimizer that treats each tensor by itself, such as AdamW "
        "or Muon. If it only clips by the global norm, turn that off and call autotp.clip_grad_norm_"
    )


def _find_need(optimizer: Optimizer) -> Need:
    is_known = type(optimizer) in _ELEMENTWISE or getattr(optimizer, "_autotp_is_elementwise", False)
    if is_known:
        return Need.KNOWN_ELEMENTS
    if not has_split_parameter(optimizer):
        return Need.ELEMENTS
    if isinstance(optimizer, optim.LBFGS):
        raise coupling_refused(optimizer)
    try:
        with warnings.catch_warnings(action="ignore"), NoCollectives(optimizer):
            return _try(optimizer)
    except UsageError:
        raise
    except Exception:  # it cannot be copied, or needs more than parameters with gradients
        return Need.WHOLE_TENSORS


def needs_gradients(optimizer: Optimizer) -> bool:
    """Whether its step fails for a parameter without a gradient, and works for one with."""

    def works(has_gradients: bool) -> bool:
        try:
            with warnings.catch_warnings(action="ignore"), NoCollectives(optimizer):
                _movements(optimizer, has_gradients=has_gradients)
        except Exception:
            return False
        return True

    return not works(has_gradients=False) and works(has_gradients=True)


def _try(optimizer: Optimizer) -> Need:
    usual = _movements(optimizer)
    corners = _movements(optimizer, crop=_corner)
    if all(map(_are_close, map(_corner, usual), corners)):
        return Need.ELEMENTS
    for disturbed in (0, len(usual) - 1):
        others = _movements(optimizer, disturbed=disturbed)
        others[disturbed] = usual[disturbed]
        if not all(map(_are_close, usual, others)):
            raise coupling_refused(optimizer)
    return Need.WHOLE_TENSORS


def _corner(tensor: Tensor) -> Tensor:
    """What a rank might hold."""
    return tensor[tuple(slice(size // 2) for size in tensor.shape)]


def _are_close(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() <= _TOLERANCE * first.norm())


def _movements(
    optimizer: Optimizer,
    crop: Callable[[Tensor], Tensor] = torch.clone,
    disturbed: int | None = None,
    has_gradients: bool = True,
) -> list[Tensor]:
    """How far a few steps move each small parameter. The one at position ``disturbed`` gets other numbers."""
    parameters = parameters_of(optimizer)
    device = parameters[0].device
    generator = torch.Generator().manual_seed(0)
    starts, grads = [], []
    for position, shape in enumerate(_small_shapes(optimizer)):
        start, *steps = torch.randn(1 + _STEPS, *shape, generator=generator, device="cpu")
        growing = torch.linspace(1, 8, start.numel(), device="cpu").view(shape)  # so that a corner has other statistics
        factor = -100 if position == disturbed else 1
        starts.append(crop(start / growing * factor).contiguous().to(device))
        grads.append([crop(step * growing * factor).contiguous().to(device) for step in steps])
    small = [nn.Parameter(start.clone()) for start in starts]
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(0)
        trial = _copy_for(optimizer, dict(zip(parameters, small, strict=True)))
        for step in range(_STEPS):
            for parameter, own_grads in zip(small, grads, strict=True):
                parameter.grad = own_grads[step] if has_gradients else None
            internals.unhooked_step(trial)(trial)
    return [parameter.detach() - start for parameter, start in zip(small, starts, strict=True)]


def _small_shapes(optimizer: Optimizer) -> list[tuple[int, ...]]:
    """A shape for each parameter, with as many dimensions. Only a few need be large."""
    shapes = []
    for group in optimizer.param_groups:
        large_ones = 0
        for parameter in group["params"]:
            shape = (4,) * parameter.ndim
            if parameter.ndim > 1 and large_ones < _LARGE_IN_A_GROUP:
                large_ones += 1
                shape = _LARGE + shape[2:]
            shapes.append(shape)
    return shapes


def _copy_for(optimizer: Optimizer, small: dict[Tensor, nn.Parameter]) -> Optimizer:
    """A deep copy that has small tensors in place of the parameters, and of all that has their shapes."""
    attributes = own_attributes(optimizer)
    memo: dict[int, Any] = {id(value): value for value in attributes.values() if isinstance(value, nn.Module)}
    by_layout = {id(layout_of(parameter)): stand_in for parameter, stand_in in small.items()}
    memo |= {id(parameter): stand_in for parameter, stand_in in small.items()}
    optimizers = with_inner_ones(optimizer)
    states = {id(each.state): local_state(each) for each in optimizers}
    for value in internals.pytree.tree_leaves([*map(own_attributes, optimizers), *map(dict, states.values())]):
        if isinstance(value, WholeTensor) and id(value) not in memo and id(value.memory.layout) in by_layout:
            memo[id(value)] = by_layout[id(value.memory.layout)].detach().clone()
    for identity, state in states.items():
        for parameter, stand_in in small.items():
            for value in state.get(own_shard(parameter), {}).values():
                if isinstance(value, Tensor) and value.ndim and value.shape == own_shard(parameter).shape:
                    memo[id(value)] = stand_in.detach().abs()
        memo[identity] = defaultdict(dict, copy.deepcopy({face_of(key): state[key] for key in state}, memo))
    trial = memo[id(optimizer)] = object.__new__(type(optimizer))
    vars(trial).update(copy.deepcopy(attributes, memo))
    for group in trial.param_groups:
        if group.get("lr") is not None:
            group["lr"] = 0.01  # a warm-up begins at zero
    return trial


class NoCollectives(internals.TorchDispatchMode):
    """Refuses an optimizer that was written for DDP and shares its work among the ranks by itself."""

    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self.optimizer = optimizer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise coupling_refused(self.optimizer)
        return op(*args, **(kwargs or {}))
