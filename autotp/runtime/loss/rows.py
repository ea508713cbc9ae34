"""Read and write the rows of some tokens, in a tensor that has all tokens along ``dim``."""

from __future__ import annotations

import functools

import numpy
import torch
from numpy import ndarray
from torch import Tensor

from autotp.core.host_copies import upload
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


def numbers_of(rows: Spans) -> ndarray:
    starts, stops = numpy.array(rows.spans).T
    counts = stops - starts
    return numpy.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)


def spans_of(numbers: ndarray) -> Spans:
    """Rising row numbers as spans."""
    numbers = numbers.flatten()
    has_gap_after = numpy.diff(numbers) != 1
    starts, ends = numbers[numpy.append(True, has_gap_after)], numbers[numpy.append(has_gap_after, True)]
    return Spans(tuple(zip(starts.tolist(), (ends + 1).tolist(), strict=True)))


@functools.lru_cache(maxsize=16)
def _indices(rows: Spans, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return upload(torch.from_numpy(numbers_of(rows)), device)
