"""Tensors and their subclasses, and the kernels that work on many tensors at once."""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, _chunk_cat
from torch import _foreach_add_ as add_each_
from torch import _foreach_copy_ as copy_each_
from torch import _foreach_mul_ as multiply_each_
from torch import _foreach_norm as norm_of_each
from torch import _foreach_zero_ as zero_each_
from torch._C import (
    DisableTorchFunction,
    TensorBase,
    _disabled_torch_function_impl,
    _has_storage,
    _set_throw_on_mutable_data_ptr,
    _swap_tensor_impl,
)
from torch._C import DisableTorchFunctionSubclass as without_subclass_functions
from torch._C import _DisableTorchDispatch as without_dispatch_modes
from torch._utils import _flatten_dense_tensors as flatten
from torch._utils import _unflatten_dense_tensors as unflatten
from torch.nn.utils.clip_grad import _get_total_norm as stock_total_norm

from .versions import require

Class = TypeVar("Class", bound=type[Tensor])
NO_TORCH_FUNCTION: Any = _disabled_torch_function_impl  # for a subclass that works at the level of ATen ops
require(Tensor, "_version _base _make_wrapper_subclass _is_view _backward_hooks _post_accumulate_grad_hooks")
_FOREACH_CHOOSERS = ("torch.optim.optimizer", "torch.utils._foreach_utils")  # each has a list of classes


def version_of(tensor: Tensor) -> int:
    """A counter that each write in place advances, unless the write goes through ``.data`` or a fused kernel."""
    return tensor._version


def wrapper_tensor(
    cls: type,
    shape: Sequence[int],
    strides: Sequence[int] | None,
    offset: int | None,
    like: Tensor,
    dtype: torch.dtype | None = None,
) -> Any:
    """A tensor of class ``cls`` that has a shape and no elements."""
    return Tensor._make_wrapper_subclass(cls, shape, strides, offset, dtype=dtype or like.dtype, device=like.device)


def has_own_memory(tensor: Tensor) -> bool:
    """Whether a tensor is an ordinary one, or of a subclass that leaves the running of ops to torch."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_plain_storage(tensor: Tensor) -> bool:
    """Whether a tensor's elements lie in one storage, unlike those of a wrapper, a sparse tensor or one under vmap."""
    return has_own_memory(tensor) and _has_storage(tensor)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor of which this is a view."""
    return tensor._base


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """The table that ``register_hook`` fills. A change to it takes effect."""
    return tensor._backward_hooks or {}


def take_gradient_hooks(tensor: Any) -> tuple[Any, Any]:
    """Empty a tensor's tables of hooks: those that get its gradient, and those that run once ``grad`` is filled."""
    with without_subclass_functions():
        tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
        tensor._backward_hooks = tensor._post_accumulate_grad_hooks = None
    filled: list[Any] = [OrderedDict() if table is None else table for table in tables]
    return filled[0], filled[1]


def swap_contents(first: Tensor, second: Tensor) -> None:
    """Each takes the other's class, data and gradient, and keeps its identity and its attributes.

    ``torch.utils.swap_tensors`` would refuse a tensor to which anything else refers.
    """
    first.__class__, second.__class__ = second.__class__, first.__class__
    _swap_tensor_impl(first, second)


def _past_subclasses(accessor: Any) -> Any:
    def call(*args: Any) -> Any:
        with without_subclass_functions():
            return accessor(*args)

    return call


# torch's own attributes of a tensor whose class has put others in their place.
_ATTRIBUTES = vars(TensorBase)
grad_of, set_grad = map(_past_subclasses, (_ATTRIBUTES["grad"].__get__, _ATTRIBUTES["grad"].__set__))
requires_grad = _past_subclasses(_ATTRIBUTES["requires_grad"].__get__)
set_requires_grad = _past_subclasses(_ATTRIBUTES["requires_grad"].__set__)


def set_data(tensor: Tensor, value: Tensor) -> None:
    """Past function modes too, which would hand the call to whatever has replaced ``Tensor.data``."""
    with DisableTorchFunction():
        _ATTRIBUTES["data"].__set__(tensor, value)


def refuse_pointer(tensor: Tensor) -> None:
    """C++ code that asks for this tensor's memory then raises, where it would have been given a null pointer."""
    _set_throw_on_mutable_data_ptr(tensor)


def allow_foreach(cls: Class) -> Class:
    """Let optimizers and clipping choose their many-tensor kernels for tensors of this class."""
    for module in _FOREACH_CHOOSERS:
        classes = getattr(sys.modules.get(module), "_foreach_supported_types", None)
        if isinstance(classes, list):  # otherwise they take one tensor at a time, and ``compile`` warns
            classes.append(cls)
    return cls


def deal_into_rows(tensors: Sequence[Tensor], rows: Tensor) -> None:
    """Cut each tensor's first dimension into a part for each row, pad with zeros, and put the parts side by side.

    On a GPU this is one kernel if the tensors are contiguous, and of the rows' type or bfloat16 for float32 rows.
    """
    _chunk_cat(list(tensors), 0, len(rows), out=rows)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in one kernel for each pair of types. A copy to a GPU is only started."""
    by_types: dict[tuple[torch.dtype, torch.dtype], tuple[list[Tensor], list[Tensor]]] = {}
    for target, source in zip(targets, sources, strict=True):
        some_targets, some_sources = by_types.setdefault((target.dtype, source.dtype), ([], []))
        some_targets.append(target)
        some_sources.append(source)
    for some_targets, some_sources in by_types.values():
        copy_each_(some_targets, some_sources, non_blocking=some_targets[0].is_cuda)
