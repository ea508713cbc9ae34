"""Give a fused kernel the form of an op, with a second op for its backward.

Dynamo can then capture the block around it, the planner can trace it without running it, and a rule can split it.
An op keeps nothing but its inputs, so backward runs the kernel's forward again.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.passes.fused_kernels import KERNELS, NAMESPACE
from autotp.passes.torch_internals import autograd_inside_op, under_dispatch_mode
from autotp.runtime.split_tensor import SplitTensor, gathered

Function = Callable[..., Any]
_ALIGNMENT = 16  # bytes


def is_watched(values: Sequence[Any]) -> bool:
    """Whether autotp has to see this call. Otherwise the library's own function is the faster one."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return under_dispatch_mode() or any(isinstance(value, SplitTensor) for value in values)


def on_whole_tensors(name: str, original: Function) -> Function:
    """``original``, with split tensors gathered first. As C++ code, it could not ask for that itself."""

    def whole(x: Any) -> Any:
        if not isinstance(x, SplitTensor):
            return x
        if x.placement.cut:
            x.context.slow_paths.warn_of_gathers({f"{name} with these arguments": False})
        if x.requires_grad and torch.is_grad_enabled():
            return gathered(x)
        x.gather_memory()  # it may be a state that the kernel updates
        return x.piece

    def call(*args: Any, **kwargs: Any) -> Any:
        return original(*[whole(x) for x in args], **{key: whole(x) for key, x in kwargs.items()})

    return call


def through_op(name: str, original: Function) -> Function:
    """A function that does what ``original`` does, by an op wherever the kernel's entry describes the arguments."""
    kernel, op = KERNELS[name], _Ops(name, original).forward_op
    formals = tuple(inspect.signature(original).parameters)
    dimensions = {operand: tuple(map(len, words.split())) for operand, words in kernel.operands.items()}
    unsupported, always_pair = kernel.unsupported, kernel.always_pair
    on_whole = on_whole_tensors(name, original)

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(formals, args, strict=False)), **kwargs}
        if not is_watched(list(arguments.values())):
            return original(*args, **kwargs)
        tensors = [arguments.pop(operand, None) for operand in dimensions]
        known = [_fits(x, ndims) for x, ndims in zip(tensors, dimensions.values(), strict=True)]
        known += [_is_constant(value) and not (key in unsupported and value) for key, value in arguments.items()]
        if not all(known):
            return on_whole(*args, **kwargs)
        output, *state = op(*tensors, _encode(tuple(arguments.items())))
        if state:
            return output, state[0]
        return (output, None) if always_pair else output

    return call


def _fits(x: Any, ndims: tuple[int, ...]) -> bool:
    return x is None or (isinstance(x, Tensor) and x.ndim in ndims and not x.is_complex())


def _is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(_is_constant(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str))


@torch.compiler.assume_constant_result
def _encode(options: tuple[tuple[str, Any], ...]) -> str:
    return json.dumps(options)


def _decode(options: str) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(options)}


class _Ops:
    """The two ops of one kernel. Both take its operands in the order of its entry, and then its other arguments."""

    def __init__(self, name: str, original: Function) -> None:
        self.kernel, self.original = KERNELS[name], original
        formals = "".join(f"Tensor? {operand}, " for operand in self.kernel.operands) + "str options"
        forward = torch.library.custom_op(
            f"{NAMESPACE}::{name}", self.forward, mutates_args=(), schema=f"({formals}) -> Tensor[]"
        )
        self.backward_op = torch.library.custom_op(
            f"{NAMESPACE}::{name}_backward",
            self.backward,
            mutates_args=(),
            schema=f"(Tensor[] grads, {formals}) -> Tensor[]",
        )
        forward.register_fake(self.empty_results)
        self.backward_op.register_fake(self.empty_gradients)
        forward.register_autograd(self.differentiate, setup_context=self.remember)
        self.forward_op = getattr(getattr(torch.ops, NAMESPACE), name).default

    def _given(self, tensors: Sequence[Tensor | None]) -> dict[str, Tensor]:
        return {name: x for name, x in zip(self.kernel.operands, tensors, strict=True) if x is not None}

    def _run(self, given: dict[str, Tensor], options: str) -> list[Tensor]:
        # Backward runs outside autocast, and must repeat this exactly.
        with torch.autocast(given[self.kernel.output_like].device.type, enabled=False):
            result = self.original(**given, **_decode(options))
        return [result] if isinstance(result, Tensor) else [x for x in result if x is not None]

    def empty_results(self, *arguments: Any) -> list[Tensor]:
        *tensors, options = arguments
        given = self._given(tensors)
        output = torch.empty_like(given[self.kernel.output_like])
        if not _decode(options).get(self.kernel.state_flag):
            return [output]
        sizes: dict[str, int] = {}
        for name, x in given.items():
            sizes |= zip(self.kernel.letters(name, x.ndim) or "", x.shape, strict=True)
        sizes["n"] = sizes["c"] - 1 if "c" in sizes else sizes["b"]
        return [output, output.new_empty([sizes[letter] for letter in self.kernel.state], dtype=torch.float32)]

    def empty_gradients(self, grads: list[Tensor], *arguments: Any) -> list[Tensor]:
        return [torch.empty_like(x) for x in self._given(arguments[:-1]).values() if x.is_floating_point()]

    def forward(self, *arguments: Any) -> list[Tensor]:
        *tensors, options = arguments
        results = self._run({name: _aligned(x) for name, x in self._given(tensors).items()}, options)
        return [_laid_out(x, like) for x, like in zip(results, self.empty_results(*arguments), strict=True)]

    def backward(self, grads: list[Tensor], *arguments: Any) -> list[Tensor]:
        *tensors, options = arguments
        with autograd_inside_op():
            given = {name: _aligned(x.detach()) for name, x in self._given(tensors).items()}
            leaves = [x.requires_grad_() for x in given.values() if x.is_floating_point()]
            pairs = [(x, grad) for x, grad in zip(self._run(given, options), grads, strict=True) if x.requires_grad]
            outputs, seeds = [x for x, _ in pairs], [_aligned(grad.to(x.dtype)) for x, grad in pairs]
            found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True, materialize_grads=True)
        likes = self.empty_gradients(grads, *arguments)
        return [_laid_out(x.detach(), like) for x, like in zip(found, likes, strict=True)]

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:-1])
        ctx.options = inputs[-1]

    def differentiate(self, ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found = iter(self.backward_op(grads, *tensors, ctx.options))
        return (*(next(found) if x is not None and x.is_floating_point() else None for x in tensors), None)


def _aligned(x: Tensor) -> Tensor:
    """A slice of a fused projection was aligned in the whole tensor, and need not be in a rank's piece of it."""
    steps = [x.storage_offset(), *(stride for stride in x.stride() if stride != 1)]
    if x.is_contiguous() or all(step * x.itemsize % _ALIGNMENT == 0 for step in steps):
        return x
    return x.clone()


def _laid_out(x: Tensor, like: Tensor) -> Tensor:
    """A result as the op promised it: with this type and these strides, in memory of its own."""
    is_alone = x.untyped_storage().nbytes() == like.untyped_storage().nbytes()
    return x if is_alone and x.dtype == like.dtype and x.stride() == like.stride() else like.copy_(x)
