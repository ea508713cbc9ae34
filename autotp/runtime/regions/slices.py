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
from autotp.passes.overlap.chunked import piece_rows
from autotp.passes.placement import WHOLE
from autotp.passes.sequence_parallel import GATHER_TOKENS, SLICE_TOKENS, all_tokens, slice_of
from autotp.runtime.async_tp import token_group
from autotp.runtime.context import Context

from autotp.runtime.tensors.split_tensor import SplitTensor


class SlicedTokens(SplitTensor):
    """A ``(batch, length, width)`` tensor of which this rank holds a slice.

    No placement describes a slice, which may cross from one sequence into the next. So to other code this tensor is
    whole, and its memory is gathered at the first read.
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
        (tensor,) = args
        detached = SlicedTokens.of(tensor._memory.piece, WHOLE, tensor.context, tensor)
        detached._memory = tensor._memory
        return detached


def _own_slice(tensor: Tensor, context: Context) -> Tensor:
    """This rank's slice of the tokens of any tensor."""
    if isinstance(tensor, SlicedTokens) and not tensor.is_gathered:  # once gathered, it may have been written to
        return tensor._memory.piece
    whole = tensor.placed(WHOLE) if isinstance(tensor, SplitTensor) else tensor
    return slice_of(whole, token_group(context, tensor.device))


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
    def forward(ctx: Any, tensor: SlicedTokens) -> Tensor:
        ctx.shape = tensor.shape
        ctx.context = tensor.context
        return _own_slice(tensor, tensor.context).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return SlicedTokens.from_slice(grad, ctx.shape, ctx.context)


@dataclass
class TokenSlice:
    """A sliced argument as Dynamo sees it."""

    piece: Tensor
    ruler: Tensor  # of shape (batch, length, 0). It carries those sizes into the graph, where they may be symbolic
    ranks: int

    @staticmethod
    def of(tensor: SplitTensor) -> TokenSlice | None:
        """``None`` for a split tensor that is not a slice of the tokens."""
        if not (isinstance(tensor, SlicedTokens) and tensor.ndim == 3):
            return None
        piece = _Unwrap.apply(tensor)
        return TokenSlice(piece, piece.new_empty(*tensor.shape[:2], 0), tensor.context.mesh["tp"].size)

    def gathered(self) -> Tensor:
        """All tokens, by an op that the passes know. It is called while Dynamo traces."""
        batch, length, _ = self.ruler.shape
        internals.assume(self.piece.shape[0] == piece_rows(batch * length, self.ranks))
        return GATHER_TOKENS(self.piece, self.ruler, self.ranks)


def slice_output(module: fx.GraphModule, context: Context) -> Callable[[Sequence[Any]], list[Any]]:
    """If the graph has split weights and returns activations of the shape that it took, have it return their slice.

    The returned function turns the graph's outputs into those that its caller expects.
    """
    graph = module.graph
    tp = context.mesh["tp"].size
    output = graph.output_node()
    values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    index = _find_activations(graph, values)
    if index is None or not _has_split_weights(module):
        return list
    example = values[index].meta["example_value"]
    if example.shape[1] < tp * tp:
        return list

    with graph.inserting_before(output):
        batch = graph.call_method("size", (values[index], 0))
        length = graph.call_method("size", (values[index], 1))
        ruler = graph.call_function(torch.empty, ((batch, length, 0),), {"device": example.device})
        values[index] = graph.call_function(SLICE_TOKENS, (values[index], ruler, tp))
    output.args = ((*values, ruler),)
    module.recompile()

    def finish(results: Sequence[Any]) -> list[Any]:
        *outputs, ruler = results
        piece = outputs[index]
        outputs[index] = _Wrap.apply(piece, (*ruler.shape[:2], piece.shape[1]), context)
        return outputs

    return finish


def _find_activations(graph: fx.Graph, outputs: list[fx.Node]) -> int | None:
    """The position of the first output that is a tensor of activations with the shape of an input."""
    inputs = [node for node in graph.nodes if node.op == "placeholder" or node.target is GATHER_TOKENS]
    input_shapes = set(map(_activation_shape, inputs)) - {None}
    return next((index for index, node in enumerate(outputs) if _activation_shape(node) in input_shapes), None)


def _has_split_weights(module: fx.GraphModule) -> bool:
    graphs = [child.graph for child in module.modules() if isinstance(child, fx.GraphModule)]
    return any(graph.find_nodes(op="call_function", target=UNSHARD) for graph in graphs)


def _activation_shape(node: fx.Node) -> str | None:
    """The shape of a ``(batch, length, width)`` tensor. It is text, which compares symbolic sizes without a guard."""
    value = node.meta.get("example_value")
    if isinstance(value, Tensor) and value.ndim == 3 and value.is_floating_point():
        return str(value.shape)
    return None
