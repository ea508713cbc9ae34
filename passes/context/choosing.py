"""Choose how one op runs in a cp group, given what each rank holds of its operands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..call import Call, Spec
from ..extents import quotient
from ..placement import PARTIAL, WHOLE
from ..rules.attention_rules import ATTENTION, HEADS_FIRST
from ..rules.product_rules import FLOAT8
from ..rules.rule import Reshape, Rule, Slot
from ..strategy import Settings, Strategy, is_random, on_whole_tensors
from .attention import can_stripe_queries, queries_rule
from .stripes import Spread, Stripe


def choose(call: Call, rule: Rule | None, spreads: Mapping[str, Spread], settings: Settings) -> Strategy:
    """Keep some operand's stripe. Failing that, trade it for one that the op can take; failing that, gather."""
    striped = {name: spread for name, spread in spreads.items() if isinstance(spread, Stripe)}
    if rule is None or (settings.exact_rng and is_random(call)):
        return on_whole_tensors(call)
    if call.name in HEADS_FIRST:
        return _for_attention(rule, spreads, settings)
    if rule.pinned:  # it must meet what forward met, as to redraw a dropout mask
        pinned = spreads[rule.pinned]
        return (isinstance(pinned, Stripe) and follow(rule, rule.pinned, pinned)) or on_whole_tensors(call)
    kept = [follow(rule, name, stripe) for name, stripe in striped.items()]
    if any(kept):
        if call.name in ("mm", "addmm", FLOAT8):  # a layer's product, where whatever was traded may go back to tokens
            kept += [
                follow(rule, name, tokens) for name in striped for tokens in _as_rows(call.operands[name], settings)
            ]
        return min(filter(None, kept), key=lambda strategy: _price(call, strategy, spreads, settings))
    tradable = [name for name in striped if call.operands[name].dtype.is_floating_point and name not in rule.ignored]
    if tradable:
        largest = max(tradable, key=lambda name: call.operands[name].nbytes)
        if strategy := _trade(rule, largest, settings):
            return strategy
    return on_whole_tensors(call)


def _as_rows(matrix: Spec, settings: Settings) -> list[Stripe]:
    """The stripes that a matrix has if its rows are the tokens of all sequences."""
    stripes = (replace(tokens, dim=0, inner=1) for tokens in settings.tokens)
    return [stripe for stripe in stripes if matrix.ndim == 2 and stripe.fits(matrix.shape[0])]


def _price(
    call: Call, strategy: Strategy, spreads: Mapping[str, Spread], settings: Settings
) -> tuple[bool, float, bool]:
    """A sum over the ranks for each token comes last; that of a weight's gradient is free. Then fewest bytes."""
    moved = 0.0
    for name, wanted in strategy.operands.items():
        if spreads[name] not in (WHOLE, wanted):
            is_traded = isinstance(spreads[name], Stripe) and isinstance(wanted, Stripe)
            moved += call.operands[name].nbytes / (settings.ranks if is_traded else 1)
    is_of_tokens = any(isinstance(wanted, Stripe) and wanted.of_tokens for wanted in strategy.operands.values())
    results = zip(call.results, strategy.results, strict=True)
    sizes = [size for spec, spread in results if spec and spread == PARTIAL for size in spec.shape]
    sums_each_token = any(replace(tokens, inner=1).fits(size) for tokens in settings.tokens for size in sizes)
    return sums_each_token and (bool(moved) or not is_of_tokens), moved, not is_of_tokens


def _trade(rule: Rule, operand: str, settings: Settings) -> Strategy | None:
    """The first other stripe of this operand on which the op runs without a sum."""
    for stripe in _stripes_for(rule, operand, settings):
        strategy = follow(rule, operand, stripe)
        if strategy and (PARTIAL not in strategy.results or rule.call.is_backward):
            return strategy
    return None


def _stripes_for(rule: Rule, operand: str, settings: Settings) -> Iterator[Stripe]:
    """Tokens first. Then other dimensions from the left, dealt in turn, so that tp's cut of them still lines up."""
    spec = rule.call.operands[operand]
    for dim, size in enumerate(spec.shape):
        yield from (replace(tokens, dim=dim, inner=1) for tokens in settings.tokens if size == tokens.length)
    for dim, size in enumerate(spec.shape):
        factor = rule.factor_at(operand, dim)
        repeats = (factor is not None and rule.repeats(factor)) or {operand: 1}
        unit = max(repeats.values()) // repeats[operand]  # a key head keeps its query heads together
        shared_by = settings.ranks * (settings.tp if rule.call.name in ATTENTION else 1)
        if isinstance(size, int) and size % (unit * shared_by) == 0:
            yield Stripe.even(dim, settings.ranks, unit)


def _for_attention(rule: Rule, spreads: Mapping[str, Spread], settings: Settings) -> Strategy:
    """Trade tokens for heads, or else keep the queries' stripe and gather keys and values.

    A mask has a row for each query, and is striped as they are. Backward comes to the same strategy as forward did.
    """
    call = rule.call
    tokens = next((each for each in settings.tokens if each.length == call["query"].shape[2]), None)
    if call.is_backward and spreads["logsumexp"] == WHOLE:
        return on_whole_tensors(call)
    by_heads = _trade(rule, "query", settings)
    by_queries = None
    if tokens and can_stripe_queries(call):
        by_queries = follow(queries_rule(call), "query", replace(tokens, dim=2, inner=1))
    has_mask = "attn_mask" in call.operands or "attn_bias" in call.operands
    trades_keys = by_heads is not None and by_heads.operands["key"] != WHOLE  # a lone key head is gathered anyway
    first, second = (by_heads, by_queries) if trades_keys and not has_mask else (by_queries, by_heads)
    return first or second or on_whole_tensors(call)


def follow(rule: Rule, slot: Slot, stripe: Stripe) -> Strategy | None:
    """The strategy under which this operand or result has this stripe, if the op can run that way."""
    call = rule.call
    if isinstance(rule, Reshape):
        old, new = call.first.shape, call.result.shape
        operand, result = (stripe.reshaped(new, old), stripe) if slot == 0 else (stripe, stripe.reshaped(old, new))
        return Strategy({"self": operand}, [result]) if operand and result else None
    factor = rule.factor_at(slot, stripe.dim)
    repeats = None if factor is None or factor == "v" else rule.repeats(factor)  # "v" is indexed, as a table's rows are
    if repeats is None or factor in rule.coupled or factor in rule.apart:
        return None

    spreads: dict[Slot, Spread] = {}
    for other, repeat in repeats.items():
        inner = quotient(stripe.inner * repeats[slot], repeat)
        dim = rule.dim_of(other, factor)
        if inner is None or dim is None:
            return None
        spreads[other] = replace(stripe, dim=dim, inner=inner)
    operands = {name: spreads.get(name, WHOLE) for name in call.operands}
    is_summed = factor in rule.summed
    results = [spreads.get(index, _unstriped(spec, is_summed)) for index, spec in enumerate(call.results)]
    if PARTIAL not in results:
        return Strategy(operands, results, factor)
    summands = next((group for group in rule.linear if all(name in spreads for name in group)), None)
    return None if summands is None else Strategy(operands, results, factor, summands=summands)


def _unstriped(result: Spec | None, is_summed: bool) -> Spread:
    return PARTIAL if is_summed and result is not None and result.numel > 0 else WHOLE


def passing_on(rule: Rule, spreads: Mapping[str, Spread]) -> Strategy | None:
    """The strategy under which partial sums pass through the op unreduced, if it is linear in them."""
    call = rule.call
    partial = {name for name, spread in spreads.items() if spread == PARTIAL}
    group = next((group for group in rule.linear if partial <= set(group)), None)
    if group is None or rule.rounds:
        return None
    operands = {name: PARTIAL if name in group else WHOLE for name in call.operands}
    return Strategy(operands, [PARTIAL if spec else WHOLE for spec in call.results])


def tokens_given_up(call: Call, strategy: Strategy, spreads: Mapping[str, Spread], index: int) -> Stripe | None:
    """An operand's stripe of the tokens, if the op could not keep it and the result at this position has room for it.

    Attention's statistics stay as they are, for its backward.
    """
    result = call.results[index]
    if result is None or (call.name in ATTENTION and not call.is_backward and index > 0):
        return None
    for name, spread in spreads.items():
        was_given_up = isinstance(spread, Stripe) and spread.of_tokens and strategy.operands[name] != spread
        if was_given_up and result.shape[spread.dim : spread.dim + 1] == (call.operands[name].shape[spread.dim],):
            return spread  # type: ignore[return-value]
    return None
