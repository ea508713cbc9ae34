"""Launch the Triton kernels. Nothing here waits for the device."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

from .update import Update

Row = tuple[int, ...]  # a tensor's size, and then addresses


@functools.cache
def _kernels() -> Any:
    try:
        from autotp.triton_kernels import optimizer
    except ModuleNotFoundError as error:
        raise UsageError("autotp's optimizers need Triton for GPU tensors: pip install triton") from error
    return optimizer


@functools.lru_cache(maxsize=256)
def _table(rows: tuple[Row, ...], block: int, device: torch.device) -> tuple[Tensor, int]:
    """The rows on the device, each behind the number of its first block; and the number of blocks.

    A table holds nothing but these numbers, so it serves again whenever the tensors lie where they did.
    """
    *starts, blocks = itertools.accumulate((-(-row[0] // block) for row in rows), initial=0)
    numbers = [[start, *row] for start, row in zip(starts, rows, strict=True)]
    table = torch.tensor(numbers, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True), blocks


def sum_of_squares(tensors: Sequence[Tensor], threads: int | None) -> Tensor:
    kernels, device = _kernels(), tensors[0].device
    launches: dict[tuple[torch.dtype, bool], list[Row]] = {}
    for tensor in tensors:
        address = tensor.data_ptr()
        launches.setdefault((tensor.dtype, address % 16 == 0), []).append((tensor.numel(), address))
    total = torch.zeros((), dtype=torch.float64, device=device)
    for (dtype, aligned), rows in launches.items():
        table, blocks = _table(tuple(rows), kernels.NORM_BLOCK, device)
        sums = torch.empty(blocks, dtype=torch.float32, device=device)
        if blocks:
            constants = kernels.TYPES[dtype], aligned, kernels.NORM_BLOCK
            with torch.cuda.device_of(table):
                kernels.squares[(blocks,)](table, len(rows), sums, *constants, num_warps=kernels.NORM_WARPS)
        total += sums.sum(dtype=torch.float64)
    return total


def apply(updates: Sequence[Update], scale: Tensor | None, threads: int | None) -> None:
    kernels, device = _kernels(), updates[0].master.device
    scale = torch.ones((), device=device) if scale is None else scale.to(device, torch.float32, non_blocking=True)
    launches: dict[tuple[Any, ...], list[Row]] = {}
    for u in updates:
        tensors = u.tensors()
        addresses = [0 if x is None else x.data_ptr() for x in tensors]
        types = tuple([None if x is None else x.dtype for x in tensors[1:]])
        aligned = math.gcd(16, *addresses) == 16
        row = (u.master.numel(), *addresses, u.step.data_ptr(), u.seed)
        launches.setdefault((u.rates, types, u.follow_copy, aligned), []).append(row)
    for (r, types, follow_copy, aligned), rows in launches.items():
        table, blocks = _table(tuple(rows), kernels.BLOCK, device)
        logs = [math.log(beta) if beta and r.bias_correction else -1e30 for beta in (r.beta1, r.beta2)]
        scalars = (r.lr, r.l2, 1 - r.lr * r.decay, r.beta1, 1 - r.beta1, r.beta2, 1 - r.beta2, *logs, r.eps)
        constants = (*map(kernels.TYPES.get, types), follow_copy, aligned, kernels.BLOCK)
        if blocks:
            with torch.cuda.device_of(table):
                kernels.update[(blocks,)](
                    table, len(rows), scale, *map(float, scalars), *constants, num_warps=kernels.WARPS
                )
    advance = scale.isfinite().float()
    internals.add_each_([u.step for u in updates], [advance] * len(updates))
