"""How a slice of the tokens crosses from one region to the next. Any other code that reads it gets all tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from autotp.passes import torch_internals as internals
from autotp.passes.boundary import UNSHARD
from autotp.passes.overlap.chunked import piece_rows
from autotp.passes.sequence_parallel import GATHER_TOKENS, SLICE_TOKENS
from autotp.runtime.context import Context
from autotp.runtime.tensors.distributions import Slices
from autotp.runtime.tensors.split_tensor import SplitTensor, is_made_as, own_part, wrap


@dataclass
class TokenSlice:
    """A sliced argument as Dynamo sees it."""

    piece: Tensor
    ruler: Tensor  # of shape (batch, length, 0). It carries those sizes into the graph, where they may be symbolic
    ranks: int

    @staticmethod
    def of(tensor: SplitTensor) -> TokenSlice | None:
        """``None`` for a split tensor that is not a slice of the tokens."""
        if not (is_made_as(tensor, Slices) and tensor.ndim == 3):
            return None
        piece = own_part(tensor, Slices(tuple(tensor.shape)), tensor.context)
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
        outputs[index] = wrap(piece, Slices((*ruler.shape[:2], piece.shape[1])), context)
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
