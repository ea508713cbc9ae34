"""A tensor of whole shape that holds only this rank's piece.

It carries pieces between compiled regions, and runs uncompiled code on them one op at a time with the compiler's
own rules. So code that Dynamo cannot capture is still parallel, at the price of Python overhead and of reducing
each partial sum at once.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.core.errors import UsageError
from autotp.passes import torch_internals as internals
from autotp.passes.call import Arguments, Call, as_list, members, named, replaced, run_for_shapes, unnamed
from autotp.passes.operations import Writing
from autotp.passes.placement import WHOLE, Placement, place
from autotp.passes.randomness import run_op
from autotp.passes.redistribute import redistribute, routes
from autotp.passes.rules import has_rule, rule_for
from autotp.passes.site import Site
from autotp.passes.strategy import Settings, Strategy, choose, on_whole_tensors
from autotp.passes.torch_internals import (
    FakeTensorMode,
    OpOverload,
    pytree,
    return_and_correct_aliasing,
    wrapper_tensor,
)

from .context import Context

# These update their running statistics in training, though their schemas do not say so.
_UNDECLARED_WRITES = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm")


@dataclass
class _Memory:
    """What a tensor shares with its views. Once ``whole`` is set, every one of them reads and writes that."""

    piece: Tensor
    placement: Placement
    shape: torch.Size
    strides: tuple[int, ...]
    is_weight: bool = False
    has_views: bool = False
    whole: Tensor | None = None


class SplitTensor(Tensor):
    context: Context
    _memory: _Memory
    _piece: Tensor
    _placement: Placement

    __torch_function__: Any = internals.NO_TORCH_FUNCTION

    @classmethod
    def of(cls, piece: Tensor, placement: Placement, context: Context, like: Tensor | None = None) -> Any:
        """``like`` gives the strides, which otherwise follow the piece's."""
        if like is None:
            shape = placement.whole_shape(piece.shape, context.mesh["tp"].rank)
            order = list(range(piece.ndim)) if piece.is_contiguous() else _dim_order(piece)
            like = torch.empty_permuted(shape, order, device="meta")
        tensor = wrapper_tensor(cls, like.shape, like.stride(), int(like.storage_offset()), piece)
        tensor.context, tensor._piece, tensor._placement = context, piece, placement
        tensor._memory = _Memory(piece, placement, like.shape, like.stride())
        internals.refuse_pointer(tensor)
        return tensor

    @property
    def placement(self) -> Placement:
        return self._placement if self._memory.whole is None else WHOLE

    @property
    def piece(self) -> Tensor:
        whole = self._memory.whole
        return self._piece if whole is None else whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def placed(self, placement: Placement) -> Tensor:
        return redistribute(self.piece, self.placement, placement, self.context.tp_group)

    def gather_memory(self) -> None:
        """For a view or a write that pieces cannot express: from now on, this tensor and its views are whole."""
        memory = self._memory
        if memory.whole is None:
            whole = redistribute(memory.piece, memory.placement, WHOLE, self.context.tp_group)
            memory.whole = whole.new_empty_strided(memory.shape, memory.strides).copy_(whole)

    # These read memory without going through an op.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, {self.placement})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return gathered(self).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return gathered(self).detach().clone()

    def numpy(self, *, force: bool = False) -> Any:
        return gathered(self).numpy(force=force)

    def tolist(self) -> Any:
        return gathered(self).tolist()

    def data_ptr(self) -> int:
        """Triton asks for this at a launch. The kernel then reads and writes the whole tensor, as on one device."""
        if self.placement.cut:
            self.context.slow_paths.warn_of_gathers({"a kernel that reads its tensors by address": False})
        self.gather_memory()
        return self.piece.data_ptr()

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if not has_rule(op) and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # inference mode leaves composite ops as they are
        result = _Dispatch(op, named(op, args, kwargs)).run()
        return return_and_correct_aliasing(op, args, kwargs, result) if torch.Tag.inplace_view in op.tags else result


def _dim_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=lambda dim: -tensor.stride()[dim])


def _with_strides_like(piece: Tensor, like: Tensor) -> Tensor:
    """A view that is valid for the whole tensor must be valid for the piece."""
    order = _dim_order(like)
    if piece.permute(order).is_contiguous():
        return piece
    return torch.empty_permuted(piece.shape, order, dtype=piece.dtype, device=piece.device).copy_(piece)


class _Dispatch:
    """One op with a split operand."""

    def __init__(self, op: OpOverload, arguments: Arguments) -> None:
        self.op, self.arguments = op, arguments
        self.operands: dict[str, Tensor] = dict(members(arguments, lambda value: isinstance(value, Tensor)))
        self.split = {name: x for name, x in self.operands.items() if isinstance(x, SplitTensor)}
        self.context = next(iter(self.split.values())).context
        aliased = {a.name: a.alias_info.is_write for a in internals.schema_of(op).arguments if a.alias_info}
        self.written = [name for name in self.operands if aliased.get(name.split(".")[0])]
        if internals.packet_name(op) in _UNDECLARED_WRITES and arguments["training"]:
            self.written = [name for name in ("running_mean", "running_var") if name in self.operands]
        # A kernel that fills other arguments than its first is treated as returning them.
        self.fills = has_rule(op) and self.written not in ([], ["self"]) and not internals.is_out_variant(op)
        self.viewed = [name for name in self.split if aliased.get(name) is False]

    def run(self) -> Any:
        planned = self._plan()
        if planned is None:
            return self._run_whole()
        call, strategy, likes = planned
        group = self.context.tp_group
        pieces = {
            name: x.placed(strategy.operands[name])
            if isinstance(x, SplitTensor)
            else redistribute(x, WHOLE, strategy.operands[name], group)
            for name, x in self.operands.items()
        }
        result = run_op(Site(call, strategy, group, self.context.options.exact_rng), replaced(self.arguments, pieces))
        if self.fills:
            return self._finish_filling(result, pieces, strategy, likes)
        if self.written:
            if result is not pieces["self"]:
                pieces["self"].copy_(result)
            torch.autograd.graph.increment_version(pieces["self"])  # a compiled region may have saved this piece
            return self.operands["self"]
        outputs = self._outputs(as_list(result), strategy.results, likes)
        return type(result)(outputs) if isinstance(result, (list, tuple)) else outputs[0]

    def _finish_filling(self, results: Any, pieces: dict[str, Tensor], strategy: Strategy, likes: list[Any]) -> Any:
        """Bring what the kernel wrote to the tensors that it was meant for, and return the op's own results."""
        own = len(results) - len(self.written)
        for name, placement in zip(self.written, strategy.results[own:], strict=True):
            target = self.operands[name]
            memory, wanted = (target.piece, target.placement) if isinstance(target, SplitTensor) else (target, WHOLE)
            if pieces[name] is not memory or placement != wanted:
                memory.copy_(redistribute(pieces[name], placement, wanted, self.context.tp_group))
        outputs = self._outputs(results[:own], strategy.results[:own], likes[:own])
        return tuple(outputs) if own > 1 else outputs[0]

    def _outputs(self, pieces: Sequence[Any], placements: Sequence[Placement], likes: Sequence[Any]) -> list[Any]:
        outputs, group = [], self.context.tp_group
        for piece, placement, like in zip(pieces, placements, likes, strict=True):
            if isinstance(piece, Tensor) and self.viewed:
                piece = self._view(piece, placement, like)
            elif isinstance(piece, Tensor):
                reduced = place(placement.cut, placement.dim)
                piece = redistribute(piece, placement, reduced, group)
                if reduced.cut:
                    piece = SplitTensor.of(_with_strides_like(piece, like), reduced, self.context, like)
            outputs.append(piece)
        return outputs

    def _plan(self) -> tuple[Call, Strategy, list[Any]] | None:
        """How to run on pieces, if that keeps the meaning of views and writes."""
        placements = {name: self.split[name].placement if name in self.split else WHOLE for name in self.operands}
        if all(placement == WHOLE for placement in placements.values()):
            return None
        writes_elsewhere = self.written not in ([], ["self"]) and not self.fills
        if not has_rule(self.op) or torch.Tag.inplace_view in self.op.tags or writes_elsewhere:
            self._gathering(False)
            return None
        if internals.packet_name(self.op).startswith(("index", "_index")) and any(
            x.dtype == torch.bool for x in self.operands.values()
        ):
            self._gathering(True)  # the result's shape depends on the data
            return None
        described = {
            name: _Geometry(x.shape, x.stride(), int(x.storage_offset()), x.dtype, x.device)
            for name, x in self.operands.items()
        }
        arguments = tuple(_hashable(value) for value in replaced(self.arguments, described).values())
        filled, written = (tuple(self.written), []) if self.fills else ((), self.written)
        call, strategy, likes = _decide(self.op, filled, tuple(placements.items()), self.context.settings, *arguments)
        unmoved = all(strategy.operands[name] == placements[name] for name in written + self.viewed)
        in_place = not written or strategy.results[0] == placements["self"]
        partial = any(result.partial for result in strategy.results)
        if not (unmoved and in_place) or (partial and (written or self.viewed)):
            self._gathering(True)
            return None
        tp = self.context.mesh["tp"].size
        if any("all_gather" in routes(placements[name], wanted, tp) for name, wanted in strategy.operands.items()):
            self._gathering(True)
        return call, strategy, likes

    def _gathering(self, has_rule: bool) -> None:
        self.context.slow_paths.warn_of_gathers({str(self.op): has_rule})

    def _run_whole(self) -> Any:
        for name in self.written + self.viewed:
            if name in self.split:
                self._require_writable(name)
                self.split[name].gather_memory()
        wholes = {name: x.placed(WHOLE) for name, x in self.split.items()}
        args, kwargs = unnamed(self.op, replaced(self.arguments, wholes))
        result = self.op(*args, **kwargs)
        originals = {id(whole): self.split[name] for name, whole in wholes.items() if name in self.written}
        if self.viewed:
            return pytree.tree_map_only(Tensor, lambda view: self._view(view, WHOLE, view), result)
        return pytree.tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)

    def _require_writable(self, name: str) -> None:
        memory = self.split[name]._memory
        if torch.Tag.inplace_view in self.op.tags:
            if (
                memory.has_views and internals.packet_name(self.op) != "detach_"
            ):  # autograd would replay them on the new shape
                raise UsageError(f"{self.op} reshapes a split tensor that has views. Use the op that is not in place")
        elif name in self.written and memory.is_weight:
            raise UsageError(f"forward writes to a split weight with {self.op}. Make it replicated in the plan")

    def _view(self, piece: Tensor, placement: Placement, like: Tensor) -> SplitTensor:
        view = SplitTensor.of(piece, placement, self.context, like)
        view._memory = self.split[self.viewed[0]]._memory
        view._memory.has_views = True
        return view


class _Geometry(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


def _hashable(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=4096, typed=True)
def _decide(
    op: OpOverload,
    filled: tuple[str, ...],
    placements: tuple[tuple[str, Placement], ...],
    settings: Settings,
    *values: Any,
) -> tuple[Call, Strategy, list[Any]]:
    """The strategy, and tensors without values that are like the whole results."""
    on_meta = op.namespace == "aten"  # another library's shape function may ask what its device can do

    def without_values(value: Any) -> Any:
        if isinstance(value, _Geometry):
            shape, strides, offset, dtype, device = value
            span = offset + 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
            memory = torch.empty(span, dtype=dtype, device="meta" if on_meta else device)
            return memory.as_strided(shape, strides, offset)
        if isinstance(value, tuple):
            return [without_values(item) for item in value]
        return torch.device("meta") if on_meta and isinstance(value, torch.device) else value

    runs = Writing(op, filled) if filled else op
    with contextlib.nullcontext() if on_meta else FakeTensorMode():
        args, kwargs = unnamed(op, named(op, [without_values(value) for value in values], {}))
        likes = run_for_shapes(runs, args, kwargs)
    call = Call.of(runs, args, kwargs, likes)
    rule = rule_for(call)
    return call, choose(rule, dict(placements), settings) if rule else on_whole_tensors(call), as_list(likes)


def _piece_of(x: Tensor, placement: Placement, context: Context) -> Tensor:
    return x.placed(placement) if isinstance(x, SplitTensor) else redistribute(x, WHOLE, placement, context.tp_group)


class _Wrap(torch.autograd.Function):
    """A piece as a split tensor. Backward: this rank's piece of the gradient."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, placement: Placement, context: Context, cls: type[SplitTensor]) -> Tensor:
        ctx.placement, ctx.context = placement, context
        return cls.of(piece.detach(), placement, context)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _piece_of(grad, ctx.placement, ctx.context), None, None, None


class _Unwrap(torch.autograd.Function):
    """A split tensor's piece under a placement. Backward: the gradient, split as the tensor was."""

    @staticmethod
    def forward(ctx: Any, x: SplitTensor, placement: Placement) -> Tensor:
        ctx.source, ctx.target, ctx.context = x.placement, placement, x.context
        return x.placed(placement).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        piece = redistribute(grad, ctx.target, ctx.source, ctx.context.tp_group).contiguous()
        return SplitTensor.of(piece, ctx.source, ctx.context) if ctx.source.cut else piece, None


def wrap(piece: Tensor, placement: Placement, context: Context, cls: type[SplitTensor] = SplitTensor) -> SplitTensor:
    return _Wrap.apply(piece, placement, context, cls)


def wrap_weight(piece: Tensor, placement: Placement, context: Context) -> SplitTensor:
    weight = wrap(piece, placement, context)
    weight._memory.is_weight = True
    return weight


def unwrap(x: SplitTensor) -> Tensor:
    with internals.without_subclass_functions():
        return _Unwrap.apply(x, x.placement)


def gathered(x: SplitTensor) -> Tensor:
    """The whole tensor, as a plain one. Every rank must call this."""
    with internals.without_subclass_functions():
        return _Unwrap.apply(x, WHOLE).contiguous()


def map_tensors(function: Callable[[Any], Any], value: Any, kinds: type | Sequence[type]) -> Any:
    """Apply ``function`` inside nested outputs, rebuilding them only if there is something to apply it to."""
    leaves, structure = pytree.tree_flatten(value)
    if not any(isinstance(leaf, kinds) for leaf in leaves):  # type: ignore[arg-type]
        return value
    return pytree.tree_unflatten([function(x) if isinstance(x, kinds) else x for x in leaves], structure)  # type: ignore[arg-type]
