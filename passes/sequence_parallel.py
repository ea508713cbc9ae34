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
from .call import Arguments, Call, Spec, as_list, replaced, unnamed
from .extents import Shape, extent
from .kernel_operands import run_kernel
from .lowering.randomness import run_on_own_stream
from .overlap.chunked import OWN_ROWS, START_GATHER, START_REDUCE_SCATTER, piece_rows
from .redistribute import Group
from .rules.movement_rules import RESHAPES
from .rules.rule import Rule
from .strategy import is_random

# Besides the pointwise ops, these may treat each token by itself. Their rules number factors as the dimensions.
_ROWWISE = {
    *("_to_copy", "alias", "clone", "detach", "expand", "empty_like"),
    *("bernoulli", "native_dropout", "native_dropout_backward"),
    *("sum", "mean", "var", "var_mean"),
    *("native_layer_norm", "native_layer_norm_backward", "_fused_rms_norm", "_fused_rms_norm_backward"),
}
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
    _, ruler, ctx.ranks = inputs
    ctx.ruler_shape = ruler.shape


def _backward(op: Any) -> Any:
    """The backward function that runs ``op`` on the gradient."""

    def backward(ctx: Any, grad: Tensor) -> Any:
        # A ruler made with ``grad.new_empty`` would read the gradient, which would be gathered for it.
        ruler = torch.empty(ctx.ruler_shape, device=grad.device)
        return op(grad, ruler, ctx.ranks), None, None

    return backward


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
    """This rank's slice of a tensor that all ranks have."""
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


class SliceOps:
    """The ops on slices, for a graph whose tokens are ``(batch, length)``, or those two flattened."""

    def __init__(self, batch: Any, length: Any, group: Group, exact_rng: bool) -> None:
        self.batch, self.length = batch, length
        self.group = group
        self.exact_rng = exact_rng
        self.rows = piece_rows(batch * length, group.size)
        self._token_shapes = ((extent(batch), extent(length)), (extent(batch * length),))

    def has(self, shape: Shape) -> bool:
        """Whether a tensor of this shape has one row for each token."""
        return shape[:-1] in self._token_shapes

    def scatter(self, partial: Tensor) -> Sliced:
        """This rank's slice of the sum over the ranks."""
        group = self.group
        started = START_REDUCE_SCATTER(partial.flatten(0, -2), [], [], group.size, group.chunks, group.name)
        return Sliced(_wait(started), tuple(partial.shape))

    def piece(self, x: Tensor | Sliced) -> Tensor:
        return x.piece if isinstance(x, Sliced) else slice_of(x, self.group)

    def whole(self, x: Any) -> Any:
        """All tokens of a sliced value, which are gathered only once. Any other value is returned as it is."""
        if not isinstance(x, Sliced):
            return x
        if x.whole is None:
            with internals.new_nodes() as made:
                x.whole = all_tokens(x.piece, x.shape, self.group)
            for node in made:  # backward keeps the slice, and gathers again
                node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        return x.whole

    def can_run(self, rule: Rule | None) -> bool:
        """Whether the op treats each token by itself, or sums over all of them."""
        if rule is None:
            return False
        call = rule.call
        if call.name in RESHAPES:
            return self.has(call.first.shape) and self.has(call.result.shape)
        is_rowwise = torch.Tag.pointwise in call.op.tags or call.name in _ROWWISE
        if not is_rowwise or internals.schema_of(call.op).is_mutable:
            return False
        if self.exact_rng and (is_random(call) or call.name == "empty_like"):
            return False
        factors = self._token_factors(call)
        if factors is None or not factors.isdisjoint(rule.coupled):
            return False
        sums_tokens = call.name != "mean" and factors <= set(rule.summed)
        for index, spec in enumerate(call.results):
            if spec and self.has(spec.shape):
                if any(rule.dim_of(index, factor) != factor for factor in factors):
                    return False
            elif spec and not sums_tokens:
                return False
        return True

    def _token_factors(self, call: Call) -> set[int] | None:
        """The factors that count the tokens. ``None`` unless each tensor has them in one form or broadcasts them."""
        token_shapes = set()
        for spec in [*call.operands.values(), *filter(None, call.results)]:
            if self.has(spec.shape):
                token_shapes.add(spec.shape[:-1])
            elif any(size != 1 for size in spec.shape[:-1]):
                return None
        if len(token_shapes) != 1:
            return None
        return {dim for dim, size in enumerate(token_shapes.pop()) if size != 1}

    def run(self, call: Call, arguments: Arguments, operands: dict[str, Tensor | Sliced], stream: int) -> Any:
        """Run on this rank's slice an op that :meth:`can_run` allows. ``stream`` is as a ``Site``'s."""
        if call.name in RESHAPES:
            piece = self.piece(operands["self"])
            return Sliced(piece, self._whole_shape(call.result.ndim, piece.shape[-1]))
        arguments = replaced(arguments, operands | self._local_operands(call, operands))
        if call.name == "expand":
            arguments["size"] = self._local_shape(call.result.ndim, arguments["size"][-1])
        if is_random(call) and not call.is_backward:
            args, kwargs = unnamed(call.op, arguments)
            result = run_on_own_stream(call.op, args, kwargs, stream * self.group.size + self.group.rank)
        else:
            result = run_kernel(call.op, arguments)
        results = [self._finished(local, spec) for local, spec in zip(as_list(result), call.results, strict=True)]
        return results if isinstance(result, (list, tuple)) else results[0]

    def _local_operands(self, call: Call, operands: dict[str, Tensor | Sliced]) -> dict[str, Tensor]:
        """The slice of each operand that has tokens, with as many dimensions as the op expects."""
        sums_tokens = any(spec and not self.has(spec.shape) for spec in call.results)
        local = {}
        for name, spec in call.operands.items():
            if self.has(spec.shape):
                piece = self.piece(operands[name])
                if sums_tokens:
                    piece = self._without_padding(piece)
                local[name] = piece.view(self._local_shape(spec.ndim, piece.shape[-1]))
        return local

    def _finished(self, local: Any, spec: Spec | None) -> Any:
        """A result with tokens is a slice. One without is this rank's term of a sum over them."""
        if spec is None:
            return local
        if self.has(spec.shape):
            return Sliced(local.flatten(0, -2), self._whole_shape(local.ndim, local.shape[-1]))
        return self.group.all_reduce(local)

    def _whole_shape(self, ndim: int, width: Any) -> tuple[Any, ...]:
        return (self.batch, self.length, width) if ndim == 3 else (self.batch * self.length, width)

    def _local_shape(self, ndim: int, width: Any) -> list[Any]:
        return [1, self.rows, width] if ndim == 3 else [self.rows, width]

    def _without_padding(self, piece: Tensor) -> Tensor:
        """The slice with zeros in its padding. With a dynamic length, the mask is there even if not needed."""
        tokens = self.batch * self.length
        if isinstance(tokens, int) and tokens % self.group.size == 0:
            return piece
        is_real = slice_of(piece.new_ones(tokens, 1, dtype=torch.bool), self.group)
        return torch.where(is_real, piece, piece.new_zeros(()))
