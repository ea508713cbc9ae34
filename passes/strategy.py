"""Choose how one op runs on the ranks, given how its operands are placed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from .attention_rules import ATTENTION
from .call import Call
from .placement import WHOLE, Cut, Placement, align, cut, place
from .redistribute import routes
from .rule import Factor, Rule, Slot


@dataclass(frozen=True)
class Settings:
    """What the choice depends on besides the op."""

    ranks: int
    exact_rng: bool = False


@dataclass(frozen=True)
class Strategy:
    """With operands placed as ``operands``, the op runs locally and its results are placed as ``results``."""

    operands: Mapping[str, Placement]
    results: Sequence[Placement]
    factor: Factor | None = None
    cut: Cut | None = None
    coupled: bool = False


def is_random(call: Call) -> bool:
    if call.name in ATTENTION:  # the ops of other libraries have no tags
        return bool(call.arguments.get("dropout_p", 0) != 0)
    return torch.Tag.nondeterministic_seeded in call.op.tags and call.arguments.get("dropout_p", 1) != 0


def on_whole_tensors(call: Call) -> Strategy:
    return Strategy(dict.fromkeys(call.operands, WHOLE), [WHOLE] * len(call.results))


def choose(rule: Rule, placements: Mapping[str, Placement], settings: Settings, lazy: Collection[str] = ()) -> Strategy:
    """The strategy that moves the fewest bytes. Only the partial operands named in ``lazy`` may stay unreduced."""

    def price(strategy: Strategy) -> tuple[int, bool, bool]:
        moved = sum(
            rule.call.operands[name].nbytes * len(routes(placements[name], wanted, settings.ranks))
            for name, wanted in strategy.operands.items()
        )
        return moved, any(result.partial for result in strategy.results), strategy.cut is None

    allowed = (
        strategy
        for strategy in candidates(rule, placements, settings)
        if all(
            name in lazy or name in rule.ignored or not (wanted.partial and placements[name].partial)
            for name, wanted in strategy.operands.items()
        )
    )
    return min(allowed, key=price)


def candidates(rule: Rule, placements: Mapping[str, Placement], settings: Settings) -> Iterator[Strategy]:
    found = []
    for factor, along in _cuts(rule, placements):
        if (
            along
            and rule.call.name in ATTENTION
            and is_random(rule.call)
            and (settings.exact_rng or not along.disjoint)
        ):
            continue  # a fused kernel cannot draw a slice of the whole mask
        for group in [(), *rule.linear]:
            if strategy := build(rule, placements, factor, along, group):
                found.append(strategy)
    yield from (s for s in found if rule.pinned is None or s.operands[rule.pinned] == placements[rule.pinned])


def _cuts(rule: Rule, placements: Mapping[str, Placement]) -> Iterator[tuple[Factor | None, Cut | None]]:
    """For each factor, the cut that all operands can supply and then each one's own; last, no cut."""
    lifted: dict[Factor, list[Cut]] = {}
    for name, placement in placements.items():
        if found := rule.lift(name, placement):
            lifted.setdefault(found[0], []).append(found[1])
    for factor, cuts in lifted.items():
        common = cuts[0]
        for other in cuts[1:]:
            if other != common and (pair := align(common, other)):
                pieces = tuple(a & b for a, b in zip(pair[0].pieces, pair[1].pieces, strict=True))
                common = cut(pair[0].size, pieces, pair[0].inner) or common
        yield from ((factor, along) for along in dict.fromkeys([common, *cuts]) if along.covers)
    yield None, None


def build(
    rule: Rule, placements: Mapping[str, Placement], factor: Factor | None, along: Cut | None, sums: Sequence[str] = ()
) -> Strategy | None:
    """Cut ``factor`` and treat the operands ``sums`` as partial, if that gives the op's result."""
    results: list[Slot] = list(range(len(rule.call.results)))
    coupled = along is not None and factor in rule.coupled
    apart = along is not None and factor in rule.apart
    if along:
        if (coupled or apart) and (sums or not (along.disjoint or rule.idempotent)):
            return None
        if factor in rule.summed and not sums:
            return None
        # A rank's share of a sum covers only its own piece, so it cannot feed the other ranks' pieces.
        passes = any(rule.dim_of(slot, factor) is not None for slot in results)
        if (passes or factor not in rule.summed) and any(rule.dim_of(name, factor) is None for name in sums):
            return None
    placed: dict[Slot, Placement] = {}
    for slot in [*rule.call.operands, *results]:
        projected = rule.project(slot, factor, along) if along else WHOLE
        if projected is None or (projected.cut and not projected.cut.covers):
            return None
        partial = slot in sums if isinstance(slot, str) else (bool(sums) or apart) and rule.spec(slot) is not None
        placed[slot] = place(projected.cut, projected.dim, partial)
    operands = {name: placements[name] if name in rule.ignored else placed[name] for name in rule.call.operands}
    return Strategy(operands, [placed[slot] for slot in results], factor, along, coupled)
