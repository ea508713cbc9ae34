"""What ZeRO and the optimizers use of torch's private parts."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def named_range(name: str) -> contextlib.AbstractContextManager[Any]:
    """A range in the profiler's trace. Unlike ``record_function``, it costs next to nothing when no profiler runs."""
    return torch._C._profiler._RecordFunctionFast(name)


def deal_into_rows(tensors: Sequence[Tensor], rows: Tensor) -> None:
    """Cut each tensor's first dimension into a part for each row, pad with zeros, and put the parts side by side.

    On a GPU this is one kernel if the tensors are contiguous, and of the rows' type or bfloat16 for float32 rows.
    """
    torch._chunk_cat(list(tensors), 0, len(rows), out=rows)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """``copy_`` for each pair, in one kernel for each pair of types. A copy to a GPU is only started."""
    by_types: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        some_targets, some_sources = by_types.setdefault((target.dtype, source.dtype), ([], []))
        some_targets.append(target)
        some_sources.append(source)
    for some_targets, some_sources in by_types.values():
        torch._foreach_copy_(some_targets, some_sources, non_blocking=some_targets[0].is_cuda)
