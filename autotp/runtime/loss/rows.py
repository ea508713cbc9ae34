"""Read and write the rows of some tokens, in a tensor that has all tokens along ``dim``."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from autotp.passes.spans import Spans


def take_rows(tensor: Tensor, rows: Spans, dim: int) -> Tensor:
    """The rows, as a view if they are consecutive."""
    if rows.count == tensor.shape[dim]:
        return tensor
    if len(rows.spans) == 1:
        start, _ = rows.spans[0]
        return tensor.narrow(dim, start, rows.count)
    return tensor.index_select(dim, _indices(rows, tensor.device))


def put_rows(tensor: Tensor, rows: Spans, dim: int, values: Tensor) -> None:
    if len(rows.spans) == 1:
        take_rows(tensor, rows, dim).copy_(values)
    else:
        tensor.index_copy_(dim, _indices(rows, tensor.device), values)


def spread_rows(values: Tensor, rows: Spans, dim: int, tokens: int) -> Tensor:
    """A tensor for all ``tokens``, with ``values`` at their rows and zeros at the others."""
    if rows.count == tokens:
        return values
    result = values.new_zeros(*values.shape[:dim], tokens, *values.shape[dim + 1 :])
    put_rows(result, rows, dim, values)
    return result


@functools.lru_cache(maxsize=16)
def _indices(rows: Spans, device: torch.device) -> Tensor:
    """The numbers of the rows. They are made on the device, since a copy from the host would wait for it."""
    _, end = rows.spans[-1]
    everything = torch.arange(end, device=device)
    return torch.cat([everything[start:stop] for start, stop in rows])
