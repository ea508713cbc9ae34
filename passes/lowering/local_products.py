"""Run grouped and float8 products on one rank's pieces, which need not be aligned as the kernels want them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..call import Arguments, as_list, members, replaced
from ..rules.product_rules import GROUPED, GROUPED_BACKWARD, GROUPED_FORMS, SCALED, SCALED_GROUPED, scale_names
from .site import Site, lowering

_ALIGNMENT = 16  # bytes between the rows or columns of a matrix


@lowering(*GROUPED, GROUPED_BACKWARD)
def _grouped(site: Site, args: Arguments) -> Any:
    if site.strategy.factor != "e" or "offs" not in site.call.operands:
        return _run_grouped(site, args)
    left, right, *_ = site.call.operands
    if args[left].ndim == 3:  # the transpose has its rows sorted by expert
        transposed = args | {left: args[right].T, right: args[left].mT}
        return _own_experts(site, transposed).T.contiguous()
    return _own_experts(site, args)


def _own_experts(site: Site, args: Arguments) -> Any:
    """A grouped product for this rank's experts. Their rows go first, and the kernel leaves the others unset."""
    left, right, *_ = site.call.operands
    sums_rows = args[right].ndim == 2  # as the experts' gradient does, with the rows along left's columns
    ends = args["offs"]
    piece = site.piece(site.call["offs"].shape[0])
    experts = torch.cat([torch.arange(start, stop, device=ends.device) for start, stop in piece])
    row_count = args[left].shape[1] if sums_rows else args[left].shape[0]
    rows = torch.arange(row_count, device=ends.device, dtype=ends.dtype)
    expert_of_row = torch.searchsorted(ends, rows, right=True)
    held = (expert_of_row[:, None] == experts).any(1)
    order = (~held).to(torch.uint8).sort(stable=True).indices

    with_rows = (right if sums_rows else left, "grad_output", "left_scale")
    changes = {name: args[name].index_select(0, order) for name in with_rows if args.get(name) is not None}
    if sums_rows:
        changes[left] = args[left].T.index_select(0, order).T
    counts = torch.diff(ends, prepend=ends.new_zeros(1))[experts]
    changes["offs"] = counts.cumsum(0, dtype=ends.dtype)
    result = _run_grouped(site, args | changes)
    if sums_rows:
        return result
    by_row, *rest = as_list(result)
    by_row = torch.where(held[:, None], by_row.index_select(0, order.argsort()), 0)
    return (by_row, *rest) if rest else by_row


def _run_grouped(site: Site, args: Arguments) -> Any:
    if site.call.name != "_grouped_mm":
        return site.run(args)
    return _run_aligned(site, args, GROUPED_FORMS[args["self"].ndim, args["mat2"].ndim], "mkn")


@lowering(*SCALED_GROUPED)
def _scaled_grouped(site: Site, args: Arguments) -> Tensor:
    form = GROUPED_FORMS[args["self"].ndim, args["mat2"].ndim]
    is_tiled = form[2] == "emn" and "offs" in site.call.operands  # each group's scales follow the last group's
    scales = _scales(site, args)
    for name, factor, letters in zip(scales, "mn", form, strict=False):
        scale = scales[name]
        if factor in letters and is_tiled:
            scale = padded(scale.reshape(args["offs"].shape[0], -1), -1, _ALIGNMENT).flatten()
        elif factor in letters:
            scale = padded(scale, -1, _ALIGNMENT)
        scales[name] = scale.contiguous()
    return _run_aligned(site, replaced(args, scales), form, "mkn")


@lowering(*SCALED)
def _scaled(site: Site, args: Arguments) -> Tensor:
    """Only the cut factor is padded: the rows may be any number, and what is not cut was aligned already."""
    vectors = _scales(site, args)
    if args["bias"] is not None:
        vectors["bias"] = args["bias"]
    factor = str(site.strategy.factor)
    if factor == "n":
        for name in vectors:
            if site.strategy.operands[name].cut:
                vectors[name] = padded(vectors[name], -1, _ALIGNMENT)
    vectors = {name: vector.contiguous() for name, vector in vectors.items()}
    return _run_aligned(site, replaced(args, vectors), ("mk", "kn", "mn"), "" if factor == "m" else factor)


def _scales(site: Site, args: Arguments) -> dict[str, Tensor]:
    tensors = dict(members(args, lambda value: isinstance(value, Tensor)))
    return {name: tensors[name] for name in scale_names(site.call)}


def _run_aligned(site: Site, args: Arguments, form: tuple[str, str, str], factors: str) -> Tensor:
    """Pad these ``factors`` with zeros, and take the padding off the result. ``form`` names the dimensions."""
    left_letters, right_letters, result_letters = form
    left, right = args["self"], args["mat2"]
    lengths = dict(zip(left_letters + right_letters, [*left.shape, *right.shape], strict=True))
    # Float8 kernels take one layout. The others keep theirs, as groups may not end inside an aligned span.
    is_float8 = left.itemsize == 1
    unit = _ALIGNMENT // left.itemsize
    matrices = {
        "self": aligned(left, left_letters, factors, unit, by_column=not is_float8 and _is_by_column(left)),
        "mat2": aligned(right, right_letters, factors, unit, by_column=is_float8 or _is_by_column(right)),
    }
    result = site.run(args, **matrices)
    for dim, letter in enumerate(result_letters):
        if letter in factors:
            result = result.narrow(dim, 0, lengths[letter])
    return result.contiguous()


def _is_by_column(matrix: Tensor) -> bool:
    return matrix.stride(-1) != 1 and matrix.stride(-2) == 1


def aligned(matrix: Tensor, letters: str, factors: str, unit: int, by_column: bool) -> Tensor:
    """The matrix, padded along ``factors`` and dense by rows or by columns."""
    if by_column:
        transposed_letters = letters[:-2] + letters[-1] + letters[-2]
        return aligned(matrix.mT, transposed_letters, factors, unit, by_column=False).mT
    for dim, letter in enumerate(letters):
        if letter in factors:
            matrix = padded(matrix, dim, unit)
    return matrix.contiguous()


def padded(x: Tensor, dim: int, unit: int) -> Tensor:
    """``x`` with zeros up to a multiple of ``unit``. Float8 has no kernel for that, so its bytes are padded."""
    missing = -x.shape[dim] % unit
    if not missing:
        return x
    later_dims = x.ndim - 1 - dim % x.ndim
    widths = [0, 0] * later_dims + [0, missing]
    if x.itemsize == 1:
        return torch.constant_pad_nd(x.view(torch.uint8), widths).view(x.dtype)
    return torch.constant_pad_nd(x, widths)
