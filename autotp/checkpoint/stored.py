"""What a checkpoint of any kind holds, before it is read."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.layout import Layout
from autotp.core.mesh import Topology
from autotp.zero.offload.swap import unmap_pages

from .boxes import Box, held_boxes

Part = tuple[Box, Callable[[], Tensor]]


@dataclass
class Stored:
    """A whole tensor, as disjoint parts that are read when they are needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Sequence[Part]
    is_vocabulary: bool = False  # so its last rows may be padding
    is_flat: bool = False  # so it takes the model's shape

    @staticmethod
    def computed(shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Stored:
        return Stored(tuple(shape), dtype, [(Box.whole(shape), read)])

    @staticmethod
    def of(tensor: Tensor) -> Stored:
        return Stored.computed(tensor.shape, tensor.dtype, tensor.detach)

    def whole(self) -> Tensor:
        if len(self.parts) == 1:
            return self.parts[0][1]().to(self.dtype)
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"), None)

    def read_into(self, local: Tensor, layout: Layout | None) -> Tensor:
        """Fill a rank's tensor. Only the parts that reach into it are read."""
        local = local.detach()
        targets = [(Box.whole(self.shape), local)]
        if layout and layout.is_split:
            targets = [(box, local.view(-1)[span].view(box.shape)) for box, span in held_boxes(layout)]
        for box, read in self.parts:
            if shared := [(common, held, target) for held, target in targets if (common := box & held).numel]:
                values = read()
                for common, held, target in shared:
                    target[held.selector(common)] = values[box.selector(common)].to(self.dtype).to(target)
                del values
        unmap_pages()
        return local

    def fitted(self, name: str, shape: Sequence[int]) -> Stored:
        """In the model's shape, or an error."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if self.is_flat and Box.whole(shape).numel == self.shape[0]:
            return Stored.computed(shape, self.dtype, lambda: self.whole().view(shape))
        if self.is_vocabulary and shape and shape[1:] == self.shape[1:]:
            whole = Box.whole(shape)
            gap = whole.along(0, whole.axes[0] - Box.whole(self.shape).axes[0])
            if gap.numel:
                return Stored(shape, self.dtype, [*self.parts, (gap, lambda: torch.zeros(gap.shape))])
        raise UsageError(f"it was saved from another model: {name} is {self.shape} in it, and {shape} here")


@dataclass
class Contents:
    """Parameters go by their names in the unsharded model. A state is a ``Stored`` if it is elementwise."""

    kind: str
    weights: dict[str, Stored]  # with buffers, and tied parameters under each name
    optimizer: str | None = None  # its class
    groups: list[dict[str, Any]] = field(default_factory=list)
    state: dict[str, dict[str, Any]] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)  # scheduler, scaler, config and the like
    of_rank: Callable[[Topology], dict[str, Any]] = lambda _: {}  # extra, and what may differ between ranks
    all_tensors: Sequence[Stored] = ()  # whatever else is to be verified
