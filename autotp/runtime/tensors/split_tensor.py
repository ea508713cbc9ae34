"""A tensor of whole shape that holds only this rank's part.

It carries parts between compiled regions, and runs uncompiled code on them one op at a time with the compiler's own
rules. So code that Dynamo cannot capture is still parallel, at the price of Python overhead and of reducing each
partial sum at once.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from autotp.core.errors import UsageError
from autotp.core.places import users_line
from autotp.core.replicas import plain_gradient
from autotp.passes import torch_internals as internals
from autotp.passes.call import named
from autotp.passes.context.stripes import Stripe
from autotp.passes.placement import WHOLE, Placement
from autotp.passes.rules.finding import has_rule
from autotp.runtime import slow_paths
from autotp.runtime.context import Context

from . import on_pieces, on_stripes
from .dispatch import Dispatch
from .distributions import UNSPLIT, Distribution, Pieces, Stripes

# These views only mark a tensor as conjugated or negated, and a wrapper cannot carry the mark.
_WITHOUT_A_MARK = {
    torch.ops.aten._conj.default: torch.ops.aten._conj_physical.default,
    torch.ops.aten._neg_view.default: torch.ops.aten.neg.default,
}


@dataclass
class SplitMemory:
    """What a tensor shares with its views. Once ``whole`` is set, every one of them reads and writes that."""

    local: Tensor
    distribution: Distribution
    shape: torch.Size
    strides: tuple[int, ...]
    weight: Tensor | None = None  # the parameter or the compute copy that ``local`` is of, if it is one
    has_views: bool = False
    whole: Tensor | None = None


class SplitTensor(Tensor):
    """To the model's code it is the whole tensor. All the ranks that share it must run the same ops on it."""

    __torch_function__: Any = internals.NO_TORCH_FUNCTION
    context: Context
    memory: SplitMemory
    made_as: Distribution  # which it has until its memory is gathered
    is_weight = False  # a module's attribute gave this very tensor, of which others are views
    _local: Tensor

    @classmethod
    def of(cls, local: Tensor, distribution: Distribution, context: Context, like: Tensor | None = None) -> Any:
        """Wrap this rank's part, without autograd. ``like`` gives the whole's strides."""
        if like is None:
            like = distribution.whole_like(local, context)
            local = local if isinstance(distribution, Pieces) else local.contiguous()
        tensor = internals.wrapper_tensor(cls, like.shape, like.stride(), int(like.storage_offset()), local)
        tensor.context, tensor._local, tensor.made_as = context, local, distribution
        tensor.memory = SplitMemory(local, distribution, like.shape, like.stride())
        internals.refuse_pointer(tensor)
        return tensor

    def view_of(self, local: Tensor, distribution: Distribution, like: Tensor) -> SplitTensor:
        """A tensor that shares this one's memory."""
        view = SplitTensor.of(local, distribution, self.context, like)
        view.memory = self.memory
        view.memory.has_views = True
        return view

    @property
    def distribution(self) -> Distribution:
        return self.made_as if self.memory.whole is None else UNSPLIT

    @property
    def placement(self) -> Placement:
        return self.distribution.placement

    @property
    def local(self) -> Tensor:
        """What this rank holds. After ``gather_memory`` that is everything."""
        whole = self.memory.whole
        if whole is None:
            return self._local
        if whole.dtype != self.dtype:  # as a complex view of real numbers
            whole = whole.new_empty(0, dtype=self.dtype).set_(whole.untyped_storage())
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    @property
    def piece(self) -> Tensor:
        """What this rank holds under ``placement``, in the tensor's own memory."""
        if not isinstance(self.distribution, Pieces):
            self.gather_memory()
        return self.local

    def local_as(self, target: Distribution) -> Tensor:
        """What this rank would hold under another distribution. It may take a collective."""
        held = self.distribution
        if target.holds_pieces and held.placement.cut:
            return target.own(self, self.context)
        if held.keeps_gathered and target != held:
            self.gather_memory()
        return self.distribution.moved(self.local, target, self.context)

    def gather_memory(self) -> None:
        """Make this tensor and its views whole from now on, for a view or a write that parts cannot express."""
        memory = self.memory
        if memory.whole is None:
            whole = memory.distribution.moved(memory.local, UNSPLIT, self.context)
            is_usable = memory.distribution.keeps_gathered and whole.stride() == memory.strides
            memory.whole = whole if is_usable else whole.new_empty_strided(memory.shape, memory.strides).copy_(whole)

    def take_data_of(self, value: Tensor) -> None:
        """``self.data = value``. Views keep the old memory, and a weight's parameter gets the new."""
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise UsageError(
                f"forward assigns a {value.dtype} {tuple(value.shape)} to .data of a split {self.dtype} "
                f"{tuple(self.shape)}. Use the new tensor itself. Seen at {users_line(sys._getframe())}"
            )
        if not isinstance(self.made_as, Pieces):
            self._local, self.made_as = self.piece, UNSPLIT
        weight = self.memory.weight if self.is_weight else None
        with torch.no_grad():
            piece = local_of(value, self.made_as, self.context).detach()
        if weight is not None:
            piece = piece.contiguous()
            weight.data = piece
        elif piece.stride() != self._local.stride():
            piece = torch.empty_like(self._local).copy_(piece)
        self._local = piece
        self.memory = SplitMemory(piece, self.made_as, self.shape, self.stride(), weight)

    def hide_writes(self) -> None:
        """For ``.data`` of a weight. As on one device, a write to it must not trouble a backward that has saved it."""
        if self.memory.weight is not None:
            self._local = self._local.data

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default:
            return args[0].view_of(args[0]._local.detach(), args[0].made_as, args[0])
        op = _WITHOUT_A_MARK.get(op, op)
        if not has_rule(op):  # inference mode leaves composite ops as they are
            result = op.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        dispatch = Dispatch(op, named(op, args, kwargs), SplitTensor)
        result = on_stripes.run(dispatch)
        if result is NotImplemented:
            result = on_pieces.run(dispatch)
        if torch.Tag.inplace_view in op.tags:
            return internals.return_and_correct_aliasing(op, args, kwargs, result)
        return result

    def whole_for_kernel(self, kernel: str) -> Tensor:
        """A plain tensor with all the elements, for the kernel of that name to read and update."""
        if self.placement.cut:
            self.context.slow_paths.warn_of_gather(f"{kernel} with these arguments", slow_paths.NOT_AN_OP)
        if self.requires_grad and torch.is_grad_enabled():
            return gathered(self)
        self.gather_memory()  # it may be a state that the kernel updates
        return self.local

    def as_plain(self) -> Tensor:
        return gathered(self)

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, expected_type: Any = None) -> Tensor:
        """torch asks for this where uncompiled code has given a graph's whole output a split tensor for a gradient."""
        return gathered(self)

    # The methods below read memory without going through an op.

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype}, {self.distribution})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return gathered(self).detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return gathered(self).detach().clone()

    def numpy(self, *, force: bool = False) -> Any:
        array = gathered(self).numpy(force=force)
        if self.memory.weight is not None:  # a write would be lost
            array.setflags(write=False)
        return array

    def tolist(self) -> Any:
        return gathered(self).tolist()

    def data_ptr(self) -> int:
        """Triton asks for this at a launch. The kernel then reads and writes the whole tensor, as on one device."""
        if self.placement.cut:
            self.context.slow_paths.warn_of_gather("a kernel that reads its tensors by address", slow_paths.NOT_AN_OP)
        self.gather_memory()
        return self.local.data_ptr()


def local_of(tensor: Tensor, distribution: Distribution, context: Context) -> Tensor:
    """This rank's part of a split or a plain tensor, without autograd."""
    return tensor.local_as(distribution) if isinstance(tensor, SplitTensor) else distribution.own(tensor, context)


def is_made_as(tensor: object, kind: type[Distribution]) -> bool:
    return isinstance(tensor, SplitTensor) and isinstance(tensor.made_as, kind)


class _Wrap(torch.autograd.Function):
    """This rank's part as a split tensor. Backward: that part of the gradient."""

    @staticmethod
    def forward(ctx: Any, local: Tensor, distribution: Distribution, context: Context, cls: type[SplitTensor]) -> Any:
        ctx.distribution, ctx.context = distribution.for_gradient, context
        ctx.is_plain = not isinstance(local, SplitTensor)
        return cls.of(local.detach(), distribution, context)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        local = local_of(grad.to_dense() if grad.is_sparse else grad, ctx.distribution, ctx.context)
        return plain_gradient(local) if ctx.is_plain else local, None, None, None


class _Unwrap(torch.autograd.Function):
    """The reverse of ``_Wrap``, for any tensor. Its gradient is split if the tensor was split in that way."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, target: Distribution, context: Context) -> Tensor:
        ctx.target, ctx.context = target.for_gradient, context
        if isinstance(target, Pieces):
            ctx.source = Pieces(tensor.placement if isinstance(tensor, SplitTensor) else WHOLE)
        else:
            ctx.source = ctx.target if is_made_as(tensor, type(target)) else None
        return local_of(tensor, target, context).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        if ctx.source is None:
            return ctx.target.whole(grad.contiguous(), ctx.context), None, None
        grad = ctx.target.moved(grad, ctx.source, ctx.context).contiguous()
        return grad if ctx.source == UNSPLIT else SplitTensor.of(grad, ctx.source, ctx.context), None, None


def wrap(local: Tensor, distribution: Distribution, context: Context, cls: type[SplitTensor] = SplitTensor) -> Any:
    """The split tensor of which this is the rank's part. Gradients flow back to the part."""
    if not torch.is_grad_enabled():
        return cls.of(local.detach(), distribution, context)
    return _Wrap.apply(local, distribution, context, cls)


def wrap_weight(piece: Tensor, placement: Placement, context: Context) -> SplitTensor:
    """As ``wrap``, for a weight. It refuses a write that would land in a gathered copy and be lost."""
    weight = wrap(piece, Pieces(placement), context)
    weight.memory.weight, weight.is_weight = piece, True
    return weight


def own_part(tensor: Tensor, distribution: Distribution, context: Context) -> Tensor:
    """This rank's part of a split or a plain tensor. Gradients flow through it."""
    with internals.without_subclass_functions():
        if not torch.is_grad_enabled():
            return local_of(tensor, distribution, context).detach()
        return _Unwrap.apply(tensor, distribution, context)


def unwrap(tensor: SplitTensor) -> Tensor:
    """This rank's tp piece, as a plain tensor through which gradients flow."""
    return own_part(tensor, Pieces(tensor.placement), tensor.context)


def gathered(tensor: SplitTensor) -> Tensor:
    """The whole tensor, as a plain one. Every rank must call this."""
    return own_part(tensor, UNSPLIT, tensor.context).contiguous()


def stripe_of(tensor: object) -> Stripe | None:
    """The stripe of the tokens that a tensor holds, if it is such a tensor."""
    held = tensor.distribution if isinstance(tensor, SplitTensor) else None
    spread = held.spread if isinstance(held, Stripes) else None
    return spread if isinstance(spread, Stripe) and spread.of_tokens else None


def map_tensors(function: Callable[[Any], Any], value: Any, kinds: type | tuple[type, ...]) -> Any:
    """Apply ``function`` to the leaves of these kinds. Nested outputs are rebuilt only if they have such a leaf."""
    leaves, structure = internals.pytree.tree_flatten(value)
    if not any(isinstance(leaf, kinds) for leaf in leaves):
        return value
    mapped = [function(leaf) if isinstance(leaf, kinds) else leaf for leaf in leaves]
    return internals.pytree.tree_unflatten(mapped, structure)
