"""Choose how one op runs on the ranks, given how its operands are placed."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from .call import Call
from .placement import WHOLE, Cut, Placement, align, cut, place
from .redistribute import routes
from .rules.attention_rules import ATTENTION
from .rules.rule import Factor, Rule, Slot

Held = TypeVar("Held")  # what a rank has of a tensor: tp's ``Placement``, or cp's ``Spread``


@dataclass(frozen=True)
class Settings:
    """What the choice depends on besides the op."""

    ranks: int
    exact_rng: bool = False
    tp: int = 1  # for cp: the ranks that go on to divide each stripe
    tokens: Sequence[Any] = ()  # for cp: the stripes of tokens that are known to be in use


@dataclass(frozen=True)
class Strategy(Generic[Held]):
    """With operands placed as ``operands``, the op runs locally and its results are placed as ``results``."""

    operands: Mapping[str, Held]
    results: Sequence[Held]
    factor: Factor | None = None
    cut: Cut | None = None
    coupled: bool = False
    summands: Collection[str] = ()  # for cp: the operands whose padding must be zero


def is_random(call: Call) -> bool:
    """Whether this call draws random numbers."""
    if call.name in ATTENTION:  # the ops of other libraries have no tags
        return bool(call.arguments.get("dropout_p", 0) != 0)
    return torch.Tag.nondeterministic_seeded in call.op.tags and call.arguments.get("dropout_p", 1) != 0


def on_whole_tensors(call: Call) -> Strategy:
    return Strategy(dict.fromkeys(call.operands, WHOLE), [WHOLE] * len(call.results))


def choose(rule: Rule, placements: Mapping[str, Placement], settings: Settings, lazy: Collection[str] = ()) -> Strategy:
    """The strategy that moves the fewest bytes. Only the partial operands named in ``lazy`` may stay unreduced."""

    def is_allowed(strategy: Strategy) -> bool:
        unreduced = [name for name, wanted in strategy.operands.items() if wanted.partial and placements[name].partial]
        return all((name in lazy and not rule.rounds) or name in rule.ignored for name in unreduced)

    def price(strategy: Strategy) -> tuple[int, bool, bool]:
        """Fewest bytes first; then results that need no reduction; then work on pieces."""
        moved = 0
        for name, wanted in strategy.operands.items():
            moved += rule.call.operands[name].nbytes * len(routes(placements[name], wanted, settings.ranks))
        return moved, any(result.partial for result in strategy.results), strategy.cut is None

    return min(filter(is_allowed, candidates(rule, placements, settings)), key=price)


def candidates(rule: Rule, placements: Mapping[str, Placement], settings: Settings) -> Iterator[Strategy]:
    """Every strategy that follows a cut of some operand, and then those that cut nothing."""
    draws_in_kernel = rule.call.name in ATTENTION and is_random(rule.call)
    for factor, along in _cuts(rule, placements):
        if along and draws_in_kernel and (settings.exact_rng or not along.disjoint):
            continue  # a fused kernel cannot draw a slice of the whole mask
        for sums in [(), *rule.linear]:
            strategy = build(rule, placements, factor, along, sums)
            if strategy and (rule.pinned is None or strategy.operands[rule.pinned] == placements[rule.pinned]):
                yield strategy


def _cuts(rule: Rule, placements: Mapping[str, Placement]) -> Iterator[tuple[Factor | None, Cut | None]]:
    """For each factor, the cut that all operands can supply and then each one's own; last, no cut."""
    cuts_by_factor: dict[Factor, list[Cut]] = {}
    for name, placement in placements.items():
        if lifted := rule.lift(name, placement):
            factor, along = lifted
            cuts_by_factor.setdefault(factor, []).append(along)
    for factor, cuts in cuts_by_factor.items():
        common = functools.reduce(_intersection, cuts)
        for along in dict.fromkeys([common, *cuts]):
            if along.covers:
                yield factor, along
    yield None, None


def _intersection(first: Cut, second: Cut) -> Cut:
    """What each rank holds under both cuts. If they cannot be compared, it is the first."""
    aligned = None if first == second else align(first, second)
    if aligned is None:
        return first
    left, right = aligned
    pieces = tuple(ours & theirs for ours, theirs in zip(left.pieces, right.pieces, strict=True))
    return cut(left.size, pieces, left.inner) or first


def build(
    rule: Rule, placements: Mapping[str, Placement], factor: Factor | None, along: Cut | None, sums: Sequence[str] = ()
) -> Strategy | None:
    """The strategy that cuts ``factor`` and takes the operands ``sums`` partial, if that gives the op's result."""
    if along and not _may_cut(rule, factor, along, sums):
        return None

    def placed(slot: Slot, partial: bool) -> Placement | None:
        projected = rule.project(slot, factor, along) if along else WHOLE
        if projected is None or (projected.cut and not projected.cut.covers):
            return None
        return place(projected.cut, projected.dim, partial)

    operands = {}
    for name in rule.call.operands:
        placement = placed(name, partial=name in sums)
        if placement is None:
            return None
        operands[name] = placements[name] if name in rule.ignored else placement

    gives_terms = bool(sums) or (along is not None and factor in rule.apart)
    results = []
    for index, spec in enumerate(rule.call.results):
        placement = placed(index, partial=gives_terms and spec is not None)
        if placement is None:
            return None
        results.append(placement)
    return Strategy(operands, results, factor, along, coupled=along is not None and factor in rule.coupled)


def _may_cut(rule: Rule, factor: Factor, along: Cut, sums: Sequence[str]) -> bool:
    """Whether the ranks' results together count every term of the op exactly once."""
    if factor in rule.coupled or factor in rule.apart:
        counts_twice = not along.disjoint and not rule.idempotent
        if sums or counts_twice:
            return False
    if factor in rule.summed and not sums:
        return False
    reaches_a_result = any(rule.dim_of(index, factor) is not None for index in range(len(rule.call.results)))
    if factor in rule.summed and not reaches_a_result:
        return True
    # A rank's share of a sum covers only its own piece, so it cannot feed the other ranks' pieces.
    return all(rule.dim_of(name, factor) is not None for name in sums)
