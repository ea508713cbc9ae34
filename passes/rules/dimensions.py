"""Helpers for the rules that number their factors: dimension ``k`` of a tensor has the factor ``k``."""

from __future__ import annotations

from collections.abc import Collection

from ..call import Call
from .rule import Dims, Factor, Part


def whole_at(ndim: int, whole: Collection[int]) -> Dims:
    """The factors of a tensor whose dimensions ``whole`` cannot be cut."""
    return [None if dim in whole else dim for dim in range(ndim)]


def dropping(ndim: int, gone: Collection[int]) -> Dims:
    """The factors of a tensor that has lost the dimensions ``gone``."""
    return [dim for dim in range(ndim) if dim not in gone]


def replacing(dims: Dims, dim: int, entry: Factor | Part | None) -> Dims:
    return [*dims[:dim], entry, *dims[dim + 1 :]]


def dim_argument(call: Call, ndim: int | None = None) -> int:
    """The argument ``dim``, counted from the left among ``ndim`` dimensions, by default the first operand's."""
    if ndim is None:
        ndim = call.first.ndim
    return int(call["dim"]) % max(ndim, 1)


def dims_argument(call: Call, name: str = "dim") -> list[int]:
    """The dimensions of the first operand that an argument names. If it names none, it means all."""
    given = call.arguments.get(name)
    if isinstance(given, int):
        given = [given]
    elif not given:
        given = range(call.first.ndim)
    return [dim % max(call.first.ndim, 1) for dim in given]
