"""``tensor.data``, where forward or a script uses it on what is not an ordinary tensor.

torch's setter puts one tensor's memory under another, past autograd and past every subclass. A split tensor has no
memory to give, and a write to a compute copy would be lost with the copy.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autotp.core import patches
from autotp.zero.lending import write_refused

from .context import coordinator_of
from .outputs import Postponed, whole
from .outside.whole_tensor import WholeTensor, plain
from .split_tensor import SplitTensor

_STOCK: Any = Tensor.data
_PARAMETER = "_autotp_copy_of"


@functools.cache
def watch_data_attribute() -> None:
    patches.wrap("torch.Tensor.data", lambda _: property(data, _set_data))


def mark_as_weight(copy: Tensor, parameter: Tensor) -> None:
    """Note that uncompiled code has been given this compute copy."""
    vars(copy)[_PARAMETER] = parameter


def data(tensor: Tensor) -> Tensor:
    """For a compute copy this keeps the version counter, by which the lender sees a write."""
    return tensor.detach() if _PARAMETER in vars(tensor) else _STOCK.__get__(tensor)


def _set_data(tensor: Tensor, value: Any) -> None:
    if isinstance(value, Postponed):
        value = value.read()
    if isinstance(value, WholeTensor):
        value = plain(value).clone()
    if isinstance(tensor, SplitTensor) and not isinstance(tensor, Postponed):
        tensor.take_data_of(value)
        return
    if isinstance(value, SplitTensor):
        with torch.no_grad():
            value = whole(value)
    if _PARAMETER in vars(tensor):
        _give_to_parameter(vars(tensor)[_PARAMETER], value)
    _STOCK.__set__(tensor, value)


def _give_to_parameter(parameter: Tensor, value: Tensor) -> None:
    coordinator = coordinator_of(parameter)
    weight = coordinator.weight_of(parameter) if coordinator else None
    assert weight is not None
    if not weight.computes_with_parameter:
        raise write_refused(weight)
    parameter.data = value
    weight.take_copy(weight.destination())
