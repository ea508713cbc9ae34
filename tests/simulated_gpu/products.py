"""Matrix products that only CUDA has, or for which it asks more than the CPU does."""

import itertools

import torch

from . import native
from .stand_in import require, stand_in

aten = torch.ops.aten


# A result in float32 from 16-bit operands: aten/src/ATen/native/cuda/Blas.cpp


def _wide_product(left, right, dtype):
    require(left.dtype == right.dtype, "input dtypes must be the same")
    is_widened = dtype == torch.float32 and left.dtype in (torch.float16, torch.bfloat16)
    require(dtype == left.dtype or is_widened, "out_dtype must be the input dtype, or float32 for 16-bit inputs")
    return left.float() @ right.float()


def _stored(values, dtype, out):
    if out is None:
        return values.to(dtype)
    require(out.dtype == dtype, "out_dtype must be the dtype of the provided out tensor")
    return out.resize_(values.shape).copy_(values) if out.shape != values.shape else out.copy_(values)


def product(left, right, dtype, *, out=None):
    return _stored(_wide_product(left, right, dtype), dtype, out)


def added_product(added, left, right, dtype, *, beta=1, alpha=1, out=None):
    require(added.dtype in (dtype, left.dtype), "self dtype must match either out_dtype or mat1 dtype")
    values = alpha * _wide_product(left, right, dtype)
    return _stored(values + beta * added.float() if beta else values, dtype, out)


for _overload in ("dtype", "dtype_out"):
    for _name, _function in {"mm": product, "bmm": product, "addmm": added_product, "baddbmm": added_product}.items():
        stand_in(f"{_name}.{_overload}")(_function)


# Grouped products: ATen/native/GroupedMMUtils.h and cuda/GroupMMCommon.cuh. The CPU kernel checks shapes and strides.


def _groups(left, right, ends):
    """For each group, the indices of its part of the left operand, of the right one and of the result."""
    everything = slice(None)
    if ends is None:
        return [(group, group, group) for group in range(len(left))]
    spans = list(enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()]))))
    if left.ndim == right.ndim:
        return [((everything, span), span, group) for group, span in spans]
    if left.ndim == 2:
        return [(span, group, span) for group, span in spans]
    return [(group, (everything, span), (everything, span)) for group, span in spans]


def _require_groups(left, right, ends):
    for operand in (left, right):
        require(operand.data_ptr() % 16 == 0, "expected data_ptr to be aligned to 16 bytes")
    if ends is None:
        return
    require(ends.is_contiguous(), "the kernel reads the offsets as contiguous")
    sizes = ends.diff(prepend=ends.new_zeros(1))
    divided = {(2, 2): [(left, 1), (right, 0)], (2, 3): [(left, 0)], (3, 2): [(right, 1)]}[left.ndim, right.ndim]
    for operand, dim in divided:
        require((sizes >= 0).all() and sizes.sum() <= operand.shape[dim], "the offsets must ascend within the operand")
        is_aligned = not (sizes[:-1] * operand.stride(dim) * operand.itemsize % 16).any()
        require(is_aligned, "each group must start at a multiple of 16 bytes")
    if left.ndim > right.ndim:  # the groups lie side by side in each row of the bfloat16 result
        require(not (sizes[:-1] % 8).any(), "each group of the result must start at a multiple of 16 bytes")


def _with_rest_undefined(result, left, right, ends):
    """No kernel writes what lies behind the last group."""
    if left.ndim != right.ndim and len(ends):
        (result if left.ndim == 2 else result.mT)[ends[-1] :] = torch.nan
    return result


@stand_in("_grouped_mm")
def grouped_product(left, right, ends=None, bias=None, dtype=None):
    result = aten._grouped_mm(left, right, ends, bias, dtype)
    if left.dtype == right.dtype == torch.bfloat16:
        _require_groups(left, right, ends)
    elif ends is not None:  # other types take a loop on the host, which reads the offsets
        native.wait_for_stream_of_device(native.get_device())
    return _with_rest_undefined(result, left, right, ends)


# float8. torch's shape functions hold the conditions of the CUDA kernels.


def _checked_result(op, *args):
    def without_values(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") if torch.is_tensor(x) else x

    like = op(*map(without_values, args))
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)


@stand_in("_scaled_mm")
def scaled_product(left, right, left_scale, right_scale, bias=None, *rest):
    result = _checked_result(aten._scaled_mm, left, right, left_scale, right_scale, bias, *rest)
    require(left.shape[1] % 16 == 0 and right.shape[1] % 16 == 0, "the right operand's sizes must be multiples of 16")
    values = left.float() @ right.float() * left_scale * right_scale
    return result.copy_(values if bias is None else values + bias)


@stand_in("_scaled_grouped_mm")
def scaled_grouped_product(left, right, left_scales, right_scales, ends=None, *rest):
    require(left.dtype == right.dtype == torch.float8_e4m3fn, "the operands must be float8_e4m3fn")
    require(left.stride(-1) == 1 and right.stride(-2) == 1, "the left operand must be by row, and the right by column")
    _require_groups(left, right, ends)
    result = aten._grouped_mm(left.bfloat16(), right.bfloat16(), ends)  # for its checks and its layout
    if left.ndim == right.ndim == 2:
        left_scales, right_scales = left_scales.view(len(ends), -1), right_scales.view(len(ends), -1)
    for group, (of_left, of_right, of_result) in enumerate(_groups(left, right, ends)):
        rows = left_scales[of_left if left_scales.ndim == 1 else group]
        columns = right_scales[of_right[1] if right_scales.ndim == 1 else group]
        result[of_result] = left[of_left].float() @ right[of_right].float() * rows[:, None] * columns
    return _with_rest_undefined(result, left, right, ends)
