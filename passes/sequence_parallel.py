"""The sequence-parallel pass: what every rank would compute alike for each token, each computes for a slice of them.

It rides on the tensor-parallel pass. An all-reduce becomes a reduce-scatter, norms, residuals and dropout follow
it on the slice, and an all-gather comes where a product needs all tokens. Slices are padded to one length, so any
length works with one graph. ``gather_tokens`` and ``slice_tokens`` let a slice cross between regions.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from .call import Arguments, Call, as_list, replaced, unnamed
from .extents import Shape, extent
from .placement import Placement, cut, place
from .randomness import run_on_own_stream
from .redistribute import Group
from .rule import Rule
from .rules import RESHAPES
from .runs import Runs
from .strategy import is_random
from .torch_internals import new_nodes

_ROWWISE = """_to_copy alias clone detach expand empty_like bernoulli native_dropout native_dropout_backward sum mean
var var_mean native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"""


def slice_length(length: Any, ranks: int) -> Any:
    return (length + ranks - 1) // ranks


def token_placement(length: int, ranks: int) -> Placement:
    """Of a ``(batch, length, width)`` tensor. No slice is empty if ``length`` is at least ``ranks ** 2``."""
    step = slice_length(length, ranks)
    return place(cut(length, tuple(Runs.span(k * step, min((k + 1) * step, length)) for k in range(ranks))), 1)


@torch.library.custom_op("autotp_graph::gather_tokens", mutates_args=())
def gather_tokens(piece: Tensor, ruler: Tensor, ranks: int) -> Tensor:
    """All tokens; ``ruler`` is an empty tensor of their length. Backward: ``slice_tokens``."""
    raise AssertionError("the pass removes this op")


@torch.library.custom_op("autotp_graph::slice_tokens", mutates_args=())
def slice_tokens(whole: Tensor, ruler: Tensor, ranks: int) -> Tensor:
    """This rank's padded slice. Backward: ``gather_tokens``."""
    raise AssertionError("the pass removes this op")


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.length, ctx.ranks = inputs[1].shape[0], inputs[2]


def _backward(op: Any) -> Any:
    return lambda ctx, grad: (op(grad, grad.new_empty(ctx.length, 0), ctx.ranks), None, None)


gather_tokens.register_fake(lambda x, ruler, ranks: x.new_empty(x.shape[0], ruler.shape[0], x.shape[2]))
slice_tokens.register_fake(lambda x, _, ranks: x.new_empty(x.shape[0], slice_length(x.shape[1], ranks), x.shape[2]))
gather_tokens.register_autograd(_backward(slice_tokens), setup_context=_remember)
slice_tokens.register_autograd(_backward(gather_tokens), setup_context=_remember)
GATHER_TOKENS = torch.ops.autotp_graph.gather_tokens.default
SLICE_TOKENS = torch.ops.autotp_graph.slice_tokens.default


@dataclass(eq=False)
class Sliced:
    """Stands for a tensor that is the same on all ranks. ``piece`` is ``(batch, slice, width)``."""

    piece: Tensor
    shape: tuple[Any, ...]
    whole: Tensor | None = None


class Tokens:
    """The ops on slices, for a graph whose tokens are ``(batch, length)``, or those two flattened."""

    def __init__(self, batch: Any, length: Any, group: Group, exact_rng: bool) -> None:
        self.batch, self.length, self.group, self.exact_rng = batch, length, group, exact_rng
        self.step = slice_length(length, group.size)
        self._leads = ((extent(batch), extent(length)), (extent(batch * length),))

    def has(self, shape: Shape) -> bool:
        return shape[:-1] in self._leads

    def scatter(self, partial: Tensor) -> Sliced:
        return Sliced(self.group.reduce_scatter(self._by_rank(partial)), tuple(partial.shape))

    def piece(self, x: Tensor | Sliced) -> Tensor:
        return x.piece if isinstance(x, Sliced) else self._by_rank(x)[self.group.rank]

    def whole(self, x: Any) -> Any:
        if isinstance(x, Sliced) and x.whole is None:
            with new_nodes() as made:
                stacked = self.group.all_gather(x.piece).transpose(0, 1).flatten(1, 2)
                real = torch.arange(
                    self.length, device=stacked.device
                )  # a slice would guard on whether there is padding
                x.whole = stacked.index_select(1, real).view(x.shape)
            for node in made:  # backward keeps the slice, and gathers again
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        return x.whole if isinstance(x, Sliced) else x

    def _by_rank(self, x: Tensor) -> Tensor:
        x, ranks = x.reshape(self.batch, self.length, x.shape[-1]), self.group.size
        padded = torch.constant_pad_nd(x, (0, 0, 0, ranks * self.step - self.length))
        return padded.view(self.batch, ranks, self.step, x.shape[-1]).transpose(0, 1)

    def can_run(self, rule: Rule | None) -> bool:
        """Whether the op treats each token by itself, or sums over all of them."""
        if rule is None:
            return False
        call = rule.call
        if call.name in RESHAPES:
            return self.has(call.first.shape) and self.has(call.result.shape)
        if not (torch.Tag.pointwise in call.op.tags or call.name in _ROWWISE.split()) or call.op._schema.is_mutable:
            return False
        if self.exact_rng and (is_random(call) or call.name == "empty_like"):
            return False
        specs = [*call.operands.values(), *filter(None, call.results)]
        leads = {spec.shape[:-1] for spec in specs if self.has(spec.shape)}
        if len(leads) != 1 or not all(self.has(x.shape) or set(x.shape[:-1]) <= {1} for x in specs):
            return False
        factors = {dim for dim, size in enumerate(leads.pop()) if size != 1}  # these rules number them as dimensions
        summed = call.name != "mean" and factors <= set(rule.summed)
        return all(
            all(rule.dim_of(slot, factor) == factor for factor in factors) if self.has(spec.shape) else summed
            for slot, spec in enumerate(call.results)
            if spec
        ) and factors.isdisjoint(rule.coupled)

    def run(self, call: Call, arguments: Arguments, operands: dict[str, Tensor | Sliced]) -> Any:
        if call.name in RESHAPES:
            piece = self.piece(operands["self"])
            return Sliced(piece, (*self._lead(call.result.ndim, self.length), piece.shape[-1]))
        sums, local = any(spec and not self.has(spec.shape) for spec in call.results), {}
        for name, x in operands.items():
            if self.has(call.operands[name].shape):
                x = self._without_padding(self.piece(x)) if sums else self.piece(x)
                local[name] = x.reshape(*self._lead(call.operands[name].ndim, self.step), x.shape[-1])
        arguments = replaced(arguments, operands | local)
        if call.name == "expand":
            arguments["size"] = [*self._lead(call.result.ndim, self.step), arguments["size"][-1]]
        args, kwargs = unnamed(call.op, arguments)
        random = is_random(call) and not call.name.endswith("backward")
        result = run_on_own_stream(call.op, args, kwargs, self.group) if random else call.op(*args, **kwargs)
        results = [
            x
            if spec is None
            else Sliced(x.reshape(self.batch, self.step, x.shape[-1]), (*self._lead(x.ndim, self.length), x.shape[-1]))
            if self.has(spec.shape)
            else self.group.all_reduce(x)
            for x, spec in zip(as_list(result), call.results, strict=True)
        ]
        return results if isinstance(result, (list, tuple)) else results[0]

    def _lead(self, ndim: int, length: Any) -> tuple[Any, ...]:
        return (self.batch, length) if ndim == 3 else (self.batch * length,)

    def _without_padding(self, piece: Tensor) -> Tensor:
        positions = torch.arange(self.step, device=piece.device) + self.group.rank * self.step
        return torch.where((positions < self.length)[:, None], piece, piece.new_zeros(()))
