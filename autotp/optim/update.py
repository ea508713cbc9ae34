"""What a kernel is asked to do to one tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # in the order of ``Type`` in csrc/optimizer.cpp
MOMENT_TYPES = (torch.float32, torch.bfloat16)
_ALLOWED_TYPES = {
    "master": (torch.float32,),
    "grad": FLOATS,
    "first": MOMENT_TYPES,
    "second": MOMENT_TYPES,
    "copy": (torch.bfloat16, torch.float16),
}


class Rates(NamedTuple):
    """A parameter group's settings."""

    lr: float
    beta1: float
    beta2: float
    eps: float = 0.0
    decay: float = 0.0  # shrinks the weight
    l2: float = 0.0  # is added to the gradient
    bias_correction: bool = False

    def corrections(self, step: float) -> tuple[float, float]:
        """What the first and the second moment are divided by, for having started at zero."""
        if not self.bias_correction:
            return 1, 1
        return 1 - self.beta1**step, 1 - self.beta2**step


@dataclass(slots=True)
class Update:
    """One parameter's step. The tensors are dense, with the same elements in the same order."""

    rates: Rates
    master: Tensor
    grad: Tensor
    first: Tensor  # the first moment
    second: Tensor | None  # the second moment. Without it the rule is Lion's
    step: Tensor  # the updates so far; the kernel advances it
    copy: Tensor | None = None  # receives the new weight in 16 bits
    follow_copy: bool = False  # the copy is the user's parameter: where it was changed, it replaces the master
    seed: int = 0  # for rounding 16-bit moments

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.master, self.grad, self.first, self.second, self.copy

    def signature(self) -> list[Any]:
        """A value that stays the same while ``check`` would give the same answer. A gradient may move."""
        grad = self.grad
        kept = (self.master, self.first, self.second, self.copy, self.step)
        places = [None if tensor is None else (tensor.data_ptr(), tensor.dtype, tensor.shape) for tensor in kept]
        return [*places, self.master.stride(), grad.dtype, grad.shape, grad.stride(), grad.device]

    def check(self) -> None:
        """Raise unless the kernels can take these tensors. They get bare pointers, and check nothing themselves."""
        if (self.step.dtype, self.step.device) != (torch.float32, self.master.device):
            raise TypeError(f"the step count must be float32 on {self.master.device}, not {self.step!r}")
        for name, dtypes in _ALLOWED_TYPES.items():
            tensor = getattr(self, name)
            if tensor is None:
                continue
            if tensor.dtype not in dtypes or tensor.layout != torch.strided:
                raise TypeError(
                    f"the {name} tensor must be dense and one of {dtypes}, not {tensor.layout} {tensor.dtype}"
                )
            if (tensor.shape, tensor.device) != (self.master.shape, self.master.device):
                wanted = f"{tuple(self.master.shape)} on {self.master.device}"
                raise ValueError(f"the {name} tensor is {tuple(tensor.shape)} on {tensor.device}, not {wanted}")
            if not is_dense(tensor) or not same_order(tensor, self.master):
                raise ValueError(f"the {name} tensor has gaps or another order in memory: strides {tensor.stride()}")


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor fills its memory without gaps, in any order of dimensions."""
    if tensor.is_contiguous():
        return True
    outermost_first = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(outermost_first).is_contiguous()


def same_order(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors of one shape have their elements in the same order in memory."""
    if one.stride() == other.stride():
        return True
    dimensions = zip(one.stride(), other.stride(), one.shape, strict=True)
    return not one.numel() or all(stride == other_stride or size == 1 for stride, other_stride, size in dimensions)
