"""How compact tensors leave a region's graph. ``arguments.py`` brings them in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from autotp.passes.compact.ops import enter
from autotp.passes.compact.rewriting import compact_graph
from autotp.runtime.context import Context
from autotp.runtime.tensors.compaction import Compact, as_padded
from autotp.runtime.tensors.distributions import Stripes
from autotp.runtime.tensors.split_tensor import wrap

from .graph_breaks import MeantToBreak


def compact_outputs(module: fx.GraphModule, context: Context) -> Callable[[Sequence[Any]], Sequence[Any]] | None:
    """Have a graph that takes a compact tensor run on such tensors, and return them.

    The returned function turns the graph's outputs into those that its caller expects.
    """
    if not module.graph.find_nodes(op="call_function", target=enter):
        return None
    leaving = compact_graph(module, context.compaction.others, context.options.exact_rng)
    if leaving is None:
        raise MeantToBreak

    def finish(results: Sequence[Any]) -> list[Any]:
        outputs, compaction = list(results), context.compaction
        for index, dims in leaving.items():
            outputs[index] = as_padded(outputs[index], Compact(compaction, dims.is_flat))
            if compaction.stripe:
                outputs[index] = wrap(outputs[index], Stripes(compaction.stripe.at(dims.length)), context)
        return outputs

    return finish
