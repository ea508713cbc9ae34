"""Run one op that has a striped operand, with the choices that the context-parallel pass would make."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from autotp.passes import choices
from autotp.passes import torch_internals as internals
from autotp.passes.call import as_list, replaced
from autotp.passes.context.choosing import Choice, Setting, choose, on_whole_tensors, tokens_given_up
from autotp.passes.context.local import run_local
from autotp.passes.context.moves import Mover
from autotp.passes.context.stripes import Spread, Stripe
from autotp.passes.context.token_rules import token_rule
from autotp.passes.kernel_operands import run_kernel
from autotp.passes.placement import PARTIAL, WHOLE
from autotp.passes.rules.attention_rules import ATTENTION
from autotp.passes.strategy import is_random
from autotp.runtime import slow_paths
from autotp.runtime.context import own_random_stream

from .piece_holder import dim_order
from .decisions import Described, describe
from .on_pieces import Dispatch


@functools.lru_cache(maxsize=4096)
def _choose(described: Described, spreads: tuple[tuple[str, Spread], ...], setting: Setting) -> Choice:
    return choose(described.call, token_rule(described.call), dict(spreads), setting)


class StripedDispatch(Dispatch):
    """One call of an op. ``result_class`` is ``Striped``."""

    result_class: Any

    def run(self) -> Any:
        """``NotImplemented`` for a view or a write that needs all tokens in the operand's own memory."""
        striped: dict[str, Any] = {name: x for name, x in self.split.items() if isinstance(x, self.result_class)}
        spreads = {name: striped[name].spread if name in striped else WHOLE for name in self.operands}
        aliased = [name for name in self.written + self.viewed if name in striped]
        if any(spread != WHOLE for spread in spreads.values()) and not (self._obstacle() or self.writes_others):
            described = describe(self.op, self.arguments, self.operands)
            choice = _choose(described, tuple(spreads.items()), self._setting(spreads))
            if choice != on_whole_tensors(described.call) and self._keeps_memory(choice, spreads):
                return self._run_on_stripes(described, choice, spreads)
            if described.call.name in ATTENTION:
                self.context.slow_paths.warn_of_gather(self.op, slow_paths.ATTENDS_TO_ALL)
        if aliased:
            for name in aliased:
                striped[name].gather_memory()
            return NotImplemented
        wholes = {name: tensor.spread_as(WHOLE) for name, tensor in striped.items()}
        return run_kernel(self.op, replaced(self.arguments, wholes))

    def _setting(self, spreads: Mapping[str, Spread]) -> Setting:
        tokens = [spread for spread in spreads.values() if isinstance(spread, Stripe) and spread.of_tokens]
        return self.context.cp_setting(tuple(dict.fromkeys(tokens)))

    def _keeps_memory(self, choice: Choice, spreads: Mapping[str, Spread]) -> bool:
        """Whether a write would land in the operand's own stripe, and a view would be of that stripe."""
        aliased = self.written + self.viewed
        if any(choice.operands[name] != spreads[name] for name in aliased):
            return False
        return not aliased or all(isinstance(result, Stripe) for result in choice.results)

    def _run_on_stripes(self, described: Described, choice: Choice, spreads: Mapping[str, Spread]) -> Any:
        context, call = self.context, described.call
        mover = Mover(context.cp_group)
        local = {}
        for name, tensor in self.operands.items():
            wanted = choice.operands[name]
            is_striped = isinstance(tensor, self.result_class)
            local[name] = tensor.spread_as(wanted) if is_striped else mover.move(tensor, WHOLE, wanted)  # type: ignore[attr-defined]
            if name in choice.summands and isinstance(wanted, Stripe):
                local[name] = mover.without_padding(local[name], wanted)
        arguments = replaced(self.arguments, local)
        device = next(iter(local.values())).device
        draws = is_random(call) and not call.is_backward
        with own_random_stream(device, mover.group.rank) if draws else contextlib.nullcontext():
            result = run_local(call, choice, mover, arguments)
        if self.written:
            if result is not local["self"]:
                local["self"].copy_(result)
            torch.autograd.graph.increment_version(local["self"])  # a compiled region may have saved this stripe
            return self.operands["self"]
        if self._must_agree(arguments, local):
            result = choices.agreed_result(arguments, result, context.tp_group)
        back_to = [tokens_given_up(call, choice, spreads, index) for index in range(len(call.results))]
        results = zip(as_list(result), choice.results, back_to, described.likes, strict=True)
        outputs = [self._striped_output(*each) for each in results]
        return type(result)(outputs) if isinstance(result, (list, tuple)) else outputs[0]

    def _must_agree(self, arguments: dict[str, Any], local: Mapping[str, Tensor]) -> bool:
        """Whether each rank of the tp group has made a discrete choice for itself."""
        if self.context.mesh["tp"].size == 1 or not choices.is_choice(self.op, arguments):
            return False
        return all(map(internals.has_own_memory, local.values()))

    def _striped_output(self, x: Any, spread: Spread, tokens: Stripe | None, like: Any) -> Any:
        """What the caller gets for one result. A sum is reduced at once, and tokens that were traded come back."""
        if not isinstance(x, Tensor) or spread == WHOLE:
            return x
        if self.viewed:
            view = self.result_class.from_stripe(x, spread, self.context, like)
            view._memory = self.split[self.viewed[0]]._memory
            view._memory.has_views = True
            return view
        target = WHOLE if spread == PARTIAL else spread
        if not (isinstance(spread, Stripe) and spread.of_tokens):
            target = tokens or target
        x = Mover(self.context.cp_group).move(x, spread, target)
        if target == WHOLE:
            return x
        order = dim_order(like)  # so that a view that is valid for the whole is valid for the stripe
        x = x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])
        return self.result_class.from_stripe(x, target, self.context, like)
