"""A tensor of whole shape that holds only this rank's piece.

It carries pieces between compiled regions, and runs uncompiled code on them one op at a time with the compiler's
own rules. So code that Dynamo cannot capture is still parallel, at the price of Python overhead and of reducing
each partial sum at once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.passes import torch_internals as internals
from autotp.passes.call import named
from autotp.passes.placement import WHOLE, Placement
from autotp.passes.redistribute import redistribute
from autotp.passes.rules.finding import has_rule
from autotp.runtime import slow_paths
from autotp.runtime.context import Context

from .piece_holder import PieceHolder, piece_of
from .on_pieces import Dispatch

# These views only mark a tensor as conjugated or negated, and a wrapper cannot carry the mark.
_WITHOUT_A_MARK = {
    torch.ops.aten._conj.default: torch.ops.aten._conj_physical.default,
    torch.ops.aten._neg_view.default: torch.ops.aten.neg.default,
}


class SplitTensor(PieceHolder):
    """To the model's code it is the whole tensor. Every rank of its tp group must run the same ops on it."""

    __torch_function__: Any = internals.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        op = _WITHOUT_A_MARK.get(op, op)
        if not has_rule(op):  # inference mode leaves composite ops as they are
            result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        result = Dispatch(op, named(op, args, kwargs), SplitTensor).run()
        if torch.Tag.inplace_view in op.tags:
            return internals.return_and_correct_aliasing(op, args, kwargs, result)
        return result

    def whole_for_kernel(self, kernel: str) -> Tensor:
        if self.placement.cut:
            self.context.slow_paths.warn_of_gather(f"{kernel} with these arguments", slow_paths.NOT_AN_OP)
        if self.requires_grad and torch.is_grad_enabled():
            return gathered(self)
        self.gather_memory()  # it may be a state that the kernel updates
        return self.piece

    def as_plain(self) -> Tensor:
        return gathered(self)

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, expected_type: Any = None) -> Tensor:
        """torch asks for this where uncompiled code has given a graph's whole output a split tensor for a gradient."""
        return gathered(self)

    # The methods below read memory without going through an op.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, {self.placement})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return gathered(self).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return gathered(self).detach().clone()

    def numpy(self, *, force: bool = False) -> Any:
        array = gathered(self).numpy(force=force)
        if self._memory.weight is not None:  # a write would be lost
            array.setflags(write=False)
        return array

    def tolist(self) -> Any:
        return gathered(self).tolist()

    def data_ptr(self) -> int:
        """Triton asks for this at a launch. The kernel then reads and writes the whole tensor, as on one device."""
        if self.placement.cut:
            self.context.slow_paths.warn_of_gather("a kernel that reads its tensors by address", slow_paths.NOT_AN_OP)
        self.gather_memory()
        return self.piece.data_ptr()


class _Wrap(torch.autograd.Function):
    """A piece as a split tensor. Backward: this rank's piece of the gradient."""

    @staticmethod
    def forward(ctx: Any, piece: Tensor, placement: Placement, context: Context, cls: type[SplitTensor]) -> Tensor:
        ctx.placement = placement
        ctx.context = context
        return cls.of(piece.detach(), placement, context)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return piece_of(grad.to_dense() if grad.is_sparse else grad, ctx.placement, ctx.context), None, None, None


class _Unwrap(torch.autograd.Function):
    """A split tensor's piece under a placement. Backward: the gradient, split as the tensor was."""

    @staticmethod
    def forward(ctx: Any, tensor: SplitTensor, placement: Placement) -> Tensor:
        ctx.source = tensor.placement
        ctx.target = placement
        ctx.context = tensor.context
        return tensor.placed(placement).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad = redistribute(grad, ctx.target, ctx.source, ctx.context.tp_group).contiguous()
        if ctx.source.cut:
            grad = SplitTensor.of(grad, ctx.source, ctx.context)
        return grad, None


def wrap(piece: Tensor, placement: Placement, context: Context, cls: type[SplitTensor] = SplitTensor) -> SplitTensor:
    """The split tensor of which this is the rank's piece. Gradients flow back to the piece."""
    if not torch.is_grad_enabled():
        return cls.of(piece.detach(), placement, context)
    return _Wrap.apply(piece, placement, context, cls)


def wrap_weight(piece: Tensor, placement: Placement, context: Context) -> SplitTensor:
    """As ``wrap``, for a weight. It refuses a write that would land in a gathered copy and be lost."""
    weight = wrap(piece, placement, context)
    weight._memory.weight, weight.is_weight = piece, True
    return weight


def unwrap(tensor: SplitTensor) -> Tensor:
    """This rank's piece, as a plain tensor through which gradients flow."""
    if not torch.is_grad_enabled():
        return tensor.placed(tensor.placement).detach()
    with internals.without_subclass_functions():
        return _Unwrap.apply(tensor, tensor.placement)


def gathered(tensor: SplitTensor) -> Tensor:
    """The whole tensor, as a plain one. Every rank must call this."""
    with internals.without_subclass_functions():
        return _Unwrap.apply(tensor, WHOLE).contiguous()


def map_tensors(function: Callable[[Any], Any], value: Any, kinds: type | tuple[type, ...]) -> Any:
    """Apply ``function`` to the leaves of these kinds. Nested outputs are rebuilt only if they have such a leaf."""
    leaves, structure = internals.pytree.tree_flatten(value)
    if not any(isinstance(leaf, kinds) for leaf in leaves):
        return value
    mapped = [function(leaf) if isinstance(leaf, kinds) else leaf for leaf in leaves]
    return internals.pytree.tree_unflatten(mapped, structure)
