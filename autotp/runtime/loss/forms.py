"""The ops that keep logits within the fused loss's reach, and what each makes of them.

A rule takes a ``Form`` and the op's other arguments. It gives the result's form, or ``None`` for a use that needs the
logits themselves.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from autotp.passes.spans import Spans

from .kernels import Transform
from .rows import numbers_of, spans_of


@dataclass(frozen=True)
class Form:
    """A tensor as a function of a head's logits: some rows, transformed, and perhaps normalised."""

    like: Tensor  # its shape, strides and type, on the meta device
    device: torch.device
    head_dtype: torch.dtype
    rows: Spans  # no rule changes their order
    transform: Transform = Transform()  # noqa: RUF009
    log_factor: float | None = None  # if set, the tensor is this times the log-softmax
    classes_second: bool = False  # (batch, vocabulary, length), as a cross-entropy takes it

    def is_last(self, dim: Any) -> bool:
        """Whether an op's ``dim`` argument names the last dimension."""
        return dim in (-1, self.like.ndim - 1)

    def computed(self, dtype: torch.dtype | None = None, **changes: Any) -> Form:
        """The form of a result that has memory of its own, and so is contiguous."""
        like = torch.empty(self.like.shape, dtype=dtype or self.like.dtype, device="meta")
        return replace(self, like=like, **changes)

    def result_type(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> torch.dtype:
        """The type that a function would give. It depends on the device and on autocast, so torch itself is asked."""
        probe = torch.empty(0, 1, dtype=self.like.dtype, device=self.device)  # an empty tensor launches nothing
        return function(probe, *args, **kwargs).dtype

    def is_exact_in(self, dtype: torch.dtype) -> bool:
        """Whether the kernels' float32 stands for this type, which must neither round the logits nor promise more."""
        return dtype in (self.head_dtype, torch.float32)


def _reshaped(function: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    """A new shape must keep the vocabulary as its last dimension."""
    like = function(form.like, *args, **kwargs)
    if like.shape[-1:] != form.like.shape[-1:] or like.dtype != form.like.dtype:
        return None
    return form if like is form.like else replace(form, like=like)


def _cast(function: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    """A cast must stay on the device, and lead to a type that the kernels' arithmetic stands for."""
    if "memory_format" in kwargs:
        return None
    probe = torch.empty(0, dtype=form.like.dtype, device=form.device)
    result = function(probe, *args, **kwargs)
    if result is probe:
        return form
    if result.device != form.device or not form.is_exact_in(result.dtype):
        return None
    return form.computed(result.dtype)


def _row_numbers(form: Form) -> Tensor:
    """For each of the tensor's tokens, its row in the head's input. It is on the host."""
    return torch.from_numpy(numbers_of(form.rows)).view(form.like.shape[:-1])


def _sliced(function: Any, form: Form, *args: Any, **kwargs: Any) -> Form | tuple[Form, ...] | None:
    """Find the tokens that an op keeps, by running it on row numbers that are broadcast over the vocabulary."""
    if any(isinstance(argument, Tensor) for argument in (*args, *kwargs.values())):
        return None
    likes = function(form.like, *args, **kwargs)
    numbers = function(_row_numbers(form)[..., None].expand(form.like.shape), *args, **kwargs)
    if isinstance(likes, Tensor):
        return _slice_form(form, likes, numbers)
    parts = []
    for like, part_numbers in zip(likes, numbers, strict=True):
        part = _slice_form(form, like, part_numbers)
        if part is None:
            return None
        parts.append(part)
    return tuple(parts)


def _slice_form(form: Form, like: Tensor, numbers: Tensor) -> Form | None:
    """The form of one slice. It must have tokens, and the whole vocabulary as its last dimension."""
    keeps_vocabulary = numbers.shape[-1:] == form.like.shape[-1:] and numbers.stride(-1) == 0
    if not keeps_vocabulary or numbers.numel() == 0:
        return None
    return replace(form, like=like, rows=spans_of(numbers[..., 0].numpy()))


def _indexed(form: Form, key: Any) -> Form | tuple[Form, ...] | None:
    """``logits[key]``, for a mask over the tokens or for integers and slices."""
    if type(key) is Tensor and key.dtype == torch.bool and 0 < key.ndim < form.like.ndim:
        numbers = _row_numbers(form)[key.cpu()]  # one device would wait here too, for the result's shape
        if numbers.numel() == 0:
            return None
        like = form.like.new_empty(*numbers.shape, form.like.shape[-1])
        return replace(form, like=like, rows=spans_of(numbers.numpy()))
    parts = key if isinstance(key, tuple) else (key,)
    is_basic = all(type(part) in (int, slice) or part is None or part is Ellipsis for part in parts)
    return _sliced(Tensor.__getitem__, form, key) if is_basic else None


def _transposed(function: Any, form: Form, *args: Any, **kwargs: Any) -> Form | None:
    """The one order that is followed is (batch, vocabulary, length)."""
    if form.like.ndim != 3:
        return None
    probe = torch.empty(2, 3, 5, device="meta")
    if function(probe, *args, **kwargs).shape != (2, 5, 3):
        return None
    return replace(form, like=form.like.transpose(1, 2), classes_second=True)


def _is_factor(value: Any) -> bool:
    return type(value) in (int, float) and value != 0 and math.isfinite(value)


def _multiplied(form: Form, other: Any) -> Form | None:
    if not _is_factor(other):
        return None
    if form.log_factor is not None:
        return form.computed(log_factor=form.log_factor * other)
    return form.computed(transform=replace(form.transform, outer=form.transform.outer * other))


def _divided(form: Form, other: Any, rounding_mode: Any = None) -> Form | None:
    return _multiplied(form, 1 / other) if _is_factor(other) and rounding_mode is None else None


def _capped(form: Form) -> Form | None:
    """A transform has room for one ``tanh``. The factors so far go inside it."""
    if form.log_factor is not None or form.transform.inner is not None:
        return None
    return form.computed(transform=Transform(inner=form.transform.outer))


def _normalised(form: Form, dim: Any = None, dtype: torch.dtype | None = None, _stacklevel: int = 0) -> Form | None:
    """A log-softmax, which must be the first one and over the vocabulary."""
    if form.log_factor is not None or not form.is_last(dim):
        return None
    dtype = form.result_type(torch.log_softmax, -1, dtype=dtype)
    return form.computed(dtype, log_factor=1.0) if form.is_exact_in(dtype) else None


def spellings(*names: str) -> list[Any]:
    """The methods and functions with these names."""
    found = []
    for name in names:
        for owner in (Tensor, torch, torch.special, F):
            function = getattr(owner, name, None)
            if callable(function):
                found.append(function)
    return found


_RESHAPES = spellings("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_CASTS = spellings("to", "float", "half", "bfloat16", "type_as")
_SLICES = spellings("narrow", "select", "unbind", "split", "chunk")
_TRANSPOSES = spellings("transpose", "permute", "movedim", "swapaxes")

WRITES = {Tensor.mul_, Tensor.div_, Tensor.__imul__, Tensor.__itruediv__}
LOG_SOFTMAX = spellings("log_softmax")
NONLINEAR = {*spellings("tanh"), *LOG_SOFTMAX}
RULES: dict[Any, Callable[..., Form | tuple[Form, ...] | None]] = {
    **{function: partial(_reshaped, function) for function in _RESHAPES},
    **{function: partial(_cast, function) for function in _CASTS},
    **{function: partial(_sliced, function) for function in _SLICES},
    **{function: partial(_transposed, function) for function in _TRANSPOSES},
    **dict.fromkeys(spellings("mul", "mul_", "__mul__", "__rmul__", "__imul__"), _multiplied),
    **dict.fromkeys(spellings("div", "div_", "true_divide", "__truediv__", "__itruediv__"), _divided),
    **dict.fromkeys(spellings("neg", "__neg__"), partial(_multiplied, other=-1)),
    **dict.fromkeys(spellings("tanh"), _capped),
    **dict.fromkeys(LOG_SOFTMAX, _normalised),
    Tensor.__getitem__: _indexed,
}
