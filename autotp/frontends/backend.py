"""``torch.compile(model, backend="autotp")``."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from autotp.core.batch_check import Batch
from autotp.core.errors import UsageError
from autotp.core.mesh import arrange
from autotp.core.options import Options
from autotp.passes import torch_internals as internals
from autotp.passes.boundary import SHARD, UNSHARD, encode
from autotp.passes.splits.find_splits import WeightSplit, find_splits
from autotp.runtime.context import Context, context_of
from autotp.runtime.regions.graph_compiler import Compiled, compile_graph, device_of, inspect_aten_graph, wants_inductor
from autotp.runtime.tensors.outputs import release

_OPTIONS = ("tp", "inductor", "exact_rng")
_adopted: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def autotp_backend(module: fx.GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None) -> Compiled:
    """Compile one captured graph. Where the model was never sharded, ``options={"tp": n}`` splits its compute."""
    options = options or {}
    if unknown := sorted(options.keys() - _OPTIONS):
        raise UsageError(f"unknown option {unknown[0]!r} for the autotp backend; it takes {', '.join(_OPTIONS)}")
    device = device_of(inputs)
    of_sharded_model = next(filter(None, map(context_of, inputs)), None)
    context = of_sharded_model
    if context is None:
        context = Context(arrange(device, tp=options.get("tp", 1)), Options(**options))
        if "tp" in options:
            _split_compute(module, inputs, context)
    elif options.get("tp", context.mesh["tp"].size) != context.mesh["tp"].size:
        raise UsageError(f"the model was sharded for tp={context.mesh['tp'].size}, not tp={options['tp']}")
    last = not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]
    inductor = options.get("inductor", wants_inductor(context, inputs))
    compiled = compile_graph(module, inputs, context, inductor=inductor, split_outputs=last)
    if context.mesh.size == 1 or ("tp" not in options and of_sharded_model is None):
        return compiled

    def run(*args: Any) -> Any:
        if "tp" in options:
            _adopt([arg for arg in args if isinstance(arg, nn.Parameter) and not context_of(arg)], context)
        with context.in_step(device, Batch()):
            return release(compiled(*args), context)

    return run


def _adopt(parameters: list[nn.Parameter], context: Context) -> None:
    """At its first use, a parameter takes rank 0's values, and its gradient is from then on averaged over dp."""

    def average(grad: Tensor) -> Tensor:
        grad = grad / context.mesh["dp"].size
        dist.all_reduce(grad, group=context.mesh["dp"].group)
        return grad

    for parameter in parameters:
        if id(parameter) not in _adopted:
            _adopted[id(parameter)] = parameter
            context.mesh.take_from_first(parameter.data)
            if context.mesh["dp"].size > 1 and parameter.is_floating_point():
                trainable = parameter.requires_grad
                parameter.requires_grad_().register_hook(average)
                parameter.requires_grad_(trainable)


def _split_compute(module: fx.GraphModule, inputs: Sequence[Any], context: Context) -> None:
    """Read each weight that is worth splitting as ``unshard(shard(weight))``."""

    def choose(aten: fx.GraphModule) -> dict[str, WeightSplit]:
        nodes = internals.user_inputs(aten)
        weights = {node: str(k) for k, node in nodes.items() if isinstance(inputs[k], nn.Parameter)}
        data = {node for k, node in nodes.items() if isinstance(inputs[k], Tensor) and node not in weights}
        return find_splits(aten.graph, weights, data, context.mesh["tp"].size)

    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for position, choice in inspect_aten_graph(module, inputs, choose).items():
        weight = placeholders[int(position)]
        if choice.placement.cut and not _is_written(weight, inputs[int(position)]):
            where = encode(choice.placement, context.tp_group)
            with graph.inserting_before(first):
                piece = graph.call_function(SHARD, (weight, where))
                whole = graph.call_function(UNSHARD, (piece, where))
            whole.meta["example_value"] = torch.empty(0)
            weight.replace_all_uses_with(whole, lambda user, piece=piece: user is not piece)
    module.recompile()


def _is_written(node: fx.Node, weight: Tensor) -> bool:
    return bool(internals.version_of(node.meta["example_value"]) > internals.version_of(weight))
