"""How a stripe of the tokens leaves a region's graph. ``arguments.py`` brings it in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from autotp.passes import torch_internals as internals
from autotp.passes.context.ops import STRIPE, UNSTRIPE
from autotp.passes.context.propagate import Striping
from autotp.passes.context.stripes import Stripe
from autotp.passes.extents import extent
from autotp.passes.walk import value_of
from autotp.runtime.context import Context
from autotp.runtime.tensors.distributions import Stripes
from autotp.runtime.tensors.split_tensor import wrap

from .graph_compiler import inspect_aten_graph

Finish = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


def stripe_outputs(module: fx.GraphModule, inputs: Sequence[Any], context: Context) -> Finish:
    """Have the graph return this rank's stripe of the outputs that have tokens.

    The returned function takes the graph's outputs and its inputs, and gives the outputs that its caller expects.
    """
    graph = module.graph
    entries = list(graph.find_nodes(op="call_function", target=UNSTRIPE))
    if not entries:
        return lambda results, _: results
    spreads = inspect_aten_graph(module, inputs, lambda aten: _spreads_of_outputs(aten, context))
    placeholders = list(graph.find_nodes(op="placeholder"))
    output = graph.output_node()
    values: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    leaving = {}  # by an output's position: that of its ruler among the inputs, its dimension, and its inner size
    for index, spread in spreads.items():
        example = values[index].meta.get("example_value")
        if found := _way_out(example, spread, entries):
            ruler, dim, inner = found
            with graph.inserting_before(output):
                values[index] = graph.call_function(STRIPE, (values[index], ruler, dim, inner))
            with example.fake_mode:
                values[index].meta["example_value"] = STRIPE(example, ruler.meta["example_value"], dim, inner)
            leaving[index] = placeholders.index(ruler), dim, inner
    output.args = (tuple(values),)
    module.recompile()

    def finish(results: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
        outputs = list(results)
        for index, (position, dim, inner) in leaving.items():
            length, rows, _ = arguments[position].shape
            outputs[index] = wrap(outputs[index], Stripes(Stripe(dim, length, rows, inner)), context)
        return outputs

    return finish


def _spreads_of_outputs(aten: fx.GraphModule, context: Context) -> dict[int, Any]:
    aten.graph.eliminate_dead_code()
    striping = Striping(aten.graph, context.cp_settings())
    return {index: striping.placement(value_of(node)) for index, node in internals.user_outputs(aten).items()}


def _way_out(example: Any, spread: Any, entries: Sequence[fx.Node]) -> tuple[fx.Node, int, int] | None:
    """The stripe of an input that an output has. Activations that have the shape of an input's get its stripe too."""
    if not isinstance(example, Tensor):
        return None
    for entry in entries:
        _, ruler, dim, _ = entry.args
        assert isinstance(ruler, fx.Node) and isinstance(dim, int)
        if isinstance(spread, Stripe) and spread.of_tokens:
            if spread.length == extent(ruler.meta["example_value"].shape[0]) and isinstance(spread.inner, int):
                return ruler, spread.dim, spread.inner
        elif example.is_floating_point() and example.ndim >= 3:
            leading = [list(map(extent, x.shape[: dim + 1])) for x in (example, entry.meta["example_value"])]
            if leading[0] == leading[1]:
                return ruler, dim, 1
    return None
