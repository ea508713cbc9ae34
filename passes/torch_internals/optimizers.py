"""How torch calls an optimizer's ``step``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

__all__ = ["OPTIMIZER_STEP_CODE", "has_step_hooks", "unhooked_step"]

OPTIMIZER_STEP_CODE = Optimizer.profile_hook_step(print).__code__  # runs the hooks, and the step between them


def has_step_hooks(optimizer: Optimizer) -> bool:
    """Whether the script has given this optimizer hooks of its own."""
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def unhooked_step(optimizer: Optimizer) -> Callable[..., Any]:
    """The ``step`` of the optimizer's class, as its author wrote it."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if step.__code__ is OPTIMIZER_STEP_CODE else step
