"""Refuse an optimizer that would compute something else on shards than on whole parameters."""

from __future__ import annotations

import functools
import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotp.core.errors import UsageError
from autotp.core.layout import layout_of

from .optimizers import FusedOptimizer

_ROWS, _COLUMNS = 8, 6  # of the matrix on which an optimizer is tried
_is_elementwise: dict[type, bool] = {}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    parameters = []
    for group in optimizer.param_groups:
        parameters += group["params"]
    return parameters


def require_elementwise(optimizer: Optimizer) -> None:
    """Raise if the optimizer has a split parameter, and its class does not update each element by itself."""
    cls = type(optimizer)
    if _is_elementwise.get(cls) or isinstance(optimizer, FusedOptimizer):
        return
    layouts = map(layout_of, parameters_of(optimizer))
    split = next((layout for layout in layouts if layout and layout.is_split), None)
    if split is None:
        return
    if cls not in _is_elementwise:
        _is_elementwise[cls] = _steps_alike_on_halves(cls, getattr(optimizer, "defaults", {}))
    if not _is_elementwise[cls]:
        raise UsageError(
            f"{cls.__name__} does not update each element by itself, so on the shards of {split.name} it would "
            "compute something else than on one device. Use an elementwise optimizer, such as AdamW or SGD"
        )


def _steps_alike_on_halves(cls: type[Optimizer], defaults: dict[str, Any]) -> bool:
    """Whether steps on a matrix equal steps on its halves. A class that cannot be tried this way is taken to pass."""
    options = _options_for_trial(cls, defaults)
    generator = torch.Generator().manual_seed(0)
    row_sizes = torch.arange(1, _ROWS + 1, device="cpu")[:, None]  # so that the halves have different statistics
    start, *goals = torch.randn(3, _ROWS, _COLUMNS, generator=generator, device="cpu") * row_sizes

    def movement(rows: slice) -> Tensor:
        parameter = nn.Parameter(start[rows].clone())
        optimizer = cls([parameter], **options)
        for goal in goals:
            optimizer.step(functools.partial(_pull, parameter, goal[rows]))
        return parameter.detach() - start[rows]

    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            whole = movement(slice(None))
            halves = torch.cat([movement(slice(_ROWS // 2)), movement(slice(_ROWS // 2, None))])
    except Exception:  # it needs other arguments, or another device
        return True
    return bool((whole - halves).norm() <= 1e-3 * whole.norm())


def _options_for_trial(cls: type[Optimizer], defaults: dict[str, Any]) -> dict[str, Any]:
    """The user's options, changed so that steps run on a CPU and are large enough to compare."""
    accepted = inspect.signature(cls).parameters
    options = {key: value for key, value in defaults.items() if key in accepted}
    for key in ("fused", "capturable"):
        if key in options:
            options[key] = False
    if options.get("lr") is not None:
        options["lr"] = 0.01
    return options


def _pull(parameter: Tensor, goal: Tensor) -> float:
    """A closure whose loss is half the squared distance to ``goal``."""
    parameter.grad = parameter.detach() - goal
    return float(parameter.grad.square().sum() / 2)
