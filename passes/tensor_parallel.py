"""The tensor-parallel pass: rewrite a graph traced at whole shapes into the graph of one rank.

It runs on AOTAutograd's joint graph, where differentiation has already happened, so it only has to preserve values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from . import torch_internals as internals
from .boundary import SHARD, UNSHARD
from .call import as_list, replaced
from .extents import extent
from .lowering.randomness import run_op
from .lowering.site import Site
from .operations import Operation
from .overlap import collectives
from .placement import PARTIAL, WHOLE, Placement
from .propagate import Propagation
from .redistribute import Group, redistribute
from .retracing import Retracing
from .sequence_parallel import GATHER_TOKENS, SLICE_TOKENS, Sliced, SliceOps
from .strategy import Strategy, on_whole_tensors
from .walk import Value, value_of


def lower(
    module: fx.GraphModule,
    propagation: Propagation,
    group: Group,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> fx.GraphModule:
    """The graph of one rank, with the inputs and outputs of ``module``."""
    return _PieceLowering(module, propagation, group).traced(decompositions)


class _PieceLowering(Retracing):
    """Runs each node on this rank's pieces while the result is being traced."""

    def __init__(self, module: fx.GraphModule, propagation: Propagation, group: Group) -> None:
        super().__init__(module)
        self.propagation = propagation
        self.ops = propagation.ops
        self.group = group
        self.moved: dict[tuple[Value, Placement], Any] = {}  # values that were redistributed, so that each is once
        self.tokens: SliceOps | None = None  # only under sequence parallelism

    def begin(self) -> None:
        self.tokens = self._find_tokens()

    def _find_tokens(self) -> SliceOps | None:
        """The batch and length of the graph's tokens, if a slice of them enters or leaves it."""
        for node in self.module.graph.nodes:
            if node.target in (GATHER_TOKENS, SLICE_TOKENS):
                whole = node if node.target is GATHER_TOKENS else node.all_input_nodes[0]
                batch, length = (self.evaluate(extent(size)) for size in whole.meta["val"].shape[:2])
                return SliceOps(batch, length, self.group, self.propagation.settings.exact_rng)
        return None

    # Running one node

    def run_operation(self, node: fx.Node, operation: Operation) -> Any:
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
        site = Site(call, strategy, self.group, self.propagation.settings.exact_rng, self.evaluate)
        site.stream = node.meta.get("random_stream")
        return run_op(site, replaced(self.arguments(operation), operands))

    def size(self, node: fx.Node) -> Any:
        """Sizes in the graph stay those of the whole tensor."""
        assert isinstance(node.args[0], fx.Node)
        placement = self.propagation.placement(value_of(node.args[0]))
        shape = torch.Size(placement.whole_shape(self.results[node.args[0]].shape, self.group.rank))
        return shape[node.args[1]] if len(node.args) > 1 else shape.numel()  # type: ignore[index]

    # Slices of the tokens

    def _run_on_slices(self, node: fx.Node, operation: Operation, strategy: Strategy, tokens: SliceOps) -> Any:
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
            result = tokens.run(call, self.arguments(operation), operands, node.meta.get("random_stream", 0))
        picks = node.users if len(call.results) > 1 else [node]
        results = as_list(result)
        sums_over_tokens = [pick for pick in picks if not isinstance(results[value_of(pick)[1]], Sliced)]
        collectives.mark(made, all(map(collectives.is_final, sums_over_tokens)), node)
        return result

    def _gives_a_slice(self, value: Value, tokens: SliceOps) -> bool:
        return isinstance(self._local(value), Sliced) or self._is_sum_for_each_token(value, tokens)

    def _is_sum_for_each_token(self, value: Value, tokens: SliceOps) -> bool:
        unreduced = self.propagation.placement(value) == PARTIAL and (value, WHOLE) not in self.moved
        return unreduced and tokens.has(tuple(map(extent, self._local(value).shape)))

    def _sliced(self, value: Value, tokens: SliceOps) -> Tensor | Sliced:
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
                self.moved[value, wanted] = redistribute(local, current, wanted, self.group, self.evaluate)
            if current == PARTIAL and wanted == WHOLE:
                source, _ = value
                collectives.mark(made, collectives.is_final(source), source)
        return self.moved[value, wanted]

    def whole(self, node: fx.Node) -> Any:
        value = value_of(node)
        is_plain = self.propagation.placement(value) == WHOLE and not isinstance(self.results[node], Sliced)
        return self.results[node] if is_plain else self._placed(value, WHOLE)
