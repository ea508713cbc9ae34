"""What a kernel's wrapper has to know about the tensors that it is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from autotp.passes.torch_internals import under_dispatch_mode

Function = Callable[..., Any]


def _is_split(value: Any) -> bool:
    """Whether it is the runtime's ``SplitTensor``, which lies in a higher layer."""
    return hasattr(type(value), "whole_for_kernel")


def is_watched(values: Sequence[Any]) -> bool:
    """Whether autotp has to see a call with these arguments. Otherwise the library's own function is faster."""
    if torch.compiler.is_dynamo_compiling():
        return True
    return under_dispatch_mode() or any(map(_is_split, values))


def on_whole_tensors(name: str, original: Function) -> Function:
    """``original``, with split tensors gathered first. As C++ code, it could not ask for that itself."""

    def whole(value: Any) -> Any:
        return value.whole_for_kernel(name) if _is_split(value) else value

    def call(*args: Any, **kwargs: Any) -> Any:
        whole_args = [whole(value) for value in args]
        whole_kwargs = {key: whole(value) for key, value in kwargs.items()}
        return original(*whole_args, **whole_kwargs)

    return call
