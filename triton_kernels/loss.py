# mypy: ignore-errors
"""What lies between the products of a head and its loss: a chunk of logits, read once and then overwritten.

A row is one token's logits over this rank's part of the vocabulary. It has ``WIDTH`` of them and is padded to
``STRIDE``, a multiple of 16, so that every access moves 16 bytes whatever the width. The loss sees
``outer * tanh(inner * logit)`` if ``CAPPED``, and otherwise ``outer * logit``.
"""

from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The hyperbolic tangent from ``exp``, which every backend has, and by a series where that would cancel."""
    decay = tl.exp(-2 * tl.abs(x))
    size = (1 - decay) / (1 + decay)
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15)))
    return tl.where(square < 1 / 64, series, tl.where(x < 0, -size, size))


@triton.jit
def _scores(logits: tl.tensor, inner: float, outer: float, CAPPED: tl.constexpr) -> tl.tensor:
    if CAPPED:
        return outer * _tanh(inner * logits.to(tl.float32))
    else:
        return outer * logits.to(tl.float32)


@triton.jit
def _finite_peak(peak: tl.tensor) -> tl.tensor:
    """What to subtract before ``exp``. Scores that are all masked with -inf must give 0, not NaN."""
    return tl.where(peak == float("-inf"), 0.0, peak)


@triton.jit(do_not_specialize=["targets", "out", "out_stride", "first"])
def statistics(
    logits: tl.tensor, targets: tl.tensor, out: tl.tensor, out_stride: int, first: int, inner: float, outer: float,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write each row's log-sum-exp, its target's score or 0 if another rank has that, and its sum.

    Each program takes one row. ``first`` is the vocabulary's index of column 0.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    peak = tl.full((), float("-inf"), tl.float32)
    masses = tl.zeros((BLOCK,), tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = _scores(tl.load(logits + columns, columns < STRIDE, 0.0), inner, outer, CAPPED)
        sums += tl.where(columns < WIDTH, scores, 0.0)
        scores = tl.where(columns < WIDTH, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        shift = _finite_peak(new_peak)
        masses = masses * tl.exp(peak - shift) + tl.exp(scores - shift)
        peak = new_peak
    target = tl.load(targets + row) - first
    held = (target >= 0) & (target < WIDTH)
    picked = _scores(tl.load(logits + target, held, 0.0), inner, outer, CAPPED)
    out_stride = out_stride.to(tl.int64)
    tl.store(out + row, _finite_peak(peak) + tl.log(tl.sum(masses)))
    tl.store(out + out_stride + row, picked)
    tl.store(out + 2 * out_stride + row, tl.sum(sums))


@triton.jit(do_not_specialize=["targets", "partials", "partials_stride", "grads", "grads_stride", "first"])
def gradient(
    logits: tl.tensor, targets: tl.tensor, partials: tl.tensor, partials_stride: int, grads: tl.tensor,
    grads_stride: int, first: int, inner: float, outer: float,
    RANKS: tl.constexpr, RANKS_BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, CAPPED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Replace the logits by their gradient, given ``grads`` of the three statistics.

    Each program takes one block of a row. ``partials`` has each rank's log-sum-exp of each row.
    """
    BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # the rows that were read last are still in the cache
    row = (program // BLOCKS).to(tl.int64)
    columns = (program % BLOCKS) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + row * STRIDE + columns
    values = tl.load(pointers, columns < STRIDE, 0.0).to(tl.float32)

    ranks = tl.arange(0, RANKS_BLOCK)
    parts = tl.load(partials + ranks.to(tl.int64) * partials_stride + row, ranks < RANKS, float("-inf"))
    peak = _finite_peak(tl.max(parts))
    log_sum_exp = peak + tl.log(tl.sum(tl.exp(parts - peak)))
    grads_stride = grads_stride.to(tl.int64)
    grad_log_sum_exp = tl.load(grads + row)
    grad_picked = tl.load(grads + grads_stride + row)
    grad_sum = tl.load(grads + 2 * grads_stride + row)
    target = (tl.load(targets + row) - first).to(tl.int32)

    if CAPPED:
        values = _tanh(inner * values)
        slope = outer * inner * (1 - values * values)
    else:
        slope = outer
    grad = grad_log_sum_exp * tl.exp(outer * values - log_sum_exp) + grad_sum
    grad += tl.where(columns == target, grad_picked, 0.0)
    tl.store(pointers, (grad * slope).to(logits.dtype.element_ty), columns < STRIDE)


@triton.jit
def rescale(
    source: tl.tensor, out: tl.tensor, factor: tl.tensor, count: tl.int64, IN_PLACE: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """``out = source * factor``, multiplied in float32. In place, a factor of 1 touches no memory."""
    scale = tl.load(factor)
    is_needed = scale != 1 if IN_PLACE else True
    if is_needed:
        offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(source + offsets, offsets < count).to(tl.float32)
        tl.store(out + offsets, (values * scale).to(out.dtype.element_ty), offsets < count)
