"""A tensor that has a shape and a type, and no values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals


def stand_in(cls: type, like: Tensor, device: torch.device | None) -> Any:
    """A tensor of this class that has no memory, and the shape, strides and type of ``like``."""
    kind = torch.empty(0, dtype=like.dtype, device=device)
    return internals.wrapper_tensor(cls, like.shape, like.stride(), 0, kind)


class Blank(Tensor):
    """It can be cast, so it passes through code that expects a real tensor. With a ``refusal``, any op is an error."""

    __torch_function__: Any = internals.NO_TORCH_FUNCTION
    refusal = ""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for leaf in internals.pytree.tree_leaves((args, kwargs)):
            if isinstance(leaf, Blank) and leaf.refusal:
                raise UsageError(leaf.refusal)
        blank, *rest = args
        like = torch.empty(blank.shape, dtype=blank.dtype, device="meta")
        options = {name: value for name, value in (kwargs or {}).items() if name != "device"}
        return stand_in(cls, op(like, *rest, **options), blank.device)
