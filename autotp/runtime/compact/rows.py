"""Give the computed tokens alone to a module that treats each by itself, where no pass does so."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autotp.passes.compact.ops import Indices, from_rows, to_rows
from autotp.runtime.tensors.compaction import Compact, Compaction, as_padded
from autotp.runtime.tensors.split_tensor import own_part

Keywords = dict[str, Any]


def first_tensor(args: tuple[Any, ...], kwargs: Keywords) -> Any:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def _flatness(value: Any, indices: Indices) -> bool | None:
    """Whether a tensor has the positions in its first dimension, or in its first two. ``None`` if in neither."""
    if not isinstance(value, Tensor) or value.ndim < 2:
        return None
    batch, length = indices.stands_for.shape
    if value.ndim > 2 and value.shape[0] == batch and value.shape[1] == length:
        return False
    return True if value.shape[0] == batch * length else None


def on_rows(forward: Callable[..., Tensor], args: tuple[Any, ...], kwargs: Keywords, indices: Indices) -> Tensor:
    """The call of a module of experts. Dynamo traces this, and the pass then takes out the way there and back."""
    is_flat = _flatness(first_tensor(args, kwargs), indices)
    if is_flat is None:
        return forward(*args, **kwargs)

    def rows(value: Any) -> Any:
        flatness = _flatness(value, indices)
        return value if flatness is None else to_rows(value, indices.kept, flatness)

    result = forward(*[rows(value) for value in args], **{name: rows(value) for name, value in kwargs.items()})
    padded = from_rows(result, indices.stands_for)
    return padded.flatten(0, 1) if is_flat else padded


@torch.compiler.disable
def on_compact(run: Callable[..., Tensor], args: tuple[Any, ...], kwargs: Keywords, compaction: Compaction) -> Tensor:
    """The same between graphs, where arguments and result may stay compact. It calls ``run(args, kwargs)``."""
    is_flat = _flatness(first_tensor(args, kwargs), compaction.indices)
    if is_flat is None:
        return run(args, kwargs)

    def rows(value: Any) -> Any:
        flatness = _flatness(value, compaction.indices)
        return value if flatness is None else own_part(value, Compact(compaction, flatness), compaction.context)[0]

    result = run(tuple(map(rows, args)), {name: rows(value) for name, value in kwargs.items()})
    return as_padded(result[None], Compact(compaction, is_flat))
