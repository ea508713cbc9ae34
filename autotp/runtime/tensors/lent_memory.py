"""Know a weight's compute copy in uncompiled code by its memory, which all its views and aliases share."""

from __future__ import annotations

import weakref

from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.runtime.context import coordinator_of
from autotp.zero.forward_writes import ForwardWrites
from autotp.zero.weight import Weight

_PARAMETER = "_autotp_copy_of"  # on the copy itself
_WEIGHT = "_autotp_weight"  # on its memory. The reference is weak, since the weight holds that memory


def mark_as_weight(copy: Tensor, parameter: Tensor) -> None:
    """Note that uncompiled code has been given this compute copy."""
    vars(copy)[_PARAMETER] = parameter
    coordinator = coordinator_of(parameter)
    if coordinator and (weight := coordinator.weight_of(parameter)) and internals.has_plain_storage(copy):
        vars(copy.untyped_storage())[_WEIGHT] = weakref.ref(weight)


def parameter_of(copy: Tensor) -> Tensor | None:
    """The parameter of which this very tensor is the compute copy."""
    return vars(copy).get(_PARAMETER)


def watch_for_writes(alias: Tensor) -> None:
    """For a tensor with a version counter of its own, which may share a compute copy's memory."""
    if weight := _weight_behind(alias):
        _writes_of(weight).watch(weight, alias)


def note_write(tensor: Tensor) -> None:
    """Forward writes to a tensor, which may share a compute copy's memory."""
    if weight := _weight_behind(tensor):
        _writes_of(weight).note(weight)


def _weight_behind(tensor: Tensor) -> Weight | None:
    reference = vars(tensor.untyped_storage()).get(_WEIGHT) if internals.has_plain_storage(tensor) else None
    weight = reference and reference()
    coordinator = weight and coordinator_of(weight.parameter)
    return weight if coordinator and coordinator.is_in_forward else None


def _writes_of(weight: Weight) -> ForwardWrites:
    coordinator = coordinator_of(weight.parameter)
    assert coordinator is not None
    return coordinator.writes
