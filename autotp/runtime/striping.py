"""Where stripes begin: at the layers that take tokens, and where the model's code would build a mask."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from autotp.passes import torch_internals as internals
from autotp.passes.context.stripes import Stripe, is_worth_striping

from .context import Context
from .tensors.distributions import Stripes
from .tensors.outputs import Postponed
from .tensors.split_tensor import SplitTensor, gathered, own_part, stripe_of, wrap

Keywords = dict[str, Any]
_OF_TWO = ("lt", "le", "gt", "ge", "eq", "ne", "add", "sub", "mul", "and", "or", "logical_and", "logical_or", "where")
_BROADCASTING = {*_OF_TWO, *(f"__{name}__" for name in _OF_TWO)}
_FACTORIES = (torch.full, torch.ones, torch.zeros)


def _has_tokens(value: Any, context: Context) -> bool:
    """Whether it looks like ``(batch, length)`` numbers of tokens, or ``(batch, length, ...)`` activations."""
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    has_shape = value.ndim in (3, 4) if value.is_floating_point() else value.ndim == 2
    return has_shape and is_worth_striping(value.shape[1], context.mesh["cp"].size)


def striped(tensor: Tensor, dim: int, context: Context) -> Tensor:
    """The same tensor, of which this rank keeps only its stripe. ``dim`` counts the tokens."""
    stripes = Stripes(Stripe.for_tokens(dim % tensor.ndim, tensor.shape[dim], context.mesh["cp"].size))
    return wrap(own_part(tensor, stripes, context), stripes, context)


def with_all_tokens(tensor: SplitTensor) -> Tensor:
    return gathered(tensor) if isinstance(tensor.made_as, Stripes) else tensor


def call_on_stripe(call: Callable[..., Any], args: tuple[Any, ...], kwargs: Keywords, context: Context) -> Any:
    """Give a layer its first tensor striped. A wrong guess at what the tokens are costs only time."""
    given = dict(enumerate(args)) | kwargs
    key, first = next(((key, value) for key, value in given.items() if isinstance(value, Tensor)), (0, None))
    if stripe_of(first) or isinstance(first, Postponed) or not _has_tokens(first, context):
        return call(args, kwargs)
    assert first is not None
    given[key] = copy = striped(first, 1, context)
    version = None if copy.is_inference() else internals.version_of(copy)
    result = call(tuple(given.pop(position) for position in range(len(args))), given)
    if version is not None and internals.version_of(copy) != version:
        first.copy_(copy)
    return result


def lengths_of(args: tuple[Any, ...], kwargs: Keywords, context: Context) -> set[int]:
    """The lengths of the sequences in a batch."""
    return {leaf.shape[1] for leaf in internals.pytree.tree_leaves((args, kwargs)) if _has_tokens(leaf, context)}


class StripeSquares(TorchFunctionMode):
    """Under this mode, a call that would make a tensor of tokens x tokens makes only this rank's rows of it."""

    def __init__(self, lengths: set[int], context: Context) -> None:
        super().__init__()
        self.lengths = lengths
        self.context = context

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or internals.under_transform():
            return function(*args, **kwargs)
        if getattr(function, "__name__", "") in _BROADCASTING:
            return function(*self._with_column_striped(args), **kwargs)
        if function in _FACTORIES and args and "out" not in kwargs and not kwargs.get("requires_grad"):
            return self._filled(function, args, kwargs)
        result = function(*args, **kwargs)
        is_expanded = function is Tensor.expand and type(result) is Tensor and self._is_square(result.shape)
        if is_expanded and result.stride(-2) == 0 and not result.requires_grad:
            stripe = self._stripe_of_rows(result.shape)
            local = result.narrow(-2, 0, 1).expand(stripe.local_shape(result.shape))
            return SplitTensor.of(local, Stripes(stripe), self.context, result)
        return result

    def _is_square(self, shape: Any) -> bool:
        return len(shape) >= 2 and all(type(size) is int and size in self.lengths for size in shape[-2:])

    def _stripe_of_rows(self, shape: Any) -> Stripe:
        return Stripe.for_tokens(len(shape) - 2, shape[-2], self.context.mesh["cp"].size)

    def _with_column_striped(self, args: Any) -> list[Any]:
        """A column of tokens that meets a row of them."""
        shapes = [(1, 1, *value.shape)[-2:] if type(value) is Tensor else (1, 1) for value in args]
        if not any(rows == 1 and columns in self.lengths for rows, columns in shapes):
            return args
        is_column = [columns == 1 and rows in self.lengths for rows, columns in shapes]
        return [striped(x, -2, self.context) if column else x for x, column in zip(args, is_column, strict=True)]

    def _filled(self, factory: Any, args: Any, kwargs: Any) -> Tensor:
        size, rest = (args[0], args[1:]) if isinstance(args[0], (tuple, list)) else (args, ())
        if not self._is_square(size):
            return factory(*args, **kwargs)
        stripe = self._stripe_of_rows(size)
        return wrap(factory(stripe.local_shape(size), *rest, **kwargs), Stripes(stripe), self.context)
