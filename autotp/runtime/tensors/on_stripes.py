"""cp's policy for an uncompiled op: the strategy that the context-parallel pass would choose."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from autotp.passes import choices
from autotp.passes import torch_internals as internals
from autotp.passes.call import as_list, replaced
from autotp.passes.context.choosing import choose, tokens_given_up
from autotp.passes.context.local import run_local
from autotp.passes.context.moves import Mover
from autotp.passes.context.stripes import Spread, Stripe
from autotp.passes.context.token_rules import token_rule
from autotp.passes.kernel_operands import run_kernel
from autotp.passes.placement import PARTIAL, WHOLE
from autotp.passes.rules.attention_rules import ATTENTION
from autotp.passes.strategy import Settings, Strategy, is_random, on_whole_tensors
from autotp.runtime import slow_paths
from autotp.runtime.context import own_random_stream

from .decisions import Described, describe
from .dispatch import Dispatch, shaped_as
from .distributions import Stripes


def run(dispatch: Dispatch) -> Any:
    """``NotImplemented`` if no operand is striped, or a view or a write needs all tokens in an operand's memory."""
    held = {name: tensor.distribution for name, tensor in dispatch.split.items()}
    striped = {name: each.spread for name, each in held.items() if isinstance(each, Stripes)}
    if not striped:
        return NotImplemented
    spreads: dict[str, Spread] = dict.fromkeys(dispatch.operands, WHOLE) | striped
    if not (dispatch.obstacle() or dispatch.writes_others):
        described = describe(dispatch.op, dispatch.arguments, dispatch.operands)
        tokens = [spread for spread in striped.values() if isinstance(spread, Stripe) and spread.of_tokens]
        settings = dispatch.context.cp_settings(tuple(dict.fromkeys(tokens)))
        strategy = _choose(described, tuple(spreads.items()), settings)
        if strategy != on_whole_tensors(described.call) and _keeps_aliases(dispatch, strategy, spreads):
            return _run_on_stripes(dispatch, described, strategy, spreads)
        if described.call.name in ATTENTION:
            dispatch.context.slow_paths.warn_of_gather(dispatch.op, slow_paths.ATTENDS_TO_ALL)
    if aliased := [name for name in dispatch.written + dispatch.viewed if name in striped]:
        for name in aliased:
            dispatch.split[name].gather_memory()
        return NotImplemented
    wholes = {name: dispatch.local(name, Stripes(WHOLE)) for name in striped}
    return run_kernel(dispatch.op, replaced(dispatch.arguments, wholes))


@functools.lru_cache(maxsize=4096)
def _choose(described: Described, spreads: tuple[tuple[str, Spread], ...], settings: Settings) -> Strategy[Spread]:
    return choose(described.call, token_rule(described.call), dict(spreads), settings)


def _keeps_aliases(dispatch: Dispatch, strategy: Strategy[Spread], spreads: Mapping[str, Spread]) -> bool:
    """Whether a write would land in the operand's own stripe, and a view would be of that stripe."""
    if dispatch.moves_aliased(strategy, spreads):
        return False
    return not dispatch.aliased or all(isinstance(result, Stripe) for result in strategy.results)


def _run_on_stripes(
    dispatch: Dispatch, described: Described, strategy: Strategy[Spread], spreads: Mapping[str, Spread]
) -> Any:
    context, call = dispatch.context, described.call
    mover = Mover(context.cp_group)
    local = {}
    for name, wanted in strategy.operands.items():
        local[name] = dispatch.local(name, Stripes(wanted))
        if name in strategy.summands and isinstance(wanted, Stripe):
            local[name] = mover.without_padding(local[name], wanted)
    arguments = replaced(dispatch.arguments, local)
    device = next(iter(local.values())).device
    draws = is_random(call) and not call.is_backward
    with own_random_stream(device, mover.group.rank) if draws else contextlib.nullcontext():
        result = run_local(call, strategy, mover, arguments)
    if dispatch.written:
        return dispatch.finish_write(local["self"], result)
    is_choice = context.mesh["tp"].size > 1 and choices.is_choice(dispatch.op, arguments)
    if is_choice and all(map(internals.has_own_memory, local.values())):  # each tp rank has made it for itself
        result = choices.agreed_result(arguments, result, context.tp_group)
    back_to = [tokens_given_up(call, strategy, spreads, index) for index in range(len(call.results))]
    results = zip(as_list(result), strategy.results, back_to, described.likes, strict=True)
    return shaped_as(result, [_output(dispatch, *each) for each in results])


def _output(dispatch: Dispatch, x: Any, spread: Spread, tokens: Stripe | None, like: Any) -> Any:
    """What the caller gets for one result. A sum is reduced at once, and tokens that were traded come back."""
    if not isinstance(x, Tensor) or spread == WHOLE:
        return x
    target = WHOLE if spread == PARTIAL else spread
    if not (dispatch.viewed or (isinstance(spread, Stripe) and spread.of_tokens)):
        target = tokens or target
    x = Mover(dispatch.context.cp_group).move(x, spread, target)
    return x if target == WHOLE else dispatch.result(x, Stripes(target), like)
