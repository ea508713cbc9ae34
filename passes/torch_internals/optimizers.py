"""How torch calls an optimizer's ``step``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from .versions import unsupported

_HOOKED = Optimizer.profile_hook_step(print).__code__  # runs the hooks, and the step between them
_STEP = "func"
Step = Callable[..., Any]
if _STEP not in _HOOKED.co_freevars:
    raise unsupported("torch", "Optimizer.profile_hook_step keeps the step under another name")


def around_step(cls: type[Optimizer], wrapper_of: Callable[[Step], Step]) -> None:
    """Wrap the step that runs between the hooks, once. A hook may do so for the call that it is in.

    torch runs no hook after a step that raises, so hooks alone could not undo what they have done.
    """
    for base in cls.__mro__:
        step: Any = vars(base).get("step")
        while step is not None and getattr(step, "__code__", None) is not _HOOKED:
            step = getattr(step, "__wrapped__", None)
        if step is not None:
            cell = step.__closure__[_HOOKED.co_freevars.index(_STEP)]
            if cell.cell_contents is step.__wrapped__:
                cell.cell_contents = wrapper_of(step.__wrapped__)
            return


def unhooked_step(optimizer: Optimizer) -> Step:
    """The ``step`` of the optimizer's class, as its author wrote it."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if step.__code__ is _HOOKED else step
