"""Test a rule by running its op on pieces, one rank after another, and comparing with the whole op."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..call import as_list, members, replaced
from ..placement import WHOLE, Cut, Placement, cut, deal
from ..redistribute import Group, redistribute
from ..rules.notation import RuleError
from ..rules.rule import Factor, Rule
from ..spans import Spans
from ..strategy import Strategy, build
from .local_ops import run_users_op
from .site import Site


def check_factors(rule: Rule, whole_result: Any, tolerance: float | None) -> list[Factor]:
    """Raise ``RuleError`` for the first factor whose pieces do not give ``whole_result``. Returns the factors."""
    sizes = _factor_sizes(rule)
    for factor, size in sizes.items():
        if size < 2:
            raise RuleError(f"the factor {factor!r} has the size {size} in this example, so it cannot be tested")
        for along in _awkward_cuts(size):
            strategy = build(rule, {}, factor, along)
            assert strategy is not None, "a rule from text allows every disjoint cut"
            try:
                _compare(rule, strategy, as_list(whole_result), tolerance)
            except Exception as error:  # a difference, or whatever the op raises on a piece
                pieces = " | ".join(map(str, along.over(size)))
                problem = f"the factor {factor!r} is wrong. With its indices cut into {pieces}, {_describe(error)}"
                raise RuleError(problem) from error
    return list(sizes)


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, RuleError) else f"the op raised {type(error).__name__}: {error}"


def _factor_sizes(rule: Rule) -> dict[Factor, int]:
    sizes: dict[Factor, int] = {}
    for name, dims in rule.operands.items():
        for factor, size in zip(dims, rule.call.operands[name].sizes, strict=False):
            if factor is not None:
                sizes[factor] = max(size, sizes.get(factor, 0))
    return sizes


def _awkward_cuts(size: int) -> Iterator[Cut]:
    """A plan may cut anywhere, so these are uneven, out of order and scattered."""
    head, tail = Spans.span(0, 1), Spans.span(1, size)
    evens = Spans.of((index, index + 1) for index in range(0, size, 2))
    odds = Spans.span(0, size) - evens
    cuts = [deal(size, min(size, 3)), cut(size, (tail, head)), cut(size, (evens, odds))]
    yield from filter(None, dict.fromkeys(cuts))


def _compare(rule: Rule, strategy: Strategy, wholes: list[Any], tolerance: float | None) -> None:
    assert strategy.cut is not None
    ranks = len(strategy.cut.pieces)
    groups = [Group("", rank, ranks) for rank in range(ranks)]
    results_by_rank = [_run_on(group, rule, strategy) for group in groups]
    for index, whole in enumerate(wholes):
        if whole is not None:
            pieces = [results[index] for results in results_by_rank]
            _compare_result(index, pieces, strategy.results[index], whole, groups, tolerance)


def _run_on(group: Group, rule: Rule, strategy: Strategy) -> list[Any]:
    """Taking a piece of a whole tensor needs no collective, so ``group`` needs no process group."""
    given = rule.call.given
    pieces = {}
    for name, whole in members(given, lambda value: isinstance(value, Tensor)):
        pieces[name] = redistribute(whole, WHOLE, strategy.operands[name], group)
    return as_list(run_users_op(Site(rule.call, strategy, group), replaced(given, pieces)))


def _compare_result(
    index: int, pieces: list[Tensor], placement: Placement, whole: Tensor, groups: list[Group], tolerance: float | None
) -> None:
    for group, piece in zip(groups, pieces, strict=True):
        shape = placement.local_shape(whole.shape, group.rank)
        if list(piece.shape) != shape:
            raise RuleError(f"result {index} has the shape {list(piece.shape)} where {shape} is expected")
    allowed = _allowed_error(whole, tolerance)
    if placement.partial:
        total = torch.stack(pieces).sum(0).to(whole.dtype)
        _require_close(total, whole, allowed, f"the sum of the ranks' result {index}")
        return
    for group, piece in zip(groups, pieces, strict=True):
        _require_close(piece, redistribute(whole, WHOLE, placement, group), allowed, f"a piece of result {index}")


def _allowed_error(whole: Tensor, tolerance: float | None) -> float:
    """It is a share of the largest element, because a sum in another order rounds a small element by as much."""
    if not (whole.is_floating_point() or whole.is_complex()) or whole.numel() == 0:
        return 0.0
    if tolerance is None:
        roundings = 4 if whole.itemsize <= 2 else 256
        tolerance = roundings * torch.finfo(whole.dtype).eps
    return tolerance * _widened(whole).abs().nan_to_num(posinf=0.0).max().item()


def _widened(x: Tensor) -> Tensor:
    return x.cpu() if x.is_complex() else x.cpu().double()


def _require_close(actual: Tensor, expected: Tensor, allowed: float, what: str) -> None:
    actual, expected = _widened(actual), _widened(expected)
    if not torch.allclose(actual, expected, rtol=0, atol=allowed, equal_nan=True):
        error = (actual - expected).abs().max().item()
        raise RuleError(f"{what} differs from the whole op's by {error:.3g}, where {allowed:.3g} is allowed")
