"""What a kernel's wrapper has to know about the tensors that it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotp.passes.torch_internals import under_dispatch_mode

Function = Callable[..., Any]


class SplitOperand(Tensor):
    """A tensor that holds only a piece of itself. The planner makes none; the runtime's ``SplitTensor`` is one."""

    def whole_for_kernel(self, kernel: str) -> Tensor:
        """A plain tensor with all the elements, for the kernel of that name to read and update."""
        raise NotImplementedError


def is_watched(values: Sequence[Any]) -> bool:
    """Whether autotp has to see a call with these arguments. Otherwise the library's own function is faster."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return under_dispatch_mode() or any(isinstance(value, SplitOperand) for value in values)


def on_whole_tensors(name: str, original: Function) -> Function:
    """``original``, with split tensors gathered first. As C++ code, it could not ask for that itself."""

    def whole(value: Any) -> Any:
        return value.whole_for_kernel(name) if isinstance(value, SplitOperand) else value

    def call(*args: Any, **kwargs: Any) -> Any:
        whole_args = [whole(value) for value in args]
        whole_kwargs = {key: whole(value) for key, value in kwargs.items()}
        return original(*whole_args, **whole_kwargs)

    return call
