"""Launch the Triton kernels. Nothing here waits for the device."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError
from .update import Update


def _kernels() -> Any:
    try:
        from ..triton_kernels import optimizer
    except ModuleNotFoundError as error:
        raise UsageError("autotp's optimizers need Triton for GPU tensors: pip install triton") from error
    return optimizer


def _table(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, int]:
    """Rows that start with a size, each behind the number of its first block; and the number of blocks."""
    *starts, blocks = itertools.accumulate((-(-row[0] // _kernels().BLOCK) for row in rows), initial=0)
    table = torch.tensor([[start, *row] for start, row in zip(starts, rows, strict=True)], dtype=torch.int64)
    return (table.pin_memory() if device.type == "cuda" else table).to(device, non_blocking=True), blocks


def _aligned(*tensors: Tensor | None) -> bool:
    return all(tensor is None or tensor.data_ptr() % 16 == 0 for tensor in tensors)


def sum_of_squares(tensors: Sequence[Tensor]) -> Tensor:
    kernels, device = _kernels(), tensors[0].device
    launches: dict[tuple[torch.dtype, bool], list[list[int]]] = {}
    for tensor in tensors:
        launches.setdefault((tensor.dtype, _aligned(tensor)), []).append([tensor.numel(), tensor.data_ptr()])
    total = torch.zeros((), dtype=torch.float64, device=device)
    for (dtype, aligned), rows in launches.items():
        table, blocks = _table(rows, device)
        sums = torch.empty(blocks, dtype=torch.float32, device=device)
        if blocks:
            with torch.cuda.device_of(table):
                kernels.squares[(blocks,)](table, len(rows), sums, kernels.TYPES[dtype], aligned, kernels.BLOCK)
        total += sums.sum(dtype=torch.float64)
    return total


def apply(updates: Sequence[Update], scale: Tensor | None) -> None:
    kernels, device = _kernels(), updates[0].master.device
    scale = torch.ones((), device=device) if scale is None else scale.to(device, torch.float32, non_blocking=True)
    launches: dict[tuple[Any, ...], list[list[int]]] = {}
    for u in updates:
        tensors = (u.master, u.grad, u.first, u.second, u.copy)
        types = (None if x is None else kernels.TYPES[x.dtype] for x in tensors[1:])
        row = [u.master.numel(), *(0 if x is None else x.data_ptr() for x in (*tensors, u.step)), u.seed]
        launches.setdefault((u.rates, *types, u.follow_copy, _aligned(*tensors)), []).append(row)
    for (r, *constants), rows in launches.items():
        table, blocks = _table(rows, device)
        logs = [math.log(beta) if beta and r.bias_correction else -1e30 for beta in (r.beta1, r.beta2)]
        scalars = (r.lr, r.l2, 1 - r.lr * r.decay, r.beta1, 1 - r.beta1, r.beta2, 1 - r.beta2, *logs, r.eps)
        if blocks:
            with torch.cuda.device_of(table):
                kernels.update[(blocks,)](table, len(rows), scale, *map(float, scalars), *constants, kernels.BLOCK)
    advance = scale.isfinite().float()
    torch._foreach_add_([u.step for u in updates], [advance] * len(updates))
