"""What float8's ops become on one rank. A CPU rounds the operands alike, and multiplies them in a wider type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..lowering.local_products import aligned, padded
from .ops import ABSMAX, FLOAT8_GROUPED_MM, FLOAT8_MM
from .scaling import ALIGNMENT, PRECISE, scale_for, to_float8

aten = torch.ops.aten


def _is_empty(x: Tensor) -> bool:
    """A rank's piece may be. Symbolic sizes are never 0."""
    return any(isinstance(size, int) and size == 0 for size in x.shape)


def _absmax(x: Tensor, dim: list[int]) -> Tensor:
    if _is_empty(x):
        return x.sum(dim, keepdim=True)
    return x.abs().amax(dim, keepdim=True)


def _product(
    left: Tensor,
    right: Tensor,
    left_scale: Tensor,
    right_scale: Tensor,
    left_type: torch.dtype,
    right_type: torch.dtype,
    by_row: bool,
    fast_accumulation: bool,
) -> Tensor:
    dtype, columns = left.dtype, right.shape[1]
    if _is_empty(left) or _is_empty(right):
        return left @ right
    left = to_float8(left, left_scale, left_type)
    # Cast as it lies, an input would be the same node in forward and backward, and be saved in place of its slice.
    right = to_float8(right.T, right_scale.T, right_type).T
    if left.is_cpu:
        return ((left.float() / left_scale) @ (right.float() / right_scale)).to(dtype)

    left = aligned(left, "mk", "k", ALIGNMENT, by_column=False)
    right = aligned(right, "kn", "kn", ALIGNMENT, by_column=True)
    left_factor, right_factor = left_scale.reciprocal(), right_scale.reciprocal()
    if not by_row:
        factors = left_factor.reshape(()), right_factor.reshape(())
        result = aten._scaled_mm(left, right, *factors, None, None, dtype, fast_accumulation)
    elif fast_accumulation:  # this kernel gives only bfloat16
        factors = left_factor.contiguous(), padded(right_factor, 1, ALIGNMENT).contiguous()
        result = aten._scaled_mm(left, right, *factors, None, None, torch.bfloat16, True)
    else:  # it is also slow without fast accumulation, so the scales are applied afterwards
        one = left_factor.new_ones(())
        unscaled = aten._scaled_mm(left, right, one, one, None, None, dtype, False)
        result = unscaled[:, :columns] * left_factor * right_factor
    return result[:, :columns].to(dtype).contiguous()


def _grouped_product(
    left: Tensor, right: Tensor, ends: Tensor, left_scale: Tensor | None, right_scale: Tensor | None
) -> Tensor:
    if _is_empty(left) or _is_empty(right):
        experts = ends.shape if right.ndim == 2 else ()
        return left.new_zeros(*experts, left.shape[0], right.shape[-1])
    if left_scale is None or right_scale is None:
        return _sums_over_groups(left.T, right, ends)
    columns = right.shape[-1]
    left = aligned(to_float8(left, left_scale, PRECISE), "tk", "k", ALIGNMENT, by_column=False)
    right = aligned(to_float8(right, right_scale, PRECISE), "ekn", "kn", ALIGNMENT, by_column=True)
    left_factor, right_factor = left_scale.reciprocal(), padded(right_scale.reciprocal(), 2, ALIGNMENT)
    if left.is_cpu:
        result = aten._grouped_mm(_widened(left, left_factor), _widened(right, right_factor), ends)
    else:
        result = _grouped_kernel(left, right, left_factor[:, 0], right_factor[:, 0], ends)
    return result[:, :columns].contiguous()


def _sums_over_groups(first: Tensor, second: Tensor, ends: Tensor) -> Tensor:
    """``first[rows].T @ second[rows]`` for each group of rows, in which each column has a scale of its own."""
    spread = _SpreadGroups(ends, first.shape[0])
    (left, left_factor), (right, right_factor) = spread.rounded(first), spread.rounded(second)
    if left.is_cpu:
        left, right = _widened(left, left_factor[spread.group]), _widened(right, right_factor[spread.group])
        result = aten._grouped_mm(left.T, right, spread.ends)
    else:
        by_row, by_column = left.T.contiguous(), right.T.contiguous().T
        result = _grouped_kernel(by_row, by_column, left_factor.flatten(), right_factor.flatten(), spread.ends)
    return result[:, : first.shape[1], : second.shape[1]].contiguous()


class _SpreadGroups:
    """Rows that are moved apart, since the kernel sums only over whole blocks of them, and over at least one.

    There is room for any sizes of the groups, so the host need not read them.
    """

    def __init__(self, ends: Tensor, rows: int) -> None:
        sizes = ends - torch.cat([ends.new_zeros(1), ends[:-1]])
        rooms = (sizes // ALIGNMENT + 1) * ALIGNMENT
        self.ends = rooms.cumsum(0, dtype=ends.dtype)
        self._blocks = rows // ALIGNMENT + len(ends)
        places = torch.arange(self._blocks * ALIGNMENT, device=ends.device, dtype=ends.dtype)
        self.group = torch.searchsorted(self.ends, places, right=True).clamp(max=len(ends) - 1)
        within = places - (self.ends - rooms)[self.group]
        self._is_real = within < sizes[self.group]
        self._source = ((ends - sizes)[self.group] + within).clamp(max=rows - 1)

    def rounded(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The rows in float8, and for each group and column the factor that undoes its scale."""
        x = padded(x, 1, ALIGNMENT)
        width = x.shape[1]
        x = torch.where(self._is_real[:, None], x.index_select(0, self._source), 0)
        of_blocks = x.abs().reshape(self._blocks, ALIGNMENT, width).amax(1).float()
        group_of_block = self.group.view(self._blocks, ALIGNMENT)[:, :1].expand(-1, width)
        peaks = of_blocks.new_zeros(len(self.ends), width).scatter_reduce(0, group_of_block, of_blocks, "amax")
        scales = scale_for(peaks, PRECISE, power_of_two=True)
        return to_float8(x, scales[self.group], PRECISE), scales.reciprocal()


def _widened(x: Tensor, factor: Tensor) -> Tensor:
    """This is exact, since the factors are powers of two."""
    return (x.float() * factor).bfloat16()


def _grouped_kernel(left: Tensor, right: Tensor, left_factor: Tensor, right_factor: Tensor, ends: Tensor) -> Tensor:
    factors = left_factor.contiguous(), right_factor.contiguous()
    return aten._scaled_grouped_mm(left, right, *factors, ends, None, None, torch.bfloat16, True)


KERNELS: dict[Any, Callable[..., Tensor]] = {ABSMAX: _absmax, FLOAT8_MM: _product, FLOAT8_GROUPED_MM: _grouped_product}
