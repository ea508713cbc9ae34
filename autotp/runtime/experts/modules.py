"""The call of a module of experts, under ep or cp."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.errors import UsageError
from autotp.core.layout import ExpertLayout, experts_of, layout_of
from autotp.core.replicas import plain_gradient
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import SHARD, encode
from autotp.passes.context.moves import Mover
from autotp.planner.costs.expert_splits import dealt
from autotp.planner.experts import Experts
from autotp.runtime.context import Context, own_random_stream
from autotp.runtime.tensors.distributions import Stripes
from autotp.runtime.tensors.outputs import whole
from autotp.runtime.tensors.split_tensor import own_part, stripe_of, wrap

from .exchange import Stack, through_experts

AROUND = "_autotp_around"  # a keyword for a module's call: a function that takes its forward and the arguments
_FEWEST_ROWS = 2  # a graph for any number of rows does not take fewer
Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class HeldExperts:
    """The experts that this rank holds of one module. Its weights read as those alone, and only while it runs."""

    def __init__(self, module: nn.Module, experts: Experts, context: Context) -> None:
        self.module = module
        self.experts = experts
        self.context = context
        layout = layout_of(next(module.parameters()))
        is_dealt = isinstance(layout, ExpertLayout) and layout.is_dealt_over_tp
        self.tp_parts = context.mesh["tp"].size if is_dealt else 1
        self.held = experts_of(context.mesh.ep.rank, context.mesh.ep.size, experts.count // self.tp_parts)
        self.is_readable = context.mesh.ep.size == 1

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return internals.temporarily(self, is_readable=True)

    def own_part(self, stack: Tensor) -> Tensor:
        """The entries for this rank's experts, of a tensor that has one for each expert."""
        if self.tp_parts > 1:
            stack = SHARD(whole(stack), encode(dealt(self.experts.count, self.tp_parts), self.context.tp_group))
        return stack[self.held.start : self.held.stop]

    def __call__(self, run: Run, args: tuple[Any, ...], kwargs: dict[str, Any], around: Callable[..., Tensor]) -> Any:
        """``run`` calls the module itself. ``around(call, args)`` may give ``call`` only some of this rank's rows."""
        names = self.experts.arguments
        if len(args) + len(kwargs) != len(names) or kwargs.keys() != set(names[len(args) :]):
            if self.context.mesh.ep.size == 1:
                return run(args, kwargs)
            raise UsageError(f"under ep, {type(self.module).__name__} must be called with just {', '.join(names)}")
        args = (*args, *(kwargs[name] for name in names[len(args) :]))
        tokens, chosen, factors = self.experts.as_routed(args)
        stripe = stripe_of(tokens)
        if factors is not None and stripe and stripe.dim == 0:
            result = self._on_stripe(run, around, stripe, tokens, chosen, factors)
        elif self.context.mesh.ep.size == 1:
            return run(args, {})
        elif factors is None:
            result = self._on_all_ranks(run, whole(tokens), whole(chosen), None)
        else:
            result = around(lambda *routed: self._on_all_ranks(run, *map(whole, routed)), (tokens, chosen, factors))
        return result if args[0].ndim == 2 else result.view(*args[0].shape[:-1], -1)

    def _on_stripe(self, run: Run, around: Callable[..., Tensor], stripe: Any, *routed: Tensor) -> Tensor:
        """Each rank has a term of the weights' gradients. ZeRO takes their mean, so inside they are scaled up."""
        context = self.context
        ranks = context.mesh["cp"].size
        tokens, chosen, factors = (whole(own_part(x, Stripes(stripe), context)) for x in routed)
        tokens, factors = (_WithGradient.apply(x, lambda grad: grad / ranks) for x in (tokens, factors))

        def compute(tokens: Tensor, chosen: Tensor, factors: Tensor) -> Tensor:
            if context.mesh.ep.size > 1:
                return self._on_all_ranks(run, tokens, chosen, factors)
            routing = (chosen, factors) if self.experts.form == "routed" else (factors, chosen)
            return whole(run((tokens, *routing), {}))

        result = whole(around(compute, (tokens, chosen, factors)))
        mover = Mover(context.cp_group)
        result = _WithGradient.apply(result, lambda grad: mover.without_padding(grad, stripe) * ranks)
        return wrap(result, Stripes(stripe), context)

    def _on_all_ranks(self, run: Run, tokens: Tensor, chosen: Tensor, factors: Tensor | None) -> Tensor:
        if factors is None:
            factors, chunks = tokens.new_ones(chosen.shape), 1
        else:
            hides_exchange = torch.is_grad_enabled() and not tokens.is_cpu
            chunks = self.context.options.chunks or (2 if hides_exchange else 1)
        compute = functools.partial(self._compute, run)
        mesh, tp = self.context.mesh, self.context.tp_group
        if self.tp_parts == 1:
            return through_experts(tokens, chosen, factors, Stack(self.experts.count), compute, mesh.ep, chunks)

        # Each rank of the tp group gets a term of the result, and of the arguments' gradients.
        tokens, factors = (_WithGradient.apply(x, tp.all_reduce) for x in (tokens, factors))
        with self._unlike_other_tp_ranks(tokens.device):
            stack = Stack(self.experts.count, tp.size, tp.rank)
            term = through_experts(tokens, chosen, factors, stack, compute, mesh.ep, chunks)
        return _Summed.apply(term, tp.all_reduce)

    @contextlib.contextmanager
    def _unlike_other_tp_ranks(self, device: torch.device) -> Iterator[None]:
        """They make their own choices, and draw different amounts of random numbers."""
        context = self.context
        with internals.temporarily(context, on_own_experts=True), own_random_stream(device, context.tp_group.rank):
            yield

    def _compute(self, run: Run, tokens: Tensor, token_of_choice: Tensor, chosen: Tensor, factors: Tensor) -> Tensor:
        """With hardly any tokens it runs on made-up ones too, so that backward is the same on every rank."""
        count = len(tokens)
        is_padded = count < _FEWEST_ROWS and not self.experts.form.startswith("even")
        if is_padded:
            tokens = torch.cat([tokens, tokens.new_ones(_FEWEST_ROWS, tokens.shape[1])])
            made_up = torch.arange(count, count + _FEWEST_ROWS, device=tokens.device)
            token_of_choice = torch.cat([token_of_choice, made_up])
            chosen, factors = (torch.cat([x, x.new_zeros(_FEWEST_ROWS)]) for x in (chosen, factors))
        tensors = (tokens, token_of_choice, chosen, factors)
        for tensor in tensors:
            internals.expect_any_size(tensor, 0)
        with self.reading(), self.experts.counting(self.module, len(self.held)):
            result = whole(run((self.experts, len(self.held), *tensors), {AROUND: _for_each_token}))
        return result[:count] if is_padded else result


def _for_each_token(
    forward: Callable[..., Tensor],
    experts: Experts,
    held: int,
    tokens: Tensor,
    token_of_choice: Tensor,
    *routing: Tensor,
) -> Tensor:
    """The sum over each token's choices. It is compiled with the module, so that tp reduces only the sums."""
    rows = experts.call(forward, held, tokens.index_select(0, token_of_choice), *routing)
    wide = torch.promote_types(rows.dtype, torch.float32)
    sums = torch.zeros(len(tokens), rows.shape[1], dtype=wide, device=rows.device)
    return sums.index_add(0, token_of_choice, rows.to(wide)).to(rows.dtype)


class _WithGradient(torch.autograd.Function):
    """Leaves a tensor as it is, and changes its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.change = change
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.change(grad), None


class _Summed(torch.autograd.Function):
    """The sum of the ranks' terms. Each term's gradient is the sum's."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, all_reduce: Callable[[Tensor], Tensor]) -> Tensor:
        return all_reduce(term)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return plain_gradient(grad), None
