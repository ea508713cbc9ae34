"""The many-tensor kernels that ZeRO packs with, which are private parts of torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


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
