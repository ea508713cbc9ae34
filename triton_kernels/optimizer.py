# mypy: ignore-errors
"""Optimizer updates and the gradient norm, for many tensors a launch.

A launch gets a table with a row of int64 for each tensor: its first block, its size, and its addresses. A program
finds its row by bisection. Whole blocks of aligned tensors are read without a mask, four elements at a time.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

# Elements and warps of a program. They are read at each launch, so a benchmark can set them.
BLOCK, WARPS = 2048, 8
NORM_BLOCK, NORM_WARPS = 8192, 4  # it reads one tensor, not four, for each search of the table
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _locate(table: tl.tensor, rows: int, COLUMNS: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """This program's row, the 64-bit offset of its block in that tensor, and the elements from there on."""
    block = tl.program_id(0)
    low = block * 0
    high = low + rows
    while high - low > 1:
        middle = (low + high) // 2
        after = tl.load(table + middle * COLUMNS) <= block
        low = tl.where(after, middle, low)
        high = tl.where(after, high, middle)
    row = table + low * COLUMNS
    start = (block - tl.load(row)) * BLOCK
    return row, start, tl.load(row + 1) - start


@triton.jit
def _block(
    cell: tl.tensor, start: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The pointers to one block of the tensor whose address is in ``cell``.

    Every type is promised the alignment of four elements, so that a thread has the same ones of each tensor.
    With 16 bytes of a 16-bit tensor, Triton would pass the values between threads through shared memory.
    """
    pointer = tl.load(cell).to(tl.pointer_type(TYPE)) + start
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16) if tl.float32 == TYPE else tl.multiple_of(pointer, 8)
    return pointer + tl.arange(0, BLOCK)


@triton.jit
def _bfloat16(x: tl.tensor, carry: tl.tensor) -> tl.tensor:
    """The upper half of ``x``, after adding ``carry`` to the lower half."""
    bits = tl.where(x == x, (x.to(tl.uint32, bitcast=True) + carry) >> 16, 0x7FC0)
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)


@triton.jit
def _nearest(x: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """``x`` rounded to the nearest value of ``TYPE``."""
    if tl.bfloat16 == TYPE:  # spelled out, so that the interpreter rounds as a GPU does
        return _bfloat16(x, 0x7FFF + ((x.to(tl.uint32, bitcast=True) >> 16) & 1))
    else:
        return x.to(TYPE)


@triton.jit
def _stochastic(x: tl.tensor, seed: tl.tensor, start: tl.tensor, TYPE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Rounds up with the probability of the remainder, so small changes to a moment are not lost on average."""
    if tl.bfloat16 == TYPE:
        noise = (start + tl.arange(0, BLOCK)).to(tl.uint32) * 0x1E3779B9 + seed.to(tl.uint32)
        noise = (noise ^ (noise >> 16)) * 0x7FEB352D
        noise = (noise ^ (noise >> 15)) * 0x046CA68B
        return _bfloat16(x, noise >> 16)
    else:
        return x


@triton.jit
def _correction(step: tl.tensor, log_beta: float) -> tl.tensor:
    """``1 - beta**step``, by a series where the subtraction would cancel."""
    x = step * log_beta
    y = tl.maximum(x, -0.5)
    series = -y * (1 + y / 2 * (1 + y / 3 * (1 + y / 4 * (1 + y / 5 * (1 + y / 6 * (1 + y / 7 * (1 + y / 8)))))))
    return tl.where(x > -0.5, series, 1 - tl.exp(x))


@triton.jit
def _update_block(
    row: tl.tensor, start: tl.tensor, mask: tl.tensor, scale: tl.tensor, rates: tl.tuple,
    GRAD: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, COPY: tl.constexpr, FOLLOW_COPY: tl.constexpr,
    ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Update one block. ``w`` is the weight, ``g`` its gradient, and ``m`` and ``v`` the two moments."""
    lr, l2, keep, beta1, rest1, beta2, rest2, log_beta1, log_beta2, eps = rates
    step = tl.load(tl.load(row + 7).to(tl.pointer_type(tl.float32))) + 1
    seed = tl.load(row + 8) + step.to(tl.int64)
    master = _block(row + 2, start, tl.float32, ALIGNED, BLOCK)
    first = _block(row + 4, start, FIRST, ALIGNED, BLOCK)
    w = tl.load(master, mask)
    m = tl.load(first, mask).to(tl.float32)
    g = tl.load(_block(row + 3, start, GRAD, ALIGNED, BLOCK), mask).to(tl.float32) * scale
    if FOLLOW_COPY:  # where the copy no longer matches the master, it has been written to, and it wins
        current = tl.load(_block(row + 6, start, COPY, ALIGNED, BLOCK), mask).to(tl.float32)
        w = tl.where(current == _nearest(w, COPY).to(tl.float32), w, current)
    g += w * l2
    if SECOND is not None:
        second = _block(row + 5, start, SECOND, ALIGNED, BLOCK)
        m += (g - m) * rest1
        v = tl.load(second, mask).to(tl.float32) * beta2 + g * g * rest2
        tl.store(second, _stochastic(v, seed * 0x05EBCA6B + 1, start, SECOND, BLOCK), mask)
        root = tl.sqrt_rn(v) * (1 / tl.sqrt_rn(_correction(step, log_beta2)))
        change = m / (root + eps) * (lr / _correction(step, log_beta1))
    else:
        blend = m * beta1 + g * rest1
        change = tl.where(blend > 0, 1.0, tl.where(blend < 0, -1.0, blend)) * lr
        m += (g - m) * rest2
    tl.store(first, _stochastic(m, seed * 0x42B2AE35, start, FIRST, BLOCK), mask)
    w = w * keep - change
    tl.store(master, w, mask)
    if COPY is not None:
        tl.store(_block(row + 6, start, COPY, ALIGNED, BLOCK), _nearest(w, COPY), mask)


@triton.jit(do_not_specialize=["rows"])
def update(
    table: tl.tensor, rows: int, scale: tl.tensor, lr: float, l2: float, keep: float,
    beta1: float, rest1: float, beta2: float, rest2: float, log_beta1: float, log_beta2: float, eps: float,
    GRAD: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, COPY: tl.constexpr, FOLLOW_COPY: tl.constexpr,
    ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One step of Adam, or of Lion if there is no second moment. Nothing is written if ``scale`` is not finite.

    Columns 2 to 7 of the table hold the addresses of the master, the gradient, the first and the second moment, the
    16-bit copy and the step count. Column 8 holds a seed.
    """
    factor = tl.load(scale)
    row, start, left = _locate(table, rows, 9, BLOCK)
    rates = (lr, l2, keep, beta1, rest1, beta2, rest2, log_beta1, log_beta2, eps)
    if tl.abs(factor) < float("inf"):
        if left >= BLOCK:
            _update_block(row, start, None, factor, rates, GRAD, FIRST, SECOND, COPY, FOLLOW_COPY, ALIGNED, BLOCK)
        else:
            mask = tl.arange(0, BLOCK) < left
            _update_block(row, start, mask, factor, rates, GRAD, FIRST, SECOND, COPY, FOLLOW_COPY, ALIGNED, BLOCK)


@triton.jit(do_not_specialize=["rows"])
def squares(
    table: tl.tensor, rows: int, sums: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Write each block's sum of squares, which is not finite if an element is not. Column 2 has the address."""
    row, start, left = _locate(table, rows, 3, BLOCK)
    pointers = _block(row + 2, start, TYPE, ALIGNED, BLOCK)
    if left >= BLOCK:
        x = tl.load(pointers).to(tl.float32)
    else:
        x = tl.load(pointers, tl.arange(0, BLOCK) < left, 0.0).to(tl.float32)
    tl.store(sums + tl.program_id(0), tl.sum(x * x))
