"""The columns of a whole parameter, that is the indices of its last dimension, as a rank's shard sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core.layout import layout_of


class _Frame(NamedTuple):
    """How a rank's flat shard lies in the columns of its parameter."""

    whole_columns: int
    held: Tensor  # for each column of the piece, the whole column that it is
    offset: int  # how far into a row of the piece the shard starts


def _frame(parameter: Tensor) -> _Frame:
    layout = layout_of(parameter)
    shape = layout.shape if layout else parameter.shape
    whole_columns = shape[-1] if shape else 1
    held = torch.arange(whole_columns)
    if layout is None:
        return _Frame(whole_columns, held, offset=0)
    if layout.placement.cut and layout.placement.dim == len(shape) - 1:
        spans = layout.placement.cut.over(whole_columns)[layout.mesh["tp"].rank]
        held = torch.cat([held[start:stop] for start, stop in spans])
    return _Frame(whole_columns, held, offset=layout.span().start % max(len(held), 1))


def scores(grads: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """For each parameter, the sum of absolute gradients in each whole column. Every rank must call this."""
    sums = {parameter: _own_scores(parameter, grad) for parameter, grad in grads.items()}
    spread = []  # the parameters of which other ranks hold parts
    group = None
    for parameter in grads:
        layout = layout_of(parameter)
        if layout and layout.mesh.size > 1:
            spread.append(parameter)
            group = group or layout.mesh.world.host_group
    if spread:
        packed = torch.cat([sums[parameter] for parameter in spread])
        dist.all_reduce(packed, group=group)
        totals = packed.split([len(sums[parameter]) for parameter in spread])
        sums.update(zip(spread, totals, strict=True))
    return sums


def _own_scores(parameter: Tensor, grad: Tensor) -> Tensor:
    """What this rank adds to ``scores``."""
    layout = layout_of(parameter)
    whole_columns, held, offset = _frame(parameter)
    sums = torch.zeros(whole_columns, dtype=torch.float64)
    parts = layout.owned(grad) if layout else [grad]
    for part in filter(Tensor.numel, parts):
        to_end_of_row = -(offset + part.numel()) % len(held)
        rows = torch.nn.functional.pad(part.reshape(-1), (offset, to_end_of_row)).view(-1, len(held))
        sums.index_add_(0, held, rows.abs_().sum(0).double())
    return sums


def positions(parameter: Tensor, chosen: Sequence[int]) -> Tensor:
    """Where the chosen columns lie in the flattened shard."""
    _, held, offset = _frame(parameter)
    size = parameter.numel()
    in_a_row = torch.isin(held, torch.tensor(chosen, dtype=torch.long)).nonzero().flatten()
    row_starts = torch.arange(-offset, size, max(len(held), 1))
    candidates = (row_starts[:, None] + in_a_row).flatten()
    inside = candidates[(candidates >= 0) & (candidates < size)]
    return inside.to(torch.int32 if size < 2**31 else torch.long)
