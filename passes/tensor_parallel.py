"""The tensor-parallel pass: rewrite a graph traced at whole shapes into the graph of one rank.

It runs on AOTAutograd's joint graph, where differentiation has already happened, so it only has to preserve values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from . import collectives
from . import torch_internals as internals
from .boundary import SHARD, UNSHARD
from .call import as_list, named, replaced
from .extents import Extent, extent
from .operations import operation_of
from .placement import PARTIAL, WHOLE, Placement
from .propagate import SIZE_QUERIES, Propagation, Value, value_of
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
    lowered = internals.retrace(
        _Lowering(module, propagation, group).run, [node.meta.get("val") for node in inputs], decompositions
    )
    for old, new in zip(inputs, lowered.graph.find_nodes(op="placeholder"), strict=True):
        internals.rename_node(new, old.name)
        new.target = old.target
        new.meta.update(old.meta)
    lowered.graph.output_node().meta.update(
        {key: value for key, value in module.graph.output_node().meta.items() if key not in ("val", "tensor_meta")}
    )
    lowered.meta.update(module.meta)
    lowered.graph.eliminate_dead_code()
    lowered.recompile()
    return lowered


class _Lowering:
    """Runs each node on this rank's pieces while the result is being traced."""

    def __init__(self, module: fx.GraphModule, propagation: Propagation, group: Group) -> None:
        self.module, self.propagation, self.group = module, propagation, group
        self.results: dict[fx.Node, Any] = {}
        self.moved: dict[tuple[Value, Placement], Any] = {}
        self.symbols: dict[Extent, Any] = {}
        self.tokens: Tokens | None = None

    def run(self, *inputs: Any) -> Any:
        self.results.update(zip(self.module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        boundary = next(
            (node for node in self.module.graph.nodes if node.target in (GATHER_TOKENS, SLICE_TOKENS)), None
        )
        for node in self.module.graph.nodes:
            if node.op == "output":
                return fx.node.map_arg(node.args[0], self._output)
            if node.op != "placeholder" and boundary and self.tokens is None:
                whole = (boundary if boundary.target is GATHER_TOKENS else boundary.all_input_nodes[0]).meta["val"]
                batch, length = (self._evaluate(extent(size)) for size in whole.shape[:2])
                self.tokens = Tokens(batch, length, self.group, self.propagation.settings.exact_rng)
            if node.op != "placeholder":
                self.results[node] = self._tagged(node, lambda node=node: self._run_node(node))  # type: ignore[misc]
            result = self.results[node]
            for size in result.shape if node.op == "placeholder" and isinstance(result, Tensor) else [result]:
                if isinstance(size, torch.SymInt):
                    self.symbols.setdefault(extent(size), size)
        raise AssertionError("a graph ends with its output")

    def _run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.module, str(node.target))
        if value_of(node)[0] is not node:
            return self.results[node.all_input_nodes[0]][node.args[1]]
        if node.target in SIZE_QUERIES:
            return self._size(node)
        assert callable(node.target)
        if (operation := operation_of(node)) is None:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._whole_as_traced)
            return node.target(*args, **kwargs)
        call = self.propagation.ops.call(node)
        strategy = self.propagation.strategies.get(node) or on_whole_tensors(call)
        rule = self.propagation.ops.rule(node) if node in self.propagation.strategies else None
        if self.tokens and (result := self._run_on_slices(node, strategy, self.tokens)) is not None:
            return result
        operands = {
            name: self._placed(value, None if rule and name in rule.ignored else strategy.operands[name])
            for name, value in self.propagation.ops.operands[node].items()
        }
        if node.target in (SHARD, UNSHARD):
            return next(iter(operands.values()))
        args, kwargs = fx.node.map_arg((operation.args, operation.kwargs), self.results.__getitem__)
        site = Site(call, strategy, self.group, self.propagation.settings.exact_rng, self._evaluate)
        return run_op(site, replaced(named(operation.op, args, kwargs), operands))

    def _run_on_slices(self, node: fx.Node, strategy: Strategy, tokens: Tokens) -> Any:
        """``None`` if the op has no slice to start from, or needs all tokens."""
        values, call = self.propagation.ops.operands[node], self.propagation.ops.call(node)
        if node.target is GATHER_TOKENS:
            piece = self._placed(values["piece"], WHOLE)
            return Sliced(piece, (tokens.batch, tokens.length, piece.shape[-1]))
        if node.target is SLICE_TOKENS:
            return tokens.piece(self._sliced(values["whole"], tokens)).contiguous()
        alike = {*strategy.operands.values(), *strategy.results} <= {WHOLE}
        starts = (isinstance(self._local(x), Sliced) or self._is_sum_for_each_token(x, tokens) for x in values.values())
        if not (alike and any(starts) and tokens.can_run(self.propagation.ops.rule(node))):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.results.__getitem__)
        operands = {name: self._sliced(value, tokens) for name, value in values.items()}
        with internals.new_nodes() as made:
            result = tokens.run(call, named(call.op, args, kwargs), operands)
        parts = node.users if len(call.results) > 1 else [node]
        sums = (part for part in parts if not isinstance(as_list(result)[value_of(part)[1]], Sliced))
        collectives.mark(made, all(map(collectives.is_final, sums)), node)
        return result

    def _local(self, value: Value) -> Any:
        return as_list(self.results[value[0]])[value[1]]

    def _is_sum_for_each_token(self, value: Value, tokens: Tokens) -> bool:
        unreduced = self.propagation.placement(value) == PARTIAL and (value, WHOLE) not in self.moved
        return unreduced and tokens.has(tuple(map(extent, self._local(value).shape)))

    def _sliced(self, value: Value, tokens: Tokens) -> Tensor | Sliced:
        if self._is_sum_for_each_token(value, tokens):
            self.moved[value, WHOLE] = tokens.scatter(self._local(value))
        known = self.moved.get((value, WHOLE), self._local(value))
        return known if isinstance(known, Sliced) else self._placed(value, WHOLE)

    def _size(self, node: fx.Node) -> Any:
        """Sizes in the graph stay those of the whole tensor."""
        assert isinstance(node.args[0], fx.Node)
        placement = self.propagation.placement(value_of(node.args[0]))
        shape = torch.Size(placement.whole_shape(self.results[node.args[0]].shape, self.group.rank))
        return shape[node.args[1]] if len(node.args) > 1 else shape.numel()  # type: ignore[index]

    def _whole(self, node: fx.Node) -> Any:
        value = value_of(node)
        is_plain = self.propagation.placement(value) == WHOLE and not isinstance(self.results[node], Sliced)
        return self.results[node] if is_plain else self._placed(value, WHOLE)

    def _output(self, node: fx.Node) -> Any:
        """The partitioner would repeat in backward, unused, any collective whose operands backward happens to have."""
        with internals.new_nodes() as made:
            whole = self._whole(node)
        if node.meta.get("partitioner_tag") == "is_forward":
            for new in made:
                new.meta["partitioner_tag"] = "must_be_in_forward"
        return whole

    def _whole_as_traced(self, node: fx.Node) -> Any:
        """A Triton kernel in the graph is given its tensors' strides as numbers, which a gather must not outdate."""
        x = self._whole(node)
        traced: Any = node.meta.get("val")
        if not isinstance(x, Tensor) or list(map(extent, x.stride())) == list(map(extent, traced.stride())):
            return x
        strides = [extent(stride) for stride in traced.stride()]
        stored = x[tuple(slice(1) if stride == 0 else slice(None) for stride in strides)]
        room = x.new_empty_strided(stored.shape, [self._evaluate(stride) for stride in strides])
        return torch.ops.aten.copy(room, stored).expand(x.shape)

    def _placed(self, value: Value, wanted: Placement | None) -> Tensor:
        local, current = self._local(value), self.propagation.placement(value)
        if isinstance(sliced := self.moved.get((value, WHOLE)), Sliced) and wanted and not wanted.partial:
            local, current = sliced, WHOLE
        if self.tokens:
            local = local.piece if wanted is None and isinstance(local, Sliced) else self.tokens.whole(local)
        if wanted is None or wanted == current:
            return local
        if (value, wanted) not in self.moved:
            with internals.new_nodes() as made:
                self.moved[value, wanted] = redistribute(local, current, wanted, self.group, self._evaluate)
            if (current, wanted) == (PARTIAL, WHOLE):
                collectives.mark(made, collectives.is_final(value[0]), value[0])
        return self.moved[value, wanted]

    def _evaluate(self, size: Extent) -> Any:
        return size if isinstance(size, int) else internals.evaluate_expression(size, self.symbols)

    def _tagged(self, node: fx.Node, emit: Callable[[], Any]) -> Any:
        """Give the nodes that ``emit`` adds the tags of the node they come from."""
        with internals.new_nodes() as made:
            result = emit()
        for new in made:
            new.meta.update({key: node.meta[key] for key in _KEPT_META if key in node.meta})
            if new.target is SEED:
                new.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            elif new.meta.get("recompute") is CheckpointPolicy.PREFER_RECOMPUTE:
                # Left to choose, ranks with uneven pieces could recompute different collectives.
                new.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
        return result
