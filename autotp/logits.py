"""The output of a head that is split by vocabulary, not yet computed.

If all that happens to it is casts, reshapes and a cross-entropy, it never is. Any other use computes it.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .head_loss import HeadLoss, Task
from .layout import layout_of
from .outputs import Postponed
from .passes.torch_internals import wrapper_tensor
from .split_tensor import SplitTensor, gathered, unwrap, wrap

_HARMLESS = (Tensor.float, Tensor.contiguous, Tensor.view, Tensor.reshape, Tensor.flatten, torch.flatten)
_CROSS_ENTROPY = inspect.signature(F.cross_entropy)


@dataclass
class _Product:
    x: Tensor
    weight: Any  # split by rows
    bias: Any
    version: int
    members: list[weakref.ref[Logits]] = field(default_factory=list)  # the logits, and what was derived from them

    def unread(self) -> list[Logits]:
        return [each for member in self.members if (each := member()) is not None and each.value is None]

    def compute(self) -> Tensor:
        if self.weight.piece._version != self.version:
            raise RuntimeError("these logits were not computed before the head's weight changed. Read them earlier")
        with torch.autocast(self.x.device.type, enabled=False):
            return F.linear(self.x, self.weight, self.bias)

    def outlive_the_step(self, _: Any) -> None:
        """During backward: logits that may still be read get a copy of the weight, which is about to change."""
        if self.unread():
            copies = (
                x if x is None else wrap(unwrap(x).detach().clone(), x.placement, x.context)
                for x in (self.weight, self.bias)
            )
            self.x, (self.weight, self.bias) = self.x.detach(), copies
            self.version = self.weight.piece._version


class Logits(Postponed):
    product: _Product
    make: Callable[[], Tensor]
    value: Tensor | None = None

    @staticmethod
    def of(x: Tensor, weight: SplitTensor, bias: Tensor | None) -> Tensor | None:
        """``None`` if this is not a product that the fused loss could take."""
        x, device = gathered(x) if isinstance(x, SplitTensor) else x, x.device.type
        alike = bias is None or (isinstance(bias, SplitTensor) and bias.placement == weight.placement)
        if torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            x, weight, bias = (t if t is None else t.to(torch.get_autocast_dtype(device)) for t in (x, weight, bias))  # type: ignore[assignment]
        if not (alike and x.dtype == weight.dtype and x.shape[-1:] == weight.shape[1:] and x.numel()):
            return None
        if x.dtype == torch.float16:  # its loss scale arrives in backward, too late for gradients taken in forward
            return None
        product = _Product(x, weight, bias, weight.piece._version)
        return _new(product, torch.empty(*x.shape[:-1], len(weight), dtype=x.dtype, device="meta"), product.compute)

    def read(self) -> Tensor:
        """All at once, so that a later write to one of them has the effect on the others that it should."""
        with torch.inference_mode(False), torch.enable_grad():
            for member in self.product.unread():
                member.value = member.make()
        assert self.value is not None
        return self.value

    def outside(self, finish: Callable[[Tensor], Tensor]) -> Tensor:
        """For the caller of the model, who gets a whole tensor, and by a collective only when it is first used."""
        outer = _new(self.product, self, lambda: finish(self.read()), is_member=False)
        outer.__class__ = _Returned
        return outer

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if type(first) is Logits and first.value is None and torch.is_grad_enabled():
            if function is F.cross_entropy and (loss := first._fused(*args, **kwargs)) is not None:
                return loss
            if function in _HARMLESS:
                like = function(torch.empty(first.shape, dtype=first.dtype, device="meta"), *args[1:], **kwargs)
                if like.shape[-1:] == first.shape[-1:] and like.dtype in (first.dtype, torch.float32):
                    return _new(first.product, like, lambda: function(first.value, *args[1:], **kwargs))
        return super().__torch_function__(function, types, args, kwargs)

    def _fused(self, *args: Any, **kwargs: Any) -> Tensor | None:
        bound = _CROSS_ENTROPY.bind(*args, **kwargs)
        bound.apply_defaults()
        a, product = bound.arguments, self.product
        plain = all(a[key] is None for key in ("weight", "size_average", "reduce")) and a["reduction"] in (
            "mean",
            "sum",
        )
        classes = (
            type(a["target"]) is Tensor and a["target"].dtype == torch.long and a["target"].shape == self.shape[:1]
        )
        if not (plain and classes and self.ndim == 2 and 0 <= a["label_smoothing"] <= 1):
            return None
        group, size = product.weight.context.ranks.tp, self.shape[1]
        piece = product.weight.placement.cut.over(size)[group.rank]
        task = Task(group, piece, size, a["ignore_index"], a["label_smoothing"], a["reduction"] == "mean")
        pieces = (x if x is None else unwrap(x) for x in (product.weight, product.bias))
        loss = HeadLoss.apply(product.x.reshape(-1, product.x.shape[-1]), *pieces, a["target"], task)
        if loss.requires_grad:
            later = weakref.WeakMethod(product.outlive_the_step)
            loss.register_hook(lambda grad: (hook := later()) and hook(grad))
        return loss if torch.is_autocast_enabled(loss.device.type) else loss.to(self.dtype)


class _Returned(Logits):
    def read(self) -> Tensor:
        if self.value is None:
            with torch.inference_mode(False), torch.enable_grad():
                self.value = self.make()
        return self.value


def postponed_logits(linear: Any, x: Tensor) -> Tensor | None:
    """What a linear layer gives for ``x``, not yet computed. ``None`` unless it is a head that the loss can take."""
    layout = layout_of(linear._parameters.get("weight"))
    if not (torch.is_grad_enabled() and layout and layout.is_vocabulary and layout.placement.dim == 0):
        return None
    if not (layout.placement.cut and layout.placement.cut.disjoint):
        return None
    return Logits.of(x, linear.weight, linear.bias)


def _new(product: _Product, like: Tensor, make: Callable[[], Tensor], is_member: bool = True) -> Logits:
    logits = _Promise.apply(product.x, product.weight, product.bias, like.shape, like.dtype)
    logits.product, logits.make = product, make
    product.members += [weakref.ref(logits)] * is_member
    return logits


class _Promise(torch.autograd.Function):
    """A custom autograd function takes its inputs without a torch function. Its gradient arrives here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, shape: torch.Size, dtype: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        return wrapper_tensor(Logits, shape, torch.empty(shape, device="meta").stride(), 0, x.new_empty(0, dtype=dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        grad = grad.reshape(-1, len(weight)).to(x.dtype)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return (grad @ weight).view(x.shape), grad.T @ x.reshape(len(grad), -1), grad_bias, None, None
