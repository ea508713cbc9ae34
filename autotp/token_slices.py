"""How a slice of the tokens crosses from one region to the next. Between them it is a split tensor like any other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from .context import Context
from .passes.boundary import UNSHARD
from .passes.sequence_parallel import GATHER_TOKENS, SLICE_TOKENS, slice_length, token_placement
from .split_tensor import SplitTensor, unwrap, wrap


@dataclass
class TokenSlice:
    """A split argument as Dynamo sees it."""

    padded: Tensor
    ruler: Tensor
    ranks: int

    @staticmethod
    def of(x: SplitTensor) -> TokenSlice | None:
        tp = x.context.ranks.tp.size
        if not (x.context.sequence_parallel and x.ndim == 3 and x.placement == token_placement(x.shape[1], tp)):
            return None
        piece = unwrap(x)
        padded = torch.constant_pad_nd(piece, (0, 0, 0, slice_length(x.shape[1], tp) - piece.shape[1]))
        return TokenSlice(padded, piece.new_empty(x.shape[1], 0), tp)

    def gathered(self) -> Tensor:
        torch._check(self.padded.shape[1] == slice_length(self.ruler.shape[0], self.ranks))
        return GATHER_TOKENS(self.padded, self.ruler, self.ranks)


def slice_output(module: fx.GraphModule, context: Context) -> Callable[[Sequence[Any]], list[Any]]:
    """If the graph has split weights and returns activations of the shape that it took, have it return their slice.

    The returned function turns the graph's outputs into those that its caller expects.
    """
    graph, tp = module.graph, context.ranks.tp.size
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
        ruler = graph.call_method("new_empty", (values[index], (graph.call_method("size", (values[index], 1)), 0)))
        ruler = graph.call_method("detach", (ruler,))
        values[index] = graph.call_function(SLICE_TOKENS, (values[index], ruler, tp))
    output.args = ((*values, ruler),)
    module.recompile()

    def finish(results: Sequence[Any]) -> list[Any]:
        *outputs, ruler = results
        placement = token_placement(len(ruler), tp)
        length = placement.local_shape((1, len(ruler)), context.ranks.tp.rank)[1]
        outputs[index] = wrap(outputs[index].narrow(1, 0, length).contiguous(), placement, context)
        return outputs

    return finish


def _shape(node: fx.Node) -> str | None:
    """As text, which compares symbolic sizes without a guard."""
    value = node.meta.get("example_value")
    return str(value.shape) if isinstance(value, Tensor) and value.ndim == 3 and value.is_floating_point() else None
