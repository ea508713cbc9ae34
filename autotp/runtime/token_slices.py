"""How a slice of the tokens crosses from one region to the next. Any other code that reads it gets all tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd.function import once_differentiable

from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD
from autotp.passes.chunked import piece_rows
from autotp.passes.placement import WHOLE
from autotp.passes.sequence_parallel import GATHER_TOKENS, SLICE_TOKENS, all_tokens, slice_of

from .async_tp import token_group
from .context import Context
from .split_tensor import SplitTensor


class SlicedTokens(SplitTensor):
    """A ``(batch, length, width)`` tensor of which this rank holds a slice.

    No placement describes a slice, which runs across sequences. So to other code this tensor is whole, and its memory
    is gathered at the first read.
    """

    @staticmethod
    def from_slice(piece: Tensor, shape: Sequence[int], context: Context) -> SlicedTokens:
        return SlicedTokens.of(piece, WHOLE, context, torch.empty(shape, device="meta"))

    @property
    def is_gathered(self) -> bool:
        return self._memory.whole is not None

    @property
    def piece(self) -> Tensor:
        self.gather_memory()
        return super().piece

    def gather_memory(self) -> None:
        if not self.is_gathered:
            memory = self._memory
            memory.whole = all_tokens(memory.piece, memory.shape, token_group(self.context, self.device))

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is not torch.ops.aten.detach.default:  # which checkpointing calls
            return super().__torch_dispatch__(op, types, args, kwargs)
        (x,) = args
        detached = SlicedTokens.of(x._memory.piece, WHOLE, x.context, x)
        detached._memory = x._memory
        return detached


def _own_slice(x: Tensor, context: Context) -> Tensor:
    if isinstance(x, SlicedTokens) and not x.is_gathered:  # once it is gathered, it may have been written to
        return x._memory.piece
    return slice_of(x.placed(WHOLE) if isinstance(x, SplitTensor) else x, token_group(context, x.device))


class _Wrap(torch.autograd.Function):
    """A slice as a tensor of all tokens. Backward: this rank's slice of the gradient."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, shape: Sequence[int], context: Context) -> Tensor:
        ctx.context = context
        return SlicedTokens.from_slice(piece.detach(), shape, context)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _own_slice(grad, ctx.context), None, None


class _Unwrap(torch.autograd.Function):
    """The reverse of ``_Wrap``."""

    @staticmethod
    def forward(ctx: Any, x: SlicedTokens) -> Tensor:
        ctx.shape, ctx.context = x.shape, x.context
        return _own_slice(x, x.context).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return SlicedTokens.from_slice(grad, ctx.shape, ctx.context)


@dataclass
class TokenSlice:
    """A sliced argument as Dynamo sees it."""

    piece: Tensor
    ruler: Tensor
    ranks: int

    @staticmethod
    def of(x: SplitTensor) -> TokenSlice | None:
        if not (isinstance(x, SlicedTokens) and x.ndim == 3):
            return None
        piece = _Unwrap.apply(x)
        return TokenSlice(piece, piece.new_empty(*x.shape[:2], 0), x.context.mesh["tp"].size)

    def gathered(self) -> Tensor:
        batch, length, _ = self.ruler.shape
        internals.assume(self.piece.shape[0] == piece_rows(batch * length, self.ranks))
        return GATHER_TOKENS(self.piece, self.ruler, self.ranks)


def slice_output(module: fx.GraphModule, context: Context) -> Callable[[Sequence[Any]], list[Any]]:
    """If the graph has split weights and returns activations of the shape that it took, have it return their slice.

    The returned function turns the graph's outputs into those that its caller expects.
    """
    graph, tp = module.graph, context.mesh["tp"].size
    output = graph.output_node()
    values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    taken = {_shape(node) for node in graph.nodes if node.op == "placeholder" or node.target is GATHER_TOKENS}
    index = next((k for k, node in enumerate(values) if _shape(node) in taken - {None}), None)
    has_split_weights = any(
        node.target is UNSHARD for child in module.modules() for node in getattr(child, "graph", graph).nodes
    )
    if index is None or not has_split_weights or values[index].meta["example_value"].shape[1] < tp * tp:
        return list
    with graph.inserting_before(output):
        batch, length = (graph.call_method("size", (values[index], dim)) for dim in (0, 1))
        device = values[index].meta["example_value"].device
        ruler = graph.call_function(torch.empty, ((batch, length, 0),), {"device": device})
        values[index] = graph.call_function(SLICE_TOKENS, (values[index], ruler, tp))
    output.args = ((*values, ruler),)
    module.recompile()

    def finish(results: Sequence[Any]) -> list[Any]:
        *outputs, ruler = results
        piece = outputs[index]
        outputs[index] = _Wrap.apply(piece, (*ruler.shape[:2], piece.shape[1]), context)
        return outputs

    return finish


def _shape(node: fx.Node) -> str | None:
    """As text, which compares symbolic sizes without a guard."""
    value = node.meta.get("example_value")
    return str(value.shape) if isinstance(value, Tensor) and value.ndim == 3 and value.is_floating_point() else None
