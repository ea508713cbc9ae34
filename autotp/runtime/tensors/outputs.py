"""What a caller gets for an output that is split over the ranks."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.runtime.context import Context

from .split_tensor import SplitTensor, gathered, map_tensors, unwrap, wrap

_PROPERTIES = ("shape", "dtype", "device", "ndim", "requires_grad", "grad_fn", "is_cuda", "is_leaf", "layout", "_base")
_METHODS = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.is_complex, Tensor.__len__)
# What a postponed tensor answers without being read.
_METADATA = {*_METHODS, Tensor.__hash__, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}
_GATHERED_LOGITS = (
    "the logits are gathered from all ranks for a loss outside forward. "
    "Pass lazy_logits=True to autotp.compile, or compute the loss inside forward"
)


class Postponed(Tensor):
    """A tensor whose values are found only when they are needed. It then stands for what ``read`` gives."""

    source: Callable[[], Tensor]

    @staticmethod
    def standing_for(source: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: torch.device) -> Postponed:
        on: Any = SimpleNamespace(device=device)
        tensor = internals.wrapper_tensor(Postponed, shape, None, None, on, dtype)
        tensor.source = source
        return tensor

    def read(self) -> Tensor:
        return self.source()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Run an op that torch's C++ code calls."""
        args, kwargs = internals.pytree.tree_map_only(Postponed, lambda tensor: tensor.read(), (args, kwargs or {}))
        return op(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _METADATA:
            args, kwargs = internals.pytree.tree_map_only(Postponed, lambda tensor: tensor.read(), (args, kwargs))
            if not all(issubclass(each, Postponed) for each in types):  # a parameter, which must see the call too
                return function(*args, **(kwargs or {}))
        with internals.without_subclass_functions():
            return function(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.read().detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"

    def numpy(self, *, force: bool = False) -> Any:
        return self.read().numpy(force=force)

    def tolist(self) -> Any:
        return Tensor.tolist(self)

    def data_ptr(self) -> int:
        return self.read().data_ptr()


class Deferred(Postponed, SplitTensor):
    """An output that is gathered when it is first used, and from then on stands for the whole tensor."""

    _whole: Tensor | None = None
    __torch_dispatch__: Any = vars(SplitTensor)["__torch_dispatch__"]

    def read(self) -> Tensor:
        if self._whole is None:
            with torch.inference_mode(False), torch.enable_grad():  # a later use may need the gradient
                self._whole = gathered(self)
        return self._whole

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__() if self._whole is None else repr(self._whole)


def whole(tensor: Tensor) -> Tensor:
    """A plain tensor with all the elements of a split or a plain one."""
    return gathered(tensor) if isinstance(tensor, SplitTensor) else tensor


def unchanged(tensor: Tensor) -> Tensor:
    return tensor


class _Factor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, factor: Callable[[], float]) -> Tensor:
        ctx.factor = factor
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        factor = ctx.factor()
        return grad if factor == 1 else grad * factor, None


def leaving_for(context: Context) -> Callable[[Tensor], Tensor]:
    """What each output of a training forward passes through on its way to the caller."""
    coordinator, backward = context.coordinator, context.backward

    def for_zero(output: Tensor) -> Tensor:
        output = coordinator.prepare_output(output) if coordinator else output
        return backward.watch(output) if backward else output

    factor = context.gradient_factor
    if factor is None:
        return for_zero
    return lambda output: for_zero(_Factor.apply(output, factor) if output.requires_grad else output)


def release(outputs: Any, context: Context, leaving: Callable[[Tensor], Tensor] = unchanged) -> Any:
    """Make split outputs whole. Beside a loss they are probably not wanted, so there it waits for their first use.

    With ``lazy_logits``, logits always wait. ``leaving`` is applied to whatever is computed from them.
    """
    leaves = internals.pytree.tree_leaves(outputs)
    plain_ndims = [leaf.ndim for leaf in leaves if type(leaf) is Tensor and leaf.is_floating_point()]

    def release_one(output: Any) -> Tensor:
        is_beside_loss = any(ndim < output.ndim for ndim in plain_ndims)
        if isinstance(output, SplitTensor):
            if is_beside_loss and output.placement.cut:
                return wrap(unwrap(output), output.distribution, output.context, Deferred)
            return gathered(output)
        if is_beside_loss or context.options.lazy_logits:
            return output.outside(leaving)
        if output.is_large and output.requires_grad and context.mesh["tp"].size > 1:
            context.slow_paths.warn_once("logits", _GATHERED_LOGITS)
        return leaving(whole(output.read()))

    return map_tensors(release_one, outputs, (SplitTensor, Postponed))
