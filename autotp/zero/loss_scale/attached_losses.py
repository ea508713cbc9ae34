"""Bring float16's loss scale to a loss that an autograd function attaches in backward.

Such a function returns a gradient that it has not computed from the one it was given, so the scale is missing from it.
To tell which those are, the ops of its backward are followed. That reads no values, and a function that proves to be
an ordinary one is followed only once.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals

_MOST_SHAPES = 1024
_BLANKS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_BLANKS |= {"zero", "zeros", "zeros_like", "new_zeros"}
_FILLS = {"full", "full_like", "new_full", "fill", "scalar_tensor"}
_FRESH = {"ones_like", "new_ones", "rand_like", "randn_like", *_FILLS}  # they take at most a shape from their operand
_SUMS = {"add", "sub", "rsub", "scatter_add", "index_add"}
_PLACINGS = {"cat", "stack", "where", "scatter", "index_put", "copy"}  # each element comes from one of the operands
_SUMS_WITH_PRODUCT = {"addcmul", "addcdiv", "addmm", "baddbmm"}


class _Origin(enum.IntEnum):
    """Where a tensor's values come from. A product has the highest origin among its factors."""

    SAVED = enum.auto()  # it was there before this backward
    CONSTANT = enum.auto()  # computed, and not from the gradient
    BLANK = enum.auto()  # zeros, or memory that a kernel out of sight may fill
    SCALED = enum.auto()  # computed from the gradient
    MIXED = enum.auto()  # a sum of what has the scale and what lacks it


def _origin_of_result(op: Any, args: Any, kwargs: Any, origin_of: Callable[[Any], _Origin | None]) -> _Origin:
    """``origin_of`` gives that of an argument, or ``None`` for one that does not count."""
    name = internals.packet_name(op).rstrip("_") if isinstance(op, internals.OpOverload) else ""
    if name in _BLANKS or (name in _FILLS and isinstance(args[-1], (int, float)) and args[-1] == 0):
        return _Origin.BLANK
    ignores_first = name in _FRESH or kwargs.get("beta") == 0
    operands = args[ignores_first:], [value for key, value in kwargs.items() if key != "out"]
    terms = [origin for leaf in internals.pytree.tree_leaves(operands) if (origin := origin_of(leaf))]
    highest = max([_Origin.CONSTANT, *terms])
    if name in _SUMS_WITH_PRODUCT and terms and not ignores_first:
        terms = [terms[0], max(terms[1:], default=_Origin.CONSTANT)]
    is_sum = name in _SUMS or (name in _SUMS_WITH_PRODUCT and not ignores_first)
    has_constant_term = (is_sum or name in _PLACINGS) and min(terms, default=highest) <= _Origin.CONSTANT
    if has_constant_term and highest is _Origin.BLANK:
        return _Origin.CONSTANT
    return _Origin.MIXED if has_constant_term and is_sum and highest is _Origin.SCALED else highest


def _if_it_counts(origin: _Origin, value: Any) -> _Origin | None:
    """Indices and masks are no terms, unless they come from the gradient."""
    leaves = internals.pytree.tree_leaves(value)
    is_floating = any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in leaves)
    return origin if is_floating or origin >= _Origin.SCALED else None


def attaches_loss(joint: fx.GraphModule) -> bool:
    """Whether a graph of forward and backward gives a gradient that may lack the scale."""
    origins: dict[fx.Node, _Origin] = {}

    def origin_of(node: Any) -> _Origin | None:
        if not isinstance(node, fx.Node):
            return None
        return _if_it_counts(origins.get(node, _Origin.SAVED), node.meta.get("val"))

    for node in joint.graph.nodes:
        if node.op == "placeholder" and "tangents" in node.name:
            origins[node] = _Origin.SCALED
        elif node.op == "call_function" and node.meta.get("partitioner_tag") != "is_forward":
            origins[node] = _origin_of_result(node.target, node.args, node.kwargs, origin_of)
    gradients = internals.input_gradients(joint).values()
    return any(origin_of(node) not in (None, _Origin.BLANK, _Origin.SCALED) for node in gradients)


@dataclass
class _SharedByViews:
    """What a tensor shares with its views."""

    origin: _Origin = _Origin.SAVED


class _FollowOps(internals.TorchDispatchMode):
    """Finds the origin of each tensor that a backward computes."""

    def __init__(self, grads: Sequence[Any]) -> None:
        super().__init__()
        self.has_lost_track = False  # the gradient has gone where no op shows it
        self._memories = WeakIdKeyDictionary()
        for grad in internals.tensors_in(grads):
            self._memories[grad] = _SharedByViews(_Origin.SCALED)

    def origin_of(self, value: Any) -> _Origin | None:
        return (
            _if_it_counts(self._memories.get(value, _SharedByViews()).origin, value)
            if isinstance(value, Tensor)
            else None
        )

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origin = _origin_of_result(op, args, kwargs or {}, self.origin_of)
        result = op(*args, **(kwargs or {}))
        tensors = internals.tensors_in(result)
        is_hidden = not tensors or op.namespace == "c10d"  # a number for Python, or a write to an argument
        self.has_lost_track |= is_hidden and origin >= _Origin.SCALED
        for tensor in tensors:
            if op.is_view:
                self._memories[tensor] = self._memories.setdefault(args[0], _SharedByViews())
                continue
            memory = self._memories.setdefault(tensor, _SharedByViews())
            is_kept = memory.origin >= _Origin.SCALED  # a write may be to a part alone
            memory.origin = max(origin, memory.origin) if is_kept else origin
        return result


class _FollowCalls(TorchFunctionMode):
    """Notices what no op shows: a kernel that takes addresses, as Triton's do, or a backward inside this one."""

    def __init__(self, ops: _FollowOps) -> None:
        super().__init__()
        self.ops = ops

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("data_ptr", "numpy", "__array__", "tolist", "backward", "grad"):
            origins = map(self.ops.origin_of, internals.tensors_in((args, kwargs)))
            self.ops.has_lost_track |= _Origin.SCALED in origins
        return function(*args, **(kwargs or {}))


class AttachedLosses:
    """Finds the custom autograd functions of a forward, and scales the gradients that they make up.

    Without a ``scale`` it refuses them. That is for a pipeline, which learns its gradients' factor only afterwards.
    """

    def __init__(self, scale: Callable[[], float] | None) -> None:
        self._scale = scale
        self._is_ordinary: dict[Hashable, bool] = {}  # by function, and the inputs that need gradients
        self._plain_shapes: set[int] = set()  # the numbers of nodes of forwards that have only ordinary functions

    def watch(self, outputs: Any, first_node: int) -> None:
        """Walk the graph of a call that has just ended, unless one of its size had nothing to watch."""
        shape = internals.next_node_number() - first_node
        if shape in self._plain_shapes or not torch.is_grad_enabled():
            return
        if len(self._plain_shapes) >= _MOST_SHAPES:
            self._plain_shapes.clear()
        self._plain_shapes.add(shape)
        for node in self._nodes_behind(outputs, first_node):
            function = internals.custom_function_of(node)
            if function is None or function.__module__.partition(".")[0] in ("autotp", "torch"):
                continue
            kind = function, node.needs_input_grad
            if not self._is_ordinary.get(kind):
                self._plain_shapes.discard(shape)
                internals.wrap_backward(node, functools.partial(self._run_backward, kind))

    def _nodes_behind(self, outputs: Any, first_node: int) -> set[Any]:
        waiting = [tensor.grad_fn for tensor in internals.tensors_in(outputs)]
        visited = set()
        while waiting:
            node = waiting.pop()
            if node is not None and node not in visited and internals.node_number(node) >= first_node:
                visited.add(node)
                waiting += [child for child, _ in node.next_functions]
        return visited

    def _run_backward(self, kind: tuple[type, Any], backward: Callable[..., Any], *grads: Any) -> Any:
        if self._is_ordinary.get(kind):
            return backward(*grads)
        ops = _FollowOps(grads)
        with ops, _FollowCalls(ops):
            result = backward(*grads)
        results = result if isinstance(result, tuple) else (result,)
        origins = [ops.origin_of(each) for each in results]
        unscaled = (_Origin.SAVED, _Origin.CONSTANT)
        if ops.has_lost_track or not any(origin in (*unscaled, _Origin.MIXED) for origin in origins):
            self._is_ordinary.setdefault(kind, True)
            return result
        self._is_ordinary[kind] = False
        if self._scale is None:
            raise UsageError(
                f"the backward of {kind[0].__name__} adds a loss of its own, which pp cannot weigh. "
                "Return that loss from forward"
            )
        if _Origin.MIXED in origins:
            raise _refused(kind[0], "adds a term of its own to the gradient that it is given")
        if _Origin.SAVED in origins and _Origin.SCALED not in origins:  # a kernel may have written to it, or not
            raise _refused(kind[0], "returns a saved tensor, and seems not to use the gradient that it is given")
        pairs = zip(results, origins, strict=True)
        return tuple(each * self._scale() if origin in unscaled else each for each, origin in pairs)


def _refused(function: type, what: str) -> UsageError:
    return UsageError(
        f"the backward of {function.__name__} {what}, so float16's loss scale cannot be applied to it. "
        "Return that loss from forward, or use bfloat16"
    )
