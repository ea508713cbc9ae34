"""Write the ATen ops that some code runs into an FX graph.

``make_fx`` does not serve: it stops where a model reads a value or makes a shape from one, and for a plan
a guess will do.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from autotp.passes import torch_internals as internals
from autotp.passes.call import named, run_for_shapes
from autotp.passes.operations import Functional, written_by
from autotp.passes.rules.finding import has_rule

aten = torch.ops.aten
_SCATTERS = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}


# A loop that a guess drives may never end. These count from the last time that the code came to a new weight.
_MOST_GUESSES = 4096
_MOST_OPS_AFTER_A_GUESS = 100_000
_MOST_KNOWN_ELEMENTS = 2**16


def _index_by_masks(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    numbers: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            numbers += [index.new_empty(index.numel(), dtype=torch.long)] * index.ndim
        else:
            numbers.append(index)
    return aten.index.Tensor(x, numbers)


def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    return x.new_empty(max(minlength, 1), dtype=torch.long if weights is None else weights.dtype)


# For ops whose shapes depend on values: a mask is taken to be all true, and a count to have its least length.
_GUESSED_SHAPES: dict[Any, Callable[..., Tensor]] = {
    aten.nonzero.default: lambda mask: mask.new_empty((mask.numel(), mask.ndim), dtype=torch.long),
    aten.masked_select.default: lambda x, mask: x.new_empty(torch.broadcast_shapes(x.shape, mask.shape).numel()),
    aten.index.Tensor: _index_by_masks,
    aten.bincount.default: _bincount,
}


class Endless(BaseException):
    """The code makes no progress on guessed values. It is not an ``Exception``, which the code itself might catch."""


class Recorder(internals.TorchDispatchMode):
    """While it is active, each op adds a node to ``graph``.

    Where the code reads a value, it gets ``guess``. With no guess, the tensors must have values, and ops really run.
    Each op's node has its result as ``val``, and the number of its autograd node as ``seq_nr``. While ``find_place``
    is set, the node also has its answer as ``place``.
    """

    def __init__(self, graph: fx.Graph, guess: int | None) -> None:
        super().__init__()
        self.graph = graph
        self.find_place: Callable[[], str] | None = None
        self.has_known_sizes = False  # some inputs have their values, though the rest have none
        self.has_guessed_number = False  # and not only answers of yes or no
        self.has_guessed_mask = False
        self._guess = guess
        self._guesses = self._ops_after_a_guess = 0
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}  # holding the tensor keeps its id from being reused

    def has_seen(self, tensor: Tensor) -> bool:
        return id(tensor) in self._nodes

    def node_of(self, tensor: Tensor) -> fx.Node:
        """The node that gives a tensor's latest value. A tensor that no op has made is an input of the graph."""
        if not self.has_seen(tensor):
            self._bind(tensor, self.graph.placeholder(f"input_{len(self._nodes)}"))
        _, node = self._nodes[id(tensor)]
        return node

    def continue_in(self, graph: fx.Graph, copies: dict[fx.Node, fx.Node]) -> None:
        """Go on recording in a copy of the graph so far. ``copies`` is filled with each node's copy."""
        graph.graph_copy(self.graph, copies)
        self.graph = graph
        self._nodes = {key: (tensor, copies[node]) for key, (tensor, node) in self._nodes.items()}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if types and any(map(self._is_new_wrapper, internals.pytree.tree_leaves((args, kwargs)))):
            return NotImplemented  # it turns the op into ops on plain tensors, which come back here
        if op.namespace == "aten" and not has_rule(op):
            with self:  # such a subclass runs below autograd, where composite ops are no longer taken apart
                result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = self._run(op, args, kwargs)
        if op.namespace != "aten" and internals.schema_of(op).is_mutable and has_rule(op):
            self._record_writes(op, args, kwargs, result)
        elif isinstance(result, (Tensor, list, tuple)):
            self._record(op, args, kwargs, result)
        return result

    def _is_new_wrapper(self, value: Any) -> bool:
        """Whether this is a tensor subclass that forward has built around other tensors, as float8 training does."""
        return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not self.has_seen(value)

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """The op's result, or a guess where it depends on values that the tensors do not have."""
        if self.has_known_sizes and _is_work_on_sizes(op, args, kwargs):
            with internals.with_real_tensors():
                return op(*args, **kwargs)
        try:
            return op(*args, **kwargs) if self._guess is None else run_for_shapes(op, args, kwargs)
        except internals.DataDependentOutputException:
            self._guesses += 1
            if self._guesses > _MOST_GUESSES:
                raise Endless from None
            is_flag = op is not internals.read_scalar or args[0].dtype == torch.bool
            self.has_guessed_number |= not is_flag
            return bool(self._guess) if is_flag else self._guess
        except internals.DynamicOutputShapeException:
            if op not in _GUESSED_SHAPES:
                raise
            self.has_guessed_mask |= op is not aten.bincount.default
            return _GUESSED_SHAPES[op](*args, **kwargs)

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        node = self._add_op(op, args, kwargs, result)
        if op is aten.copy_.default:
            self._write_back(node.all_input_nodes[0], node)

    def _record_writes(self, op: Any, args: Any, kwargs: Any, result: Tensor) -> None:
        """Record a kernel that fills its arguments as the compiler will see it, which is as returning them."""
        functional = Functional(op, written_by(op))
        arguments = named(op, args, kwargs)
        filled = [arguments[name] for name in functional.written if arguments[name] is not None]
        self._add_op(internals.auto_functionalized_v2, (op,), functional.keywords((), arguments), [result, *filled])

    def _add_op(self, op: Any, args: Any, kwargs: Any, result: Any) -> fx.Node:
        node_args, node_kwargs = fx.node.map_aggregate((args, kwargs), self._as_argument)
        self._count_op(node_args)
        node = self.graph.call_function(op, node_args, node_kwargs)
        node.meta.update(val=result, seq_nr=internals.current_node_number())
        if self.find_place:
            node.meta["place"] = self.find_place()
        if isinstance(result, Tensor):
            self._bind(result, node)
            return node
        for index, item in enumerate(result):
            if isinstance(item, Tensor):
                self._bind(item, self.graph.call_function(operator.getitem, (node, index)))
        return node

    def _count_op(self, args: Any) -> None:
        if any(isinstance(node, fx.Node) and _is_unused_weight(node) for node in args):
            self._guesses = self._ops_after_a_guess = 0
        if self._guesses:
            self._ops_after_a_guess += 1
        if self._ops_after_a_guess > _MOST_OPS_AFTER_A_GUESS:
            raise Endless

    def _write_back(self, view: fx.Node, written: fx.Node) -> None:
        """After ``x[i] = y``, make later uses of ``x`` depend on ``y``."""
        place = written.meta.get("place")
        while view.target in _SCATTERS:
            base = view.all_input_nodes[0]
            if base.op == "placeholder":
                return
            tensor = base.meta["val"]
            written = self.graph.call_function(_SCATTERS[view.target], (self.node_of(tensor), written, *view.args[1:]))
            written.meta.update(base.meta)
            if place:
                written.meta["place"] = place
            self._bind(tensor, written)
            view = base

    def _bind(self, tensor: Tensor, node: fx.Node) -> None:
        node.meta["val"] = tensor
        self._nodes[id(tensor)] = (tensor, node)

    def _as_argument(self, value: Any) -> Any:
        return self.node_of(value) if isinstance(value, Tensor) else value


def _is_unused_weight(node: fx.Node) -> bool:
    return node.op == "placeholder" and not node.users and isinstance(node.meta["val"], torch.nn.Parameter)


def is_list_of_sizes(tensor: Tensor) -> bool:
    """Whether an input may hold a few sizes, such as each image's grid. Its values are then kept."""
    is_small = tensor.ndim == 2 and tensor.shape[1] <= 3 and len(tensor) <= 16
    return is_small and tensor.dtype in (torch.int32, torch.int64) and type(tensor) is Tensor and not tensor.is_meta


def _is_work_on_sizes(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether an op makes integers from nothing, as ``arange`` does, or takes only integers that have their values."""
    tensors = internals.tensors_in((args, kwargs))
    if not tensors:
        made = run_for_shapes(op, args, kwargs)
        return isinstance(made, Tensor) and not made.is_floating_point() and made.numel() <= _MOST_KNOWN_ELEMENTS
    return all(type(each) is Tensor and not each.is_floating_point() for each in tensors)
