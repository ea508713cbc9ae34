"""Arithmetic on sizes that may be symbolic. It never adds a shape guard."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import sympy
import torch

Extent = Any  # an int, or a sympy expression under dynamic shapes
Shape = tuple[Extent, ...]

_UNKNOWN_SIZE = 64  # stands in for a data-dependent size when costs are compared


def extent(size: int | torch.SymInt) -> Extent:
    """A tensor's size in a form that can be compared and hashed."""
    return _plain(size.node.expr) if isinstance(size, torch.SymInt) else size


def estimate(size: int | torch.SymInt) -> int:
    """The size seen while tracing, which is the same on every rank."""
    if isinstance(size, torch.SymInt):
        return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)
    return size


def product(sizes: Iterable[Extent]) -> Extent:
    return _plain(math.prod(sizes))


@functools.lru_cache(maxsize=4096)
def ratio(numerator: Extent, denominator: Extent) -> sympy.Expr:
    return sympy.cancel(sympy.sympify(numerator) / denominator)


def quotient(numerator: Extent, denominator: Extent) -> Extent | None:
    """``numerator / denominator`` if it is whole for every value of the symbols."""
    if isinstance(numerator, int) and isinstance(denominator, int):
        return numerator // denominator if denominator and numerator % denominator == 0 else None
    result = ratio(numerator, denominator)
    return _plain(result) if result.is_integer else None


def divide_rounding_up(count: Any, divisor: int) -> Any:
    return (count + divisor - 1) // divisor


def _plain(size: Extent) -> Extent:
    return int(size) if isinstance(size, sympy.Integer) else size
