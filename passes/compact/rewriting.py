"""Rewrite Dynamo's graph so that each node that treats tokens one by one runs on compact tensors.

Any other node gets padded operands, so scans, convolutions and a router's statistics need no rules here. A value is
changed from one form to the other only when a node asks for it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from .. import torch_internals as internals
from ..call import as_list
from ..context.ops import OWN_USE, STRIPE, UNSTRIPE
from ..extents import estimate, extent
from . import attention, ops
from .dims import FLAT, ROWS_FIRST, OtherSizes, TokenDims, TokenSizes
from .per_token import READ_THE_FIRST, Work, example_of, run_node, work_of

_ON_THE_TENSOR_ITSELF = ("hook", "requires_grad_", "retain_grad")  # they would meet only one of its two forms


def compact_graph(module: fx.GraphModule, others: OtherSizes, exact_rng: bool) -> dict[int, TokenDims] | None:
    """Rewrite a graph that has an ``enter``. ``None`` if that is not safe, and then the graph is as it was.

    The result names the outputs that are now compact, by their position. Each has the shape ``(1, tokens, ...)``.
    """
    rewriting = _Rewriting(module.graph, exact_rng)
    if others.clash_with(rewriting.sizes) or not rewriting.is_possible():
        return None
    with rewriting.fake_mode, internals.enable_python_dispatcher():
        leaving = rewriting.run()
    module.recompile()
    return leaving


class _Rewriting:
    def __init__(self, graph: fx.Graph, exact_rng: bool) -> None:
        self.graph = graph
        self.entries: list[Any] = list(graph.find_nodes(op="call_function", target=ops.enter))
        _, self.kept, self.stands_for, self.counts = self.entries[0].args
        self.fake_mode = example_of(self.kept).fake_mode
        self.ruler = None  # under cp: of the stripe
        batch, length = example_of(self.stands_for).shape
        if self.counts is not None:
            self.ruler = _unstripe_of(self.entries[0]).args[1]
            length = example_of(self.ruler).shape[0]  # type: ignore[arg-type]
        self.sizes = TokenSizes(extent(batch), extent(length))
        self.draws_padded = exact_rng or self.ruler is not None  # the ranks of a cp group would draw alike
        self.written = {_memory(x) for node in graph.nodes for x in _tensors(node) if internals.version_of(x) > 0}
        self.compact: dict[fx.Node, fx.Node] = {}  # of the nodes that are computed in that form
        self.replaced: dict[fx.Node, None] = {}  # those of them that are not also computed padded, in order
        self.changed: dict[tuple[fx.Node, str], fx.Node] = {}  # values that were brought into another form
        self.of_tokens: set[fx.Node] = set()  # what depends on the tokens
        self.node = self.entries[0]  # the one that is being rewritten

    def is_possible(self) -> bool:
        if any(word in str(node.target) for node in self._calls() for word in _ON_THE_TENSOR_ITSELF):
            return False
        arguments = [*self.entries, *(map(_unstripe_of, self.entries) if self.ruler else ())]
        return not any(map(self._is_written, arguments))  # the write would not reach the caller's tensor

    def _calls(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op in ("call_function", "call_method")]

    def run(self) -> dict[int, TokenDims]:
        for node in self._calls():
            self.node = node
            with self.graph.inserting_before(node):
                self._rewrite(node)
        self.node = output = self.graph.output_node()
        with self.graph.inserting_before(output):
            leaving = self._rewrite_outputs(output)
        for node in reversed(self.replaced):
            self.graph.erase_node(node)
        return leaving

    # One node

    def _rewrite(self, node: Any) -> None:
        if node.target is ops.enter or self.of_tokens.intersection(node.all_input_nodes):
            self.of_tokens.add(node)
        if "example_value" not in node.meta:  # it may turn gradients on or off
            self.changed.clear()
        if node.target is ops.to_rows and node.args[0] in self.compact:
            rows = self.compact[node.args[0]]
            node.replace_all_uses_with(rows if node.args[2] else self._emit(torch.squeeze, rows, 0))
            self.replaced[node] = None
            return
        compact, also_padded = self._known_compact(node), False
        if compact is None and (work := self._work(node)):
            compact = self._run_compact(node, work)
            is_repeated = work is Work.RESHAPE and not self.replaced.keys() & node.all_input_nodes
            also_padded = work is Work.EXPAND or is_repeated  # it is cheaper to spread what is repeated
        if compact is None or also_padded:
            node.args, node.kwargs = fx.node.map_arg((node.args, node.kwargs), self._padded)
        if compact is None:
            return
        self.compact[node] = compact
        if not also_padded:
            self.replaced[node] = None
        if self._is_written(node) and isinstance(example_of(node), Tensor):  # only one form could take the write
            padded = self._padded(node)
            self.of_tokens.add(padded)
            node.replace_all_uses_with(padded)
            padded.meta["example_value"] = example_of(node)

    def _known_compact(self, node: Any) -> fx.Node | None:
        """For the nodes that are not judged by their ops."""
        if node.target is ops.enter:
            return None if self.ruler else node.args[0]
        if node.target is UNSTRIPE and node.args[0] in self.entries:
            return node.args[0].args[0]
        if node.target is ops.from_rows:
            return self._emit(torch.unsqueeze, node.args[0], 0)
        if node.target is operator.getitem and isinstance(example_of(node.args[0]), (tuple, list)):
            parts = self.compact.get(node.args[0])
            return parts and self._emit(operator.getitem, parts, node.args[1])
        if given := attention.causal_call(node):
            operands = [given[name] for name in ("query", "key", "value")]
            if all(self._dims(each) == TokenDims(0, 2) for each in operands):
                mask, *rows = given["attn_mask"].args
                how = (mask, rows, given.get("scale"), example_of(node).dtype)
                return self._emit(attention.attend, *map(self._compacted, operands), *how)
        return None

    def _work(self, node: fx.Node) -> Work | None:
        """What the node does, if it can run on compact tensors and that gains something."""
        results = as_list(node.meta.get("example_value"))
        if not all((dims := self.sizes.dims_of(x)) and dims.batch is not None for x in results):
            return None
        has_parts = not isinstance(example_of(node), Tensor)
        if has_parts and not all(user.target is operator.getitem and type(user.args[1]) is int for user in node.users):
            return None
        operands = {_memory(x) for each in node.all_input_nodes for x in _tensors(each)}
        if self._is_written(node) and (has_parts or _memory(results[0]) in operands):
            return None
        work = work_of(node, self.sizes)
        if work is Work.RANDOM and self.draws_padded:
            return None
        read = node.all_input_nodes[:1] if node.target in READ_THE_FIRST else node.all_input_nodes
        return work if work is Work.PRODUCT or self.compact.keys() & read else None

    def _run_compact(self, node: fx.Node, work: Work) -> fx.Node | None:
        """``None`` if the node's other arguments fit only padded tensors."""
        if work in (Work.RESHAPE, Work.EXPAND):
            source = next(each for each in node.all_input_nodes if each in self.compact)
            shape = self._dims(node).compact_shape(list(map(extent, example_of(node).shape)), -1)
            if source is not node.all_input_nodes[0] or not all(isinstance(size, int) for size in shape):
                return None
            return self._emit(torch.reshape if work is Work.RESHAPE else _expand, self.compact[source], shape)
        if any(isinstance(each.meta.get("example_value"), torch.SymInt) for each in node.all_input_nodes):
            return None
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._operand)
        try:
            value = run_node(node, *fx.node.map_arg((args, kwargs), example_of))
        except (RuntimeError, ValueError):
            return None
        tokens = extent(example_of(self.kept).shape[0])
        for found, padded in zip(as_list(value), as_list(example_of(node)), strict=True):
            dims = self.sizes.dims_of(padded)
            if not dims or list(map(extent, found.shape)) != dims.compact_shape(
                list(map(extent, padded.shape)), tokens
            ):
                return None
        made = self.graph.create_node(node.op, node.target, args, kwargs)
        made.meta = node.meta | {"example_value": value}
        return made

    def _rewrite_outputs(self, output: Any) -> dict[int, TokenDims]:
        """Activations leave compact. Where they are spread again, a gradient for a skipped position is noticed."""
        values, leaving = list(output.args[0]), {}
        for index, node in enumerate(values):
            dims = self.sizes.dims_of(node.meta.get("example_value"))
            if dims in (ROWS_FIRST, FLAT) and node in self.of_tokens and example_of(node).is_floating_point():
                compact = self._compacted(node)
                values[index] = (
                    self._emit(torch.unsqueeze, compact, 0) if dims is not None and dims.is_flat else compact
                )
                leaving[index] = dims
            else:
                values[index] = self._padded(node)
        output.args = (tuple(values),)
        return leaving

    # The forms of a value

    def _dims(self, node: fx.Node) -> Any:
        return self.sizes.dims_of(node.meta.get("example_value"))

    def _is_written(self, node: fx.Node) -> bool:
        return any(_memory(x) in self.written for x in _tensors(node))

    def _operand(self, node: fx.Node) -> fx.Node:
        """What a node that runs on compact tensors gets for an argument."""
        if self._dims(node):
            return self._compacted(node)
        if self.ruler and any(x.requires_grad for x in _tensors(node)):
            return self._once(node, "own", lambda: self._emit(OWN_USE, node))
        return node

    def _compacted(self, node: fx.Node) -> fx.Node:
        return self.compact.get(node) or self._once(node, "compact", lambda: self._take(node))

    def _padded(self, node: fx.Node) -> fx.Node:
        return self._once(node, "padded", lambda: self._spread(node)) if node in self.replaced else node

    def _once(self, node: fx.Node, form: str, make: Callable[[], fx.Node]) -> fx.Node:
        if (node, form) not in self.changed or self._is_written(node):
            self.changed[node, form] = make()
        return self.changed[node, form]

    def _take(self, node: fx.Node) -> fx.Node:
        dims = self._dims(node)
        kept = self.kept
        if dims.batch is None:
            kept = self._once(self.kept, "columns", lambda: self._emit(_columns, self.kept, self.stands_for))
        if self.ruler:
            node = self._emit(STRIPE, node, self.ruler, dims.length, 1)
        return self._emit(ops.take, node, kept, tuple(dims))

    def _spread(self, node: fx.Node) -> fx.Node:
        dims, example = self._dims(node), example_of(node)
        padded = self._emit(ops.spread, self.compact[node], self.stands_for, self.counts, tuple(dims))
        if self.ruler:
            padded = self._emit(UNSTRIPE, padded, self.ruler, dims.length, 1)
        steps = list(map(estimate, example.stride()))
        order = sorted(range(example.ndim), key=lambda dim: -steps[dim])
        return self._emit(_laid_out, padded, order) if all(steps) else padded  # so that its views stay valid

    def _emit(self, function: Any, *args: Any) -> fx.Node:
        made = self.graph.call_function(function, args)
        made.meta = self.node.meta | {"example_value": function(*fx.node.map_arg(args, example_of))}
        return made


def _unstripe_of(entry: fx.Node) -> fx.Node:
    return next(user for user in entry.users if user.target is UNSTRIPE)


def _tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in as_list(node.meta.get("example_value")) if isinstance(x, Tensor) and x.layout == torch.strided]


def _memory(tensor: Tensor) -> object:
    return tensor.untyped_storage()


def _expand(tensor: Tensor, shape: list[int]) -> Tensor:
    return tensor.expand(shape)


def _columns(kept: Tensor, stands_for: Tensor) -> Tensor:
    return kept % stands_for.shape[1]


def _laid_out(tensor: Tensor, order: list[int]) -> Tensor:
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.ndim)])
