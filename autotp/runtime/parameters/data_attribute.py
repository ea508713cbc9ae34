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
from autotp.runtime.context import coordinator_of
from autotp.runtime.loss.product import products_that_read
from autotp.runtime.tensors.lent_memory import mark_as_weight, parameter_of, watch_for_writes
from autotp.runtime.tensors.outputs import Postponed, whole
from autotp.runtime.tensors.split_tensor import SplitTensor

from .whole_tensor import WholeTensor, plain

_STOCK: Any = Tensor.data


@functools.cache
def watch_data_attribute() -> None:
    patches.wrap("torch.Tensor.data", lambda _: property(data, _set_data))


def data(tensor: Tensor) -> Tensor:
    """A write to the result does not show in the tensor's version counter, by which ZeRO and the loss see it."""
    alias = _STOCK.__get__(tensor)
    if isinstance(alias, SplitTensor) and not isinstance(alias, Postponed):
        alias.hide_writes()
    elif not torch.compiler.is_dynamo_compiling():
        watch_for_writes(alias)
        for product in products_that_read(alias):
            product.watch(alias)
    return alias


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
    for product in products_that_read(tensor):
        product.keep_weights()
    parameter = parameter_of(tensor)
    if parameter is not None:
        _give_to_parameter(parameter, value)
    _STOCK.__set__(tensor, value)
    if parameter is not None:
        mark_as_weight(tensor, parameter)


def _give_to_parameter(parameter: Tensor, value: Tensor) -> None:
    coordinator = coordinator_of(parameter)
    weight = coordinator.weight_of(parameter) if coordinator else None
    assert coordinator is not None and weight is not None
    coordinator.writes.note(weight)
    parameter.data = value
    weight.take_copy(weight.destination())
