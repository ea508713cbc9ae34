"""What a kernel is asked to do to one tensor."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Rates(NamedTuple):
    """A parameter group's settings."""

    lr: float
    beta1: float
    beta2: float
    eps: float = 0.0
    decay: float = 0.0  # shrinks the weight
    l2: float = 0.0  # is added to the gradient
    bias_correction: bool = False

    def corrections(self, step: float) -> list[float]:
        return [1 - beta**step if self.bias_correction else 1 for beta in (self.beta1, self.beta2)]


@dataclass(slots=True)
class Update:
    """The tensors are dense, with the same elements in the same order. Without ``second`` the rule is Lion's."""

    rates: Rates
    master: Tensor
    grad: Tensor
    first: Tensor
    second: Tensor | None
    step: Tensor  # the updates so far; the kernel advances it
    copy: Tensor | None = None  # receives the new weight in 16 bits
    follow_copy: bool = False  # the copy is the user's parameter: where it was changed, it replaces the master
    seed: int = 0

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.master, self.grad, self.first, self.second, self.copy

    def signature(self) -> list[Any]:
        """It stays the same while ``check`` would give the same answer. A gradient may move."""
        grad, kept = self.grad, (self.master, self.first, self.second, self.copy, self.step)
        places = [None if x is None else (x.data_ptr(), x.dtype, x.shape) for x in kept]
        return [*places, self.master.stride(), grad.dtype, grad.shape, grad.stride(), grad.device]

    def check(self) -> None:
        """Kernels get bare pointers, so everything is checked here."""
        if (self.step.dtype, self.step.device) != (torch.float32, self.master.device):
            raise TypeError(f"the step count must be float32 on {self.master.device}, not {self.step!r}")
        allowed = {"master": FLOATS[:1], "grad": FLOATS, "first": FLOATS[:2], "second": FLOATS[:2], "copy": FLOATS[1:]}
        for name, dtypes in allowed.items():
            if (tensor := getattr(self, name)) is None:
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
    strides = tensor.stride()
    return (
        tensor.is_contiguous() or tensor.permute(sorted(range(tensor.ndim), key=lambda d: -strides[d])).is_contiguous()
    )


def same_order(a: Tensor, b: Tensor) -> bool:
    if a.stride() == b.stride():
        return True
    pairs = zip(a.stride(), b.stride(), a.shape, strict=True)
    return not a.numel() or all(x == y or size == 1 for x, y, size in pairs)
