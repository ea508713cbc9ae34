"""The tensor-parallel pass: rewrite a graph traced at whole shapes into the graph of one rank.

It runs on AOTAutograd's joint graph, where differentiation has already happened, so it only has to preserve values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from . import collectives
from . import torch_internals as internals
from .boundary import SHARD, UNSHARD
from .call import Arguments, as_list, named, replaced
from .extents import Extent, extent
from .operations import Operation, operation_of
from .placement import PARTIAL, WHOLE, Placement
from .propagate import SIZE_QUERIES, Propagation, Value, is_pick, value_of
from .randomness import SEED, run_op
from .redistribute import Group, redistribute
from .sequence_parallel import GATHER_TOKENS, SLICE_TOKENS, Sliced, Tokens
from .site import Site
from .strategy import Strategy, on_whole_tensors

# What the partitioner reads to tell forward from backward, and what to recompute.
_KEPT_META = ("partitioner_tag", "recompute", "ac_graph_id", "has_backward_hook", "stack_trace", "seq_nr", "custom")


def lower(
    module: fx.GraphModule,
    propagation: Propagation,
    group: Group,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> fx.GraphModule:
    """The graph of one rank, with the inputs and outputs of ``module``."""
    inputs = module.graph.find_nodes(op="placeholder")
    values = [node.meta.get("val") for node in inputs]
    lowered = internals.retrace(_Lowering(module, propagation, group).run, values, decompositions)
    for old, new in zip(inputs, lowered.graph.find_nodes(op="placeholder"), strict=True):
        internals.rename_node(new, old.name)
        new.target = old.target
        new.meta.update(old.meta)
    for key, value in module.graph.output_node().meta.items():
        if key not in ("val", "tensor_meta"):
            lowered.graph.output_node().meta[key] = value
    lowered.meta.update(module.meta)
    lowered.graph.eliminate_dead_code()
    lowered.recompile()
    return lowered


class _Lowering:
    """Runs each node on this rank's pieces while the result is being traced."""

    def __init__(self, module: fx.GraphModule, propagation: Propagation, group: Group) -> None:
        self.module = module
        self.propagation = propagation
        self.ops = propagation.ops
        self.group = group
        self.results: dict[fx.Node, Any] = {}  # what each node gave on this rank
        self.moved: dict[tuple[Value, Placement], Any] = {}  # values that were redistributed, so that each is once
        self.symbols: dict[Extent, Any] = {}  # the traced value of each symbolic size
        self.tokens: Tokens | None = None  # only under sequence parallelism

    def run(self, *inputs: Any) -> Any:
        graph = self.module.graph
        for node, value in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            self.results[node] = value
            self._note_symbols(value.shape if isinstance(value, Tensor) else [value])
        self.tokens = self._find_tokens()
        for node in graph.nodes:
            if node.op not in ("placeholder", "output"):
                with internals.new_nodes() as made:
                    self.results[node] = self._run_node(node)
                _copy_tags(node, made)
                self._note_symbols([self.results[node]])
        return fx.node.map_arg(graph.output_node().args[0], self._output)

    def _note_symbols(self, values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, torch.SymInt):
                self.symbols.setdefault(extent(value), value)

    def _evaluate(self, size: Extent) -> Any:
        return size if isinstance(size, int) else internals.evaluate_expression(size, self.symbols)

    def _find_tokens(self) -> Tokens | None:
        """The batch and length of the graph's tokens, if a slice of them enters or leaves it."""
        for node in self.module.graph.nodes:
            if node.target in (GATHER_TOKENS, SLICE_TOKENS):
                whole = node if node.target is GATHER_TOKENS else node.all_input_nodes[0]
                batch, length = (self._evaluate(extent(size)) for size in whole.meta["val"].shape[:2])
                return Tokens(batch, length, self.group, self.propagation.settings.exact_rng)
        return None

    # Running one node

    def _run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.module, str(node.target))
        if is_pick(node):
            return self.results[node.all_input_nodes[0]][node.args[1]]
        if node.target in SIZE_QUERIES:
            return self._size(node)
        if operation := operation_of(node):
            return self._run_operation(node, operation)
        assert callable(node.target)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._whole_as_traced)
        return node.target(*args, **kwargs)

    def _run_operation(self, node: fx.Node, operation: Operation) -> Any:
        call = self.ops.call(node)
        strategy = self.propagation.strategies.get(node) or on_whole_tensors(call)
        if self.tokens:
            result = self._run_on_slices(node, operation, strategy, self.tokens)
            if result is not None:
                return result
        operands = {}
        for name, value in self.ops.operands[node].items():
            wanted = None if self.propagation.ignores(node, name) else strategy.operands[name]
            operands[name] = self._placed(value, wanted)
        if node.target in (SHARD, UNSHARD):
            return next(iter(operands.values()))
        site = Site(call, strategy, self.group, self.propagation.settings.exact_rng, self._evaluate)
        return run_op(site, replaced(self._arguments(operation), operands))

    def _arguments(self, operation: Operation) -> Arguments:
        args, kwargs = fx.node.map_arg((operation.args, operation.kwargs), self.results.__getitem__)
        return named(operation.op, args, kwargs)

    def _size(self, node: fx.Node) -> Any:
        """Sizes in the graph stay those of the whole tensor."""
        assert isinstance(node.args[0], fx.Node)
        placement = self.propagation.placement(value_of(node.args[0]))
        shape = torch.Size(placement.whole_shape(self.results[node.args[0]].shape, self.group.rank))
        return shape[node.args[1]] if len(node.args) > 1 else shape.numel()  # type: ignore[index]

    # Slices of the tokens

    def _run_on_slices(self, node: fx.Node, operation: Operation, strategy: Strategy, tokens: Tokens) -> Any:
        """The node's result on this rank's slice. ``None`` if it has no slice to start from, or needs all tokens."""
        values = self.ops.operands[node]
        if node.target is GATHER_TOKENS:
            piece = self._placed(values["piece"], WHOLE)
            return Sliced(piece, (tokens.batch, tokens.length, piece.shape[-1]))
        if node.target is SLICE_TOKENS:
            return tokens.piece(self._sliced(values["whole"], tokens)).contiguous()
        is_alike_on_all_ranks = {*strategy.operands.values(), *strategy.results} <= {WHOLE}
        if not is_alike_on_all_ranks or not any(self._gives_a_slice(value, tokens) for value in values.values()):
            return None
        if not tokens.can_run(self.ops.rule(node)):
            return None
        call = self.ops.call(node)
        operands = {name: self._sliced(value, tokens) for name, value in values.items()}
        with internals.new_nodes() as made:
            result = tokens.run(call, self._arguments(operation), operands)
        picks = node.users if len(call.results) > 1 else [node]
        results = as_list(result)
        sums_over_tokens = [pick for pick in picks if not isinstance(results[value_of(pick)[1]], Sliced)]
        collectives.mark(made, all(map(collectives.is_final, sums_over_tokens)), node)
        return result

    def _gives_a_slice(self, value: Value, tokens: Tokens) -> bool:
        return isinstance(self._local(value), Sliced) or self._is_sum_for_each_token(value, tokens)

    def _is_sum_for_each_token(self, value: Value, tokens: Tokens) -> bool:
        unreduced = self.propagation.placement(value) == PARTIAL and (value, WHOLE) not in self.moved
        return unreduced and tokens.has(tuple(map(extent, self._local(value).shape)))

    def _sliced(self, value: Value, tokens: Tokens) -> Tensor | Sliced:
        """The value as a slice where it is one or a reduce-scatter makes it one, and otherwise whole."""
        if self._is_sum_for_each_token(value, tokens):
            self.moved[value, WHOLE] = tokens.scatter(self._local(value))
        known = self.moved.get((value, WHOLE), self._local(value))
        return known if isinstance(known, Sliced) else self._placed(value, WHOLE)

    # Values in the placement that their user needs

    def _local(self, value: Value) -> Any:
        node, index = value
        return as_list(self.results[node])[index]

    def _placed(self, value: Value, wanted: Placement | None) -> Tensor:
        """This rank's piece of the value under ``wanted``, or with ``None`` whatever it has."""
        local = self._local(value)
        if wanted is None:
            return local.piece if isinstance(local, Sliced) else local
        current = self.propagation.placement(value)
        scattered = self.moved.get((value, WHOLE))
        if isinstance(scattered, Sliced) and not wanted.partial:  # it has been summed already
            local = scattered
            current = WHOLE
        if self.tokens:
            local = self.tokens.whole(local)
        if wanted == current:
            return local
        if (value, wanted) not in self.moved:
            with internals.new_nodes() as made:
                self.moved[value, wanted] = redistribute(local, current, wanted, self.group, self._evaluate)
            if current == PARTIAL and wanted == WHOLE:
                source, _ = value
                collectives.mark(made, collectives.is_final(source), source)
        return self.moved[value, wanted]

    def _whole(self, node: fx.Node) -> Any:
        value = value_of(node)
        is_plain = self.propagation.placement(value) == WHOLE and not isinstance(self.results[node], Sliced)
        return self.results[node] if is_plain else self._placed(value, WHOLE)

    def _output(self, node: fx.Node) -> Any:
        """An output of the graph, made whole.

        Without the tag, the partitioner would repeat in backward, unused, any collective whose operands it has there.
        """
        with internals.new_nodes() as made:
            whole = self._whole(node)
        if node.meta.get("partitioner_tag") == "is_forward":
            for new in made:
                new.meta["partitioner_tag"] = "must_be_in_forward"
        return whole

    def _whole_as_traced(self, node: fx.Node) -> Any:
        """The whole value with its traced strides, because a Triton kernel in the graph is given those as numbers."""
        whole = self._whole(node)
        if not isinstance(whole, Tensor):
            return whole
        strides = [extent(stride) for stride in node.meta["val"].stride()]
        if [extent(stride) for stride in whole.stride()] == strides:
            return whole
        without_repeats = whole[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]
        room = whole.new_empty_strided(without_repeats.shape, [self._evaluate(stride) for stride in strides])
        return torch.ops.aten.copy(room, without_repeats).expand(whole.shape)


def _copy_tags(source: fx.Node, made: list[fx.Node]) -> None:
    """Give the nodes that were made for ``source`` its tags."""
    tags = {key: source.meta[key] for key in _KEPT_META if key in source.meta}
    for new in made:
        new.meta.update(tags)
        if new.target is SEED:
            new.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        elif new.meta.get("recompute") is CheckpointPolicy.PREFER_RECOMPUTE:
            # Left to choose, ranks with uneven pieces could recompute different collectives.
            new.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
