"""Rewrite a graph by running its nodes, each in a changed form, while the result is being traced."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from . import torch_internals as internals
from .call import Arguments, named
from .extents import Extent, extent
from .lowering.randomness import SEED
from .operations import Operation, operation_of
from .walk import SIZE_QUERIES, is_pick

# What the partitioner reads to tell forward from backward, and what to recompute.
_KEPT_META = ("partitioner_tag", "recompute", "ac_graph_id", "has_backward_hook", "stack_trace", "seq_nr", "custom")
_PLACE_META = ("nn_module_stack", "fwd_nn_module_stack")  # by which a later pass names a layer in a warning
_FLOAT8_META = ("is_scale", "is_peak_of_weight")  # what backward does not compute again, and what may travel together


class Retracing:
    """A pass that gives each rank a part of the graph's tensors. It says how ops run and values are gathered."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.module = module
        self.results: dict[fx.Node, Any] = {}  # what each node gave on this rank
        self._symbols: dict[Extent, Any] = {}  # the traced value of each symbolic size

    def run_operation(self, node: fx.Node, operation: Operation) -> Any:
        raise NotImplementedError

    def size(self, node: fx.Node) -> Any:
        """The answer to a query for a size of a whole tensor."""
        raise NotImplementedError

    def whole(self, node: fx.Node) -> Any:
        raise NotImplementedError

    def begin(self) -> None:
        """Called once the inputs are known."""

    def traced(self, decompositions: Mapping[Any, Callable[..., Any]] | None = None) -> fx.GraphModule:
        """The new graph, with the inputs and outputs of the old."""
        module = self.module
        inputs = module.graph.find_nodes(op="placeholder")
        lowered = internals.retrace(self._run, [node.meta.get("val") for node in inputs], decompositions)
        for old, new in zip(inputs, lowered.graph.find_nodes(op="placeholder"), strict=True):
            internals.rename_node(new, old.name)
            new.target = old.target
            new.meta.update(old.meta)
        for key, value in module.graph.output_node().meta.items():
            if key not in ("val", "tensor_meta"):
                lowered.graph.output_node().meta[key] = value
        lowered.meta.update(module.meta)
        internals.take_sizes_from_forward(lowered.graph)
        lowered.graph.eliminate_dead_code()
        lowered.recompile()
        return lowered

    def _run(self, *inputs: Any) -> Any:
        graph = self.module.graph
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            self.results[node] = value
            self._note_symbols(value.shape if isinstance(value, Tensor) else [value])
        self.begin()
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                with internals.new_nodes() as made:
                    self.results[node] = self._run_node(node)
                _copy_tags(node, made)
                self._note_symbols([self.results[node]])
        return fx.node.map_arg(graph.output_node().args[0], self.output)

    def _run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.module, str(node.target))
        if is_pick(node):
            return self.results[node.all_input_nodes[0]][node.args[1]]
        if node.target in SIZE_QUERIES:
            return self.size(node)
        if operation := operation_of(node):
            return self.run_operation(node, operation)
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.whole_as_traced)
        return node.target(*args, **kwargs)

    def _note_symbols(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, torch.SymInt):
                self._symbols.setdefault(extent(value), value)

    def evaluate(self, size: Extent) -> Any:
        return size if isinstance(size, int) else internals.evaluate_expression(size, self._symbols)

    def arguments(self, operation: Operation) -> Arguments:
        args, kwargs = fx.node.map_arg((operation.args, operation.kwargs), self.results.__getitem__)
        return named(operation.op, args, kwargs)

    def output(self, node: fx.Node) -> Any:
        """An output of the graph, made whole.

        Without the tag, the partitioner would repeat in backward, unused, any collective whose operands it has there.
        """
        with internals.new_nodes() as made:
            whole = self.whole(node)
        if node.meta.get("partitioner_tag") in ("is_forward", "must_be_in_forward"):
            for new in made:
                new.meta["partitioner_tag"] = "must_be_in_forward"
        return whole

    def whole_as_traced(self, node: fx.Node) -> Any:
        """The whole value with its traced strides, because a Triton kernel in the graph is given those as numbers."""
        whole = self.whole(node)
        if not isinstance(whole, Tensor):
            return whole
        strides = [extent(stride) for stride in node.meta["val"].stride()]
        if [extent(stride) for stride in whole.stride()] == strides:
            return whole
        without_repeats = whole[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]
        room = whole.new_empty_strided(without_repeats.shape, [self.evaluate(stride) for stride in strides])
        return torch.ops.aten.copy(room, without_repeats).expand(whole.shape)


def _copy_tags(source: fx.Node, made: list[fx.Node]) -> None:
    """Give the nodes that were made for ``source`` its tags."""
    tags = {key: source.meta[key] for key in _KEPT_META + _PLACE_META + _FLOAT8_META if key in source.meta}
    for new in made:
        new.meta.update(tags)
        if new.target is SEED:
            new.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif new.meta.get("recompute") is CheckpointPolicy.PREFER_RECOMPUTE:
            # Left to choose, ranks with uneven pieces could recompute different collectives.
            new.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
