"""Give a fused kernel the form of an op, with a second op for its backward.

Dynamo can then capture the block around it, the planner can trace it without running it, and a rule can split it.
An op keeps nothing but its inputs, so backward runs the kernel's forward again.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.passes.rules.fused_kernels import KERNELS, NAMESPACE
from autotp.passes.torch_internals import autograd_inside_op

from .operands import Function, is_watched, on_whole_tensors

_ALIGNMENT = 16  # bytes


def through_op(name: str, original: Function) -> Function:
    """A function that does what ``original`` does, by an op wherever the kernel's entry describes the arguments."""
    kernel = KERNELS[name]
    op = _KernelOps(name, original).forward_op
    formals = tuple(inspect.signature(original).parameters)
    allowed_ndims = {operand: tuple(map(len, spelled.split())) for operand, spelled in kernel.operands.items()}
    unsupported = kernel.unsupported
    always_pair = kernel.always_pair
    on_whole = on_whole_tensors(name, original)

    def is_described(tensors: list[Any], options: dict[str, Any]) -> bool:
        for tensor, ndims in zip(tensors, allowed_ndims.values(), strict=True):
            if not _fits(tensor, ndims):
                return False
        for option, value in options.items():
            if not _is_constant(value) or (option in unsupported and value):
                return False
        return True

    def call(*args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(formals, args, strict=False)), **kwargs}
        if not is_watched(list(arguments.values())):
            return original(*args, **kwargs)
        tensors = [arguments.pop(operand, None) for operand in allowed_ndims]
        if not is_described(tensors, arguments):
            return on_whole(*args, **kwargs)
        output, *state = op(*tensors, _encode(tuple(arguments.items())))
        if state:
            return output, state[0]
        return (output, None) if always_pair else output

    return call


def _fits(operand: Any, ndims: tuple[int, ...]) -> bool:
    if operand is None:
        return True
    return isinstance(operand, Tensor) and operand.ndim in ndims and not operand.is_complex()


def _is_constant(value: Any) -> bool:
    if isinstance(value, (tuple, list)):
        return all(_is_constant(item) for item in value)
    return value is None or isinstance(value, (bool, int, float, str))


@torch.compiler.assume_constant_result
def _encode(options: tuple[tuple[str, Any], ...]) -> str:
    """The arguments that are not tensors, as one string that an op's schema can take."""
    return json.dumps(options)


def _decode(options: str) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(options)}


class _KernelOps:
    """The two ops of one kernel. Both take its operands in the order of its entry, and then its other arguments."""

    def __init__(self, name: str, original: Function) -> None:
        self.kernel = KERNELS[name]
        self.original = original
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
        """The operands that are not ``None``, by name."""
        operands = zip(self.kernel.operands, tensors, strict=True)
        return {name: tensor for name, tensor in operands if tensor is not None}

    def _run(self, given: dict[str, Tensor], options: str) -> list[Tensor]:
        # Backward runs outside autocast, and must repeat this exactly.
        with torch.autocast(given[self.kernel.output_like].device.type, enabled=False):
            result = self.original(**given, **_decode(options))
        if isinstance(result, Tensor):
            return [result]
        return [tensor for tensor in result if tensor is not None]

    def empty_results(self, *arguments: Any) -> list[Tensor]:
        """Tensors with the shapes, strides and types that the forward op promises."""
        *tensors, options = arguments
        given = self._given(tensors)
        output = torch.empty_like(given[self.kernel.output_like])
        if not _decode(options).get(self.kernel.state_flag):
            return [output]
        return [output, output.new_empty(self._state_shape(given), dtype=torch.float32)]

    def _state_shape(self, given: dict[str, Tensor]) -> list[int]:
        sizes: dict[str, int] = {}
        for name, tensor in given.items():
            sizes |= zip(self.kernel.letters(name, tensor.ndim) or "", tensor.shape, strict=True)
        # There is a state for each sequence: for each pair of boundaries if they are packed, or else for each row.
        sizes["n"] = sizes["c"] - 1 if "c" in sizes else sizes["b"]
        return [sizes[letter] for letter in self.kernel.state]

    def empty_gradients(self, grads: list[Tensor], *arguments: Any) -> list[Tensor]:
        """Tensors with the shapes, strides and types that the backward op promises."""
        given = self._given(arguments[:-1])
        return [torch.empty_like(tensor) for tensor in given.values() if tensor.is_floating_point()]

    def forward(self, *arguments: Any) -> list[Tensor]:
        *tensors, options = arguments
        given = {name: _aligned(tensor) for name, tensor in self._given(tensors).items()}
        results = self._run(given, options)
        return [_laid_out(result, like) for result, like in zip(results, self.empty_results(*arguments), strict=True)]

    def backward(self, grads: list[Tensor], *arguments: Any) -> list[Tensor]:
        *tensors, options = arguments
        with autograd_inside_op():
            given = {name: _aligned(tensor.detach()) for name, tensor in self._given(tensors).items()}
            leaves = [tensor.requires_grad_() for tensor in given.values() if tensor.is_floating_point()]
            outputs, seeds = [], []
            for output, grad in zip(self._run(given, options), grads, strict=True):
                if output.requires_grad:
                    outputs.append(output)
                    seeds.append(_aligned(grad.to(output.dtype)))
            found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True, materialize_grads=True)
        likes = self.empty_gradients(grads, *arguments)
        return [_laid_out(grad.detach(), like) for grad, like in zip(found, likes, strict=True)]

    def remember(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:-1])
        ctx.options = inputs[-1]

    def differentiate(self, ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
        """A gradient for each argument of the forward op. The backward op gives those of floating-point operands."""
        tensors = ctx.saved_tensors
        found = iter(self.backward_op(grads, *tensors, ctx.options))
        gradients = []
        for tensor in tensors:
            has_gradient = tensor is not None and tensor.is_floating_point()
            gradients.append(next(found) if has_gradient else None)
        return (*gradients, None)


def _aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose rows start at aligned addresses.

    A slice of a fused projection was aligned in the whole tensor, and need not be in a rank's piece of it.
    """
    steps = [tensor.storage_offset(), *(stride for stride in tensor.stride() if stride != 1)]
    if tensor.is_contiguous() or all(step * tensor.itemsize % _ALIGNMENT == 0 for step in steps):
        return tensor
    return tensor.clone()


def _laid_out(result: Tensor, like: Tensor) -> Tensor:
    """A result as the op promised it: with this type and these strides, in memory of its own."""
    has_own_memory = result.untyped_storage().nbytes() == like.untyped_storage().nbytes()
    if has_own_memory and result.dtype == like.dtype and result.stride() == like.stride():
        return result
    return like.copy_(result)
