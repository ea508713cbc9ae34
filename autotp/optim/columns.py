"""The columns of a whole parameter, that is the indices of its last dimension, as a rank's shard sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core.layout import layout_of


def _frame(parameter: Tensor) -> tuple[int, Tensor, int]:
    """The number of whole columns, the one that each column of the piece is, and where the shard starts in a row."""
    layout = layout_of(parameter)
    shape = (layout.shape if layout else parameter.shape) or (1,)
    held = torch.arange(shape[-1])
    if layout and layout.placement.cut and layout.placement.dim == len(shape) - 1:
        spans = layout.placement.cut.over(shape[-1])[layout.mesh["tp"].rank]
        held = torch.cat([held[start:stop] for start, stop in spans])
    return shape[-1], held, layout.span().start % max(len(held), 1) if layout else 0


def scores(grads: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """For each parameter, the sum of absolute gradients in each whole column. Every rank must call this."""
    sums = {}
    for parameter, grad in grads.items():
        layout, (count, held, offset) = layout_of(parameter), _frame(parameter)
        sums[parameter] = torch.zeros(count, dtype=torch.float64)
        for part in filter(Tensor.numel, layout.owned(grad) if layout else [grad]):
            rows = torch.nn.functional.pad(part.reshape(-1), (offset, -(offset + part.numel()) % len(held)))
            sums[parameter].index_add_(0, held, rows.abs_().view(-1, len(held)).sum(0).double())
    spread = {p: layout for p in grads if (layout := layout_of(p)) and layout.mesh.size > 1}
    if spread:
        packed = torch.cat([sums[p] for p in spread])
        dist.all_reduce(packed, group=next(iter(spread.values())).mesh.world_host)
        sums |= zip(spread, packed.split([len(sums[p]) for p in spread]), strict=True)
    return sums


def positions(parameter: Tensor, chosen: Sequence[int]) -> Tensor:
    """Where the chosen columns lie in the flattened shard."""
    _, held, offset = _frame(parameter)
    local = torch.isin(held, torch.tensor(chosen, dtype=torch.long)).nonzero().flatten()
    flat = (torch.arange(-offset, parameter.numel(), max(len(held), 1))[:, None] + local).flatten()
    return flat[(flat >= 0) & (flat < parameter.numel())].to(torch.int32 if parameter.numel() < 2**31 else torch.long)
