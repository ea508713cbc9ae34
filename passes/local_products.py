"""Run grouped and float8 products on one rank's pieces, which need not be aligned as the kernels want them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .call import Arguments, as_list, members, replaced
from .product_rules import GROUPED, GROUPED_BACKWARD, GROUPED_FORMS, SCALED, SCALED_GROUPED, scale_names
from .site import Site, lowering

_ALIGNMENT = 16  # bytes between the rows or columns of a matrix


@lowering(*GROUPED, GROUPED_BACKWARD)
def _grouped(site: Site, a: Arguments) -> Any:
    if site.strategy.factor != "e" or "offs" not in site.call.operands:
        return _run_grouped(site, a)
    left, right, *_ = site.call.operands
    if a[left].ndim == 3:  # the transpose has its rows sorted by expert
        return _own_experts(site, a | {left: a[right].T, right: a[left].mT}).T.contiguous()
    return _own_experts(site, a)


def _own_experts(site: Site, a: Arguments) -> Any:
    """This rank's experts' rows go first. The kernel leaves the results of the others unset."""
    left, right, *_ = site.call.operands
    ends, flat = a["offs"], a[right].ndim == 2
    mine = torch.cat([torch.arange(*span, device=ends.device) for span in site.piece(site.call["offs"].shape[0])])
    rows = torch.arange(a[left].shape[flat], device=ends.device, dtype=ends.dtype)
    held = (torch.searchsorted(ends, rows, right=True)[:, None] == mine).any(1)
    order = (~held).to(torch.uint8).sort(stable=True).indices
    changes = {name: a[name].index_select(0, order) for name in (right if flat else left, "grad_output") if name in a}
    changes |= {left: a[left].T.index_select(0, order).T} if flat else {}
    counts = torch.diff(ends, prepend=ends.new_zeros(1))[mine]
    result = _run_grouped(site, a | changes | {"offs": counts.cumsum(0, dtype=ends.dtype)})
    if flat:
        return result
    first, *rest = as_list(result)
    first = torch.where(held[:, None], first.index_select(0, order.argsort()), 0)
    return (first, *rest) if rest else first


def _run_grouped(site: Site, a: Arguments) -> Any:
    if site.call.name != "_grouped_mm":
        return site.run(a)
    return _run_aligned(site, a, GROUPED_FORMS[a["self"].ndim, a["mat2"].ndim], "mkn")


@lowering(*SCALED_GROUPED)
def _scaled_grouped(site: Site, a: Arguments) -> Tensor:
    form, scales = GROUPED_FORMS[a["self"].ndim, a["mat2"].ndim], _scales(site, a)
    groups = a["offs"].shape[0] if form[2] == "emn" and "offs" in site.call.operands else None
    for name, factor, letters in zip(scales, "mn", form, strict=False):
        scale = scales[name]
        if factor in letters and groups is not None:
            scale = _padded(scale.reshape(groups, -1), -1, _ALIGNMENT).flatten()
        elif factor in letters:
            scale = _padded(scale, -1, _ALIGNMENT)
        scales[name] = scale.contiguous()
    return _run_aligned(site, replaced(a, scales), form, "mkn")


@lowering(*SCALED)
def _scaled(site: Site, a: Arguments) -> Tensor:
    """The rows may be any number, and what is not cut was aligned in the whole product."""
    vectors, factor = _scales(site, a), site.strategy.factor
    if a["bias"] is not None:
        vectors["bias"] = a["bias"]
    if factor == "n":
        along_columns = [name for name in list(vectors)[1:] if site.strategy.operands[name].cut]
        vectors |= {name: _padded(vectors[name], -1, _ALIGNMENT) for name in along_columns}
    vectors = {name: vector.contiguous() for name, vector in vectors.items()}
    return _run_aligned(site, replaced(a, vectors), ("mk", "kn", "mn"), "" if factor == "m" else str(factor))


def _scales(site: Site, a: Arguments) -> dict[str, Tensor]:
    tensors = dict(members(a, lambda value: isinstance(value, Tensor)))
    return {name: tensors[name] for name in scale_names(site.call)}


def _run_aligned(site: Site, a: Arguments, form: tuple[str, str, str], factors: str) -> Tensor:
    """Pad these ``factors`` with zeros, and take the padding off the result. ``form`` names the dimensions."""
    unit, is_float8 = _ALIGNMENT // a["self"].itemsize, a["self"].itemsize == 1
    matrices, lengths = dict[str, Tensor](), dict[str, int]()
    for name, letters in zip(("self", "mat2"), form, strict=False):
        matrix = a[name]
        lengths |= dict(zip(letters, matrix.shape, strict=True))
        # Float8 kernels take one layout. The others keep theirs, as groups may not end inside an aligned run.
        by_column = name == "mat2" if is_float8 else matrix.stride(-1) != 1 and matrix.stride(-2) == 1
        if by_column:
            matrix, letters = matrix.mT, letters[:-2] + letters[-1] + letters[-2]
        for dim, letter in enumerate(letters):
            matrix = _padded(matrix, dim, unit) if letter in factors else matrix
        matrices[name] = matrix.contiguous().mT if by_column else matrix.contiguous()
    result = site.run(a, **matrices)
    for dim, letter in enumerate(form[2]):
        result = result.narrow(dim, 0, lengths[letter]) if letter in factors else result
    return result.contiguous()


def _padded(x: Tensor, dim: int, unit: int) -> Tensor:
    """With zeros up to a multiple of ``unit``. Float8 has no kernel for that, so its bytes are padded."""
    missing = -x.shape[dim] % unit
    if not missing:
        return x
    widths = [0, 0] * (x.ndim - 1 - dim % x.ndim) + [0, missing]
    if x.itemsize == 1:
        return torch.constant_pad_nd(x.view(torch.uint8), widths).view(x.dtype)
    return torch.constant_pad_nd(x, widths)
