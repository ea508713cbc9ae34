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
from autotp.zero.alignment import round_up

from .update import Rates, Update

Row = tuple[int, ...]  # a tensor's size, and then addresses
_ALIGNMENT = 16  # bytes. Tensors that start at a multiple are read and written as vectors
_LOG_OF_ZERO = -1e30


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
    block_counts = [round_up(size, block) // block for size, *_ in rows]
    *starts, blocks = itertools.accumulate(block_counts, initial=0)
    numbers = [[start, *row] for start, row in zip(starts, rows, strict=True)]
    table = torch.tensor(numbers, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True), blocks


def sum_of_squares(tensors: Sequence[Tensor], threads: int | None) -> Tensor:
    """There is a launch for each type and alignment."""
    kernels = _kernels()
    device = tensors[0].device
    launches: dict[tuple[torch.dtype, bool], list[Row]] = {}
    for tensor in tensors:
        address = tensor.data_ptr()
        aligned = address % _ALIGNMENT == 0
        launches.setdefault((tensor.dtype, aligned), []).append((tensor.numel(), address))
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
    """There is a launch for each combination of rates, types and alignment."""
    kernels = _kernels()
    device = updates[0].master.device
    scale = torch.ones((), device=device) if scale is None else scale.to(device, torch.float32, non_blocking=True)
    launches: dict[tuple[Any, ...], list[Row]] = {}
    for update in updates:
        tensors = update.tensors()
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        types = tuple([None if tensor is None else tensor.dtype for tensor in tensors[1:]])  # a master is float32
        aligned = math.gcd(*addresses) % _ALIGNMENT == 0
        row = (update.master.numel(), *addresses, update.step.data_ptr(), update.seed)
        launches.setdefault((update.rates, types, update.follow_copy, aligned), []).append(row)
    for (rates, types, follow_copy, aligned), rows in launches.items():
        table, blocks = _table(tuple(rows), kernels.BLOCK, device)
        constants = (*map(kernels.TYPES.get, types), follow_copy, aligned, kernels.BLOCK)
        if blocks:
            with torch.cuda.device_of(table):
                kernels.update[(blocks,)](
                    table, len(rows), scale, *_scalars(rates), *constants, num_warps=kernels.WARPS
                )
    advance = scale.isfinite().float()  # a skipped step is not counted
    internals.add_each_([update.step for update in updates], [advance] * len(updates))


def _scalars(rates: Rates) -> list[float]:
    """The kernel corrects the bias from the betas' logarithms. With that of zero, the correction is none."""
    logs = [math.log(beta) if beta and rates.bias_correction else _LOG_OF_ZERO for beta in (rates.beta1, rates.beta2)]
    keep = 1 - rates.lr * rates.decay
    blends = (rates.beta1, 1 - rates.beta1, rates.beta2, 1 - rates.beta2)
    return [float(scalar) for scalar in (rates.lr, rates.l2, keep, *blends, *logs, rates.eps)]
