"""The sequence-parallel pass: what every rank would compute alike for each token, each computes for a slice of them.

It rides on the tensor-parallel pass. An all-reduce becomes a reduce-scatter, norms, residuals and dropout follow
it on the slice, and an all-gather comes where a product needs all tokens. A slice is a matrix: this rank's piece, as
``chunked.py`` deals it, of the tokens of all sequences in one list. So any batch and length need only views.
``gather_tokens`` and ``slice_tokens`` let a slice cross between regions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from . import torch_internals as internals
from .call import Arguments, Call, as_list, replaced, unnamed
from .chunked import OWN_ROWS, START_GATHER, START_REDUCE_SCATTER, piece_rows
from .extents import Shape, extent
from .movement_rules import RESHAPES
from .randomness import run_on_own_stream
from .redistribute import Group
from .rule import Rule
from .strategy import is_random

_ROWWISE = """_to_copy alias clone detach expand empty_like bernoulli native_dropout native_dropout_backward sum mean
var var_mean native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward"""
_wait = torch.ops._c10d_functional.wait_tensor.default


@torch.library.custom_op("autotp_graph::gather_tokens", mutates_args=())
def gather_tokens(piece: Tensor, ruler: Tensor, ranks: int) -> Tensor:
    """All tokens; ``ruler`` has the shape ``(batch, length, 0)``. Backward: ``slice_tokens``."""
    raise AssertionError("the pass removes this op")


@torch.library.custom_op("autotp_graph::slice_tokens", mutates_args=())
def slice_tokens(whole: Tensor, ruler: Tensor, ranks: int) -> Tensor:
    """This rank's slice. Backward: ``gather_tokens``."""
    raise AssertionError("the pass removes this op")


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.ruler_shape, ctx.ranks = inputs[1].shape, inputs[2]


def _backward(op: Any) -> Any:
    """A ruler made with ``grad.new_empty`` would read the gradient, which would be gathered for it."""
    return lambda ctx, grad: (op(grad, torch.empty(ctx.ruler_shape, device=grad.device), ctx.ranks), None, None)


@gather_tokens.register_fake
def _(piece: Tensor, ruler: Tensor, ranks: int) -> Tensor:
    return piece.new_empty(*ruler.shape[:2], piece.shape[1])


@slice_tokens.register_fake
def _(whole: Tensor, ruler: Tensor, ranks: int) -> Tensor:
    batch, length, width = whole.shape
    return whole.new_empty(piece_rows(batch * length, ranks), width)


gather_tokens.register_autograd(_backward(slice_tokens), setup_context=_remember)
slice_tokens.register_autograd(_backward(gather_tokens), setup_context=_remember)
GATHER_TOKENS = torch.ops.autotp_graph.gather_tokens.default
SLICE_TOKENS = torch.ops.autotp_graph.slice_tokens.default


def slice_of(whole: Tensor, group: Group) -> Tensor:
    return OWN_ROWS(whole.flatten(0, -2), group.rank, group.size, group.chunks)


def all_tokens(piece: Tensor, shape: Sequence[Any], group: Group) -> Tensor:
    """The tensor of this shape, from every rank's slice."""
    return _wait(START_GATHER(piece, math.prod(shape[:-1]), group.size, group.chunks, group.name)).view(shape)


@dataclass(eq=False)
class Sliced:
    """Stands for a tensor that is the same on all ranks. ``piece`` is this rank's slice."""

    piece: Tensor
    shape: tuple[Any, ...]
    whole: Tensor | None = None


class Tokens:
    """The ops on slices, for a graph whose tokens are ``(batch, length)``, or those two flattened."""

    def __init__(self, batch: Any, length: Any, group: Group, exact_rng: bool) -> None:
        self.batch, self.length, self.group, self.exact_rng = batch, length, group, exact_rng
        self.rows = piece_rows(batch * length, group.size)
        self._leads = ((extent(batch), extent(length)), (extent(batch * length),))

    def has(self, shape: Shape) -> bool:
        return shape[:-1] in self._leads

    def scatter(self, partial: Tensor) -> Sliced:
        group = self.group
        started = START_REDUCE_SCATTER(partial.flatten(0, -2), [], [], group.size, group.chunks, group.name)
        return Sliced(_wait(started), tuple(partial.shape))

    def piece(self, x: Tensor | Sliced) -> Tensor:
        return x.piece if isinstance(x, Sliced) else slice_of(x, self.group)

    def whole(self, x: Any) -> Any:
        if isinstance(x, Sliced) and x.whole is None:
            with internals.new_nodes() as made:
                x.whole = all_tokens(x.piece, x.shape, self.group)
            for node in made:  # backward keeps the slice, and gathers again
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        return x.whole if isinstance(x, Sliced) else x

    def can_run(self, rule: Rule | None) -> bool:
        """Whether the op treats each token by itself, or sums over all of them."""
        if rule is None:
            return False
        call = rule.call
        if call.name in RESHAPES:
            return self.has(call.first.shape) and self.has(call.result.shape)
        if (
            not (torch.Tag.pointwise in call.op.tags or call.name in _ROWWISE.split())
            or internals.schema_of(call.op).is_mutable
        ):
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
            return Sliced(piece, self._whole_shape(call.result.ndim, piece.shape[-1]))
        sums, local = any(spec and not self.has(spec.shape) for spec in call.results), {}
        for name, x in operands.items():
            if self.has(call.operands[name].shape):
                x = self._without_padding(self.piece(x)) if sums else self.piece(x)
                local[name] = x.view(self._local_shape(call.operands[name].ndim, x.shape[-1]))
        arguments = replaced(arguments, operands | local)
        if call.name == "expand":
            arguments["size"] = self._local_shape(call.result.ndim, arguments["size"][-1])
        args, kwargs = unnamed(call.op, arguments)
        random = is_random(call) and not call.name.endswith("backward")
        result = run_on_own_stream(call.op, args, kwargs, self.group) if random else call.op(*args, **kwargs)
        results = []
        for x, spec in zip(as_list(result), call.results, strict=True):
            if spec and self.has(spec.shape):
                x = Sliced(x.flatten(0, -2), self._whole_shape(x.ndim, x.shape[-1]))
            elif spec:
                x = self.group.all_reduce(x)
            results.append(x)
        return results if isinstance(result, (list, tuple)) else results[0]

    def _whole_shape(self, ndim: int, width: Any) -> tuple[Any, ...]:
        return (self.batch, self.length, width) if ndim == 3 else (self.batch * self.length, width)

    def _local_shape(self, ndim: int, width: Any) -> list[Any]:
        return [1, self.rows, width] if ndim == 3 else [self.rows, width]

    def _without_padding(self, piece: Tensor) -> Tensor:
        """For a sum over the tokens. With a dynamic length, the mask is there whether or not it is needed."""
        tokens = self.batch * self.length
        if isinstance(tokens, int) and tokens % self.group.size == 0:
            return piece
        is_real = slice_of(piece.new_ones(tokens, 1, dtype=torch.bool), self.group)
        return torch.where(is_real, piece, piece.new_zeros(()))
