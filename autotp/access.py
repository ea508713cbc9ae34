"""Whole tensors, in the original model's shape and order."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .layout import layout_of


def get_full_param(parameter: Tensor) -> Tensor:
    """A copy of the whole parameter. Every rank must call this."""
    return _whole(parameter, parameter)


def get_full_grad(parameter: Tensor) -> Tensor | None:
    """A copy of the whole gradient, or ``None`` if there is none. Every rank must call this."""
    return None if parameter.grad is None else _whole(parameter, parameter.grad)


def _whole(parameter: Tensor, piece: Tensor) -> Tensor:
    layout, piece = layout_of(parameter), piece.detach()
    whole = layout.whole_from(piece) if layout else piece
    return whole.clone(memory_format=torch.contiguous_format) if whole is piece else whole.contiguous()


def keep_state_dict_whole(module: nn.Module) -> None:
    """Make ``state_dict`` give, and ``load_state_dict`` take, the whole tensors of a module's own parameters."""
    module.register_state_dict_post_hook(_gather_state)
    module.register_load_state_dict_pre_hook(_cut_state)


def _gather_state(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        layout = layout_of(parameter)
        if layout and layout.shape != parameter.shape and prefix + name in state:
            # Tied parameters stay one tensor.
            gathered = vars(state).setdefault("_gathered", {}) if hasattr(state, "__dict__") else {}
            if layout.name not in gathered:
                gathered[layout.name] = get_full_param(parameter)
            state[prefix + name] = gathered[layout.name]


def _cut_state(module: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    errors = rest[-1]
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        layout, value = layout_of(parameter), state.get(prefix + name)
        if layout and isinstance(value, Tensor):
            if value.shape == layout.shape:
                state[prefix + name] = layout.piece_of(value)
            else:
                errors.append(f"{prefix + name} must have the whole shape {layout.shape}, not {tuple(value.shape)}")
                state[prefix + name] = parameter.detach()
