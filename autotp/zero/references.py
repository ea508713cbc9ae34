"""Have autograd save a reference to a weight in place of its compute copy, so that the copy can be released."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals

from .updates import Stamp, UpdateTracker
from .weight import Unit, Weight


@dataclass
class _SavedWeight:
    """What backward keeps of a weight, or of a view of it, in place of its values."""

    weight: Weight
    unit: Unit
    geometry: tuple[Any, ...]  # the arguments of ``as_strided``
    stamp: Stamp


def mark_as_lent(copy: Tensor, weight: Weight, unit: Unit) -> None:
    """Mark a compute copy that will be released: the tensor for the graph compiler, and its storage for its views."""
    vars(copy)["_autotp_released"] = True
    vars(copy.untyped_storage())["_autotp_lent"] = (weight, unit)


def lent_weight(copy: Tensor) -> Weight | None:
    """The weight behind a compute copy that will be released."""
    lent = vars(copy.untyped_storage()).get("_autotp_lent")
    return lent and lent[0]


class References:
    """The saved-tensor hooks of a forward. Any tensor that is not a lent weight is saved as it would have been."""

    def __init__(self, updates: UpdateTracker, on_save: Callable[[Unit], None], acquire: Callable[[Unit], None]):
        """``on_save`` learns of each unit that backward will need, and ``acquire`` makes its copies ready again."""
        self._updates = updates
        self._on_save = on_save
        self._acquire = acquire
        self._pack: Callable[[Tensor], Any] | None = None

    @property
    def is_saving(self) -> bool:
        """Whether a weight that is used now is saved through these hooks, which is not so inside a checkpoint."""
        innermost_pack, _ = internals.saved_tensor_hooks()
        return torch.is_grad_enabled() and innermost_pack is self._pack

    def saving(self) -> contextlib.AbstractContextManager[None]:
        outer_pack, outer_unpack = internals.saved_tensor_hooks()

        def pack(tensor: Tensor) -> Any:
            reference = self._refer_to(tensor)
            if reference is not None:
                return reference
            if outer_pack:
                return outer_pack(tensor)
            return tensor.detach(), internals.version_of(tensor)

        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, _SavedWeight):
                return self._resolve(saved)
            if outer_unpack:
                return outer_unpack(saved)
            return _require_unchanged(*saved)

        self._pack = pack
        return torch.autograd.graph.saved_tensors_hooks(pack, unpack)

    def _refer_to(self, tensor: Tensor) -> _SavedWeight | None:
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return None
        lent = vars(tensor.untyped_storage()).get("_autotp_lent")
        if lent is None:
            return None
        weight, unit = lent
        if tensor.dtype != weight.dtype:
            return None
        self._on_save(unit)
        geometry = (tensor.shape, tensor.stride(), tensor.storage_offset())
        return _SavedWeight(weight, unit, geometry, self._updates.stamp(weight))

    def _resolve(self, reference: _SavedWeight) -> Tensor:
        weight = reference.weight
        if reference.stamp != self._updates.stamp(weight):
            raise RuntimeError(f"{weight.layout.name} was changed in place between forward and backward")
        self._acquire(reference.unit)
        assert weight.copy is not None
        return weight.copy.as_strided(*reference.geometry)


def _require_unchanged(tensor: Tensor, version: int) -> Tensor:
    if internals.version_of(tensor) != version:  # autograd leaves this check to the hooks
        raise RuntimeError("a tensor needed for gradient computation has been modified by an inplace operation")
    return tensor
