"""A copy of a model, and a batch for it, with made-up values on the CPU. Its cost hardly depends on the model's size.

The model's own weights would not do. Those that start at zero hide what a position will later depend on.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor, nn

from autotp.core import transformers_internals
from autotp.ops.quantized.linear import QuantizedLinear
from autotp.passes import torch_internals as internals
from autotp.planner.folding import watch_blocks
from autotp.planner.tracing import checkpointed_modules

from .batches import IGNORED, LABELS, MASK, POSITIONS, HostBatch, TokenBatch

Outline = Callable[[nn.Module, Callable[[Tensor], Tensor]], nn.Module]  # a plain copy, with these tensors
ROWS = 5
_LARGE = 2**20  # elements, from which on a weight's rows overlap and its products are stood in for
_RANK = 16
_OTHER_LENGTH = 9  # of a decoder's rows
_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "_grouped_mm": (0, 1)}  # the positions of the factors


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)), dtype=torch.float32, device="cpu")


class MadeUpModel(internals.TorchDispatchMode):
    """Under this mode, a product with a large weight is one of low rank."""

    def __init__(self, module: nn.Module, outline: Outline) -> None:
        super().__init__()
        self._module, self._outline = module, outline
        self._large: set[object] = set()  # the memory of such weights
        self._weight = functools.cache(self._make_weight)

    def fresh_copy(self) -> nn.Module:
        """Of each kind of block it runs two."""
        copied = self._outline(self._module, functools.cache(self._stand_in))
        for module in checkpointed_modules(copied):
            vars(module)["gradient_checkpointing"] = False
        for module in copied.modules():
            transformers_internals.prepare_for_cpu(module)
            if isinstance(module, QuantizedLinear):
                weight = self._weight((module.out_features, module.in_features))
                vars(module)["forward"] = functools.partial(F.linear, weight=weight, bias=module.bias)
        return copied

    @staticmethod
    def fold(copied: nn.Module) -> None:
        watch_blocks(copied, fold=True)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
            return nn.Parameter(self._weight(tuple(tensor.shape)), requires_grad=False)
        if isinstance(tensor, nn.Parameter) or tensor.is_meta:
            return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

    def _make_weight(self, shape: tuple[int, ...]) -> Tensor:
        if len(shape) < 2:
            return noise(*shape).abs() / 3 + 0.1  # as a bias it must not drown the tokens, and it may go under a root
        scale = shape[-1] ** -0.5
        if numpy.prod(shape) < _LARGE:
            return noise(*shape) * scale
        memory = noise(sum(shape)) * scale
        self._large.add(memory.untyped_storage())
        return memory.as_strided(shape, [1] * len(shape))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = internals.packet_name(op)
        if name in _PRODUCTS:
            left, right = (args[position] for position in _PRODUCTS[name])
            if right.untyped_storage() in self._large:
                inputs, outputs = right.shape[-2:]
                product = left @ noise(inputs, _RANK) @ noise(_RANK, outputs) * (inputs * _RANK) ** -0.5
                return product + args[0] if name == "addmm" else product
        result = op(*args, **(kwargs or {}))
        return result * result.shape[-1] ** 0.5 if name == "embedding" else result


def with_own_forward(original: nn.Module, copied: nn.Module, forward: Any) -> bool:
    """Give a copy the forward that was set on the original. False if that would run the original."""
    if not (isinstance(forward, types.MethodType) and forward.__self__ is original):
        return False
    vars(copied)["forward"] = types.MethodType(forward.__func__, copied)
    return True


def made_up_batch(batch: TokenBatch, host: HostBatch, length: int, leads: bool) -> tuple[dict[str, Any], ndarray]:
    """Arguments of the same form, and which positions are real. Rows 1 to 3 begin alike, and so do 0 and 4."""
    generator = numpy.random.default_rng(0)
    columns = numpy.arange(length)
    starts = numpy.array([0, 1, 1, 1, 0])[:, None] * (length // 5 * leads)
    ends = numpy.array([10, 10, 8, 6, 3])[:, None] * length // 10
    is_real = (starts <= columns) & (columns < ends)
    is_real[0, length // 2] = not leads
    numbers = generator.integers(3, 30, (ROWS, length))
    numbers[2:4, : length // 2], numbers[4, : length // 5] = numbers[1, : length // 2], numbers[0, : length // 5]
    has_label = is_real & numpy.roll(is_real, 1, 1) & numpy.roll(is_real, -1, 1)

    def per_token(name: str, given: Tensor) -> Tensor:
        if given.is_floating_point() and name != MASK:
            return noise(ROWS, length, *given.shape[2:])
        values = numpy.zeros_like(numbers)
        if name == batch.tokens:
            ids = host.values[name]
            pads = ids[host.values[MASK] == 0] if MASK in host.values else ids[:0, 0]
            values = numpy.where(is_real, numbers % (ids.max() + 1), pads[0] if len(pads) else 0)
        elif name in LABELS:
            values = numpy.where(has_label, numbers % 2, IGNORED)
        elif name == MASK:
            values = is_real
        elif name == POSITIONS:
            values = (is_real.cumsum(1) - 1).clip(0) if MASK in host.values else values + columns
        return torch.from_numpy(values).to(given.dtype)

    arguments: dict[str, Any] = {
        name: x for name, x in batch.arguments.items() if x is None or isinstance(x, (bool, str))
    }
    for name, x in batch.tensors.items():
        if name in batch.per_token or name == batch.tokens:
            arguments[name] = per_token(name, x)
        elif name in LABELS and x.ndim and (x.ndim == 1 or x.is_floating_point()):
            arguments[name] = torch.zeros(ROWS, *x.shape[1:], dtype=torch.float32 if x.is_floating_point() else x.dtype)
        elif (name in LABELS or name.startswith("decoder_")) and x.ndim == 2:
            arguments[name] = torch.ones(ROWS, _OTHER_LENGTH, dtype=x.dtype)
    return arguments, is_real
