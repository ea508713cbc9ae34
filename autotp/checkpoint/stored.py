"""What a checkpoint of any kind holds, before it is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.layout import Layout
from autotp.core.mesh import Topology
from autotp.passes.spans import Spans
from autotp.zero.offload.swap import unmap_pages

from .boxes import Box, held_boxes

Part = tuple[Box, Callable[[], Tensor]]  # a box, and the function that reads its elements


@dataclass
class Stored:
    """A whole tensor, as disjoint parts that are read when they are needed."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: Sequence[Part]
    is_vocabulary: bool = False  # so its last rows may be padding
    is_flat: bool = False  # so it takes the model's shape
    find_parts: Callable[[Sequence[Box]], Sequence[Part]] | None = None  # in place of ``parts``, for some boxes

    @staticmethod
    def computed(shape: Sequence[int], dtype: torch.dtype, read: Callable[[], Tensor]) -> Stored:
        """A tensor that can only be had whole, by calling ``read``."""
        return Stored(tuple(shape), dtype, [(Box.whole(shape), read)])

    @staticmethod
    def of(tensor: Tensor) -> Stored:
        return Stored.computed(tensor.shape, tensor.dtype, tensor.detach)

    def parts_in(self, boxes: Sequence[Box]) -> Sequence[Part]:
        """At least the parts that reach into these boxes."""
        return self.find_parts(boxes) if self.find_parts else self.parts

    @property
    def all_parts(self) -> Sequence[Part]:
        return self.parts_in([Box.whole(self.shape)])

    def whole(self) -> Tensor:
        if len(parts := self.all_parts) == 1:
            [(_, read)] = parts
            return read().to(self.dtype)
        return self.read_into(torch.empty(self.shape, dtype=self.dtype, device="cpu"), None)

    def read_into(self, local: Tensor, layout: Layout | None) -> Tensor:
        """Fill a rank's tensor, and return it. Only the parts that reach into it are read."""
        local = local.detach()
        targets = [(Box.whole(self.shape), local)]
        if layout and layout.is_split:
            targets = [(held, local.view(-1)[span].view(held.shape)) for held, span in held_boxes(layout)]
        for part in self.parts_in([held for held, _ in targets]):
            self._copy_part(part, targets)
        unmap_pages()  # that were written, if the tensor is offloaded to a file
        return local

    def verify(self, layout: Layout | None) -> None:
        """Read what ``read_into`` would, and keep none of it. A damaged part raises."""
        held = [box for box, _ in held_boxes(layout)] if layout and layout.is_split else [Box.whole(self.shape)]
        for box, read in self.parts_in(held):
            if any((box & each).numel for each in held):
                read()

    def read_box(self, box: Box) -> Tensor:
        values = torch.empty(box.shape, dtype=self.dtype, device="cpu")
        for part in self.parts_in([box]):
            self._copy_part(part, [(box, values)])
        return values

    def _copy_part(self, part: Part, targets: list[tuple[Box, Tensor]]) -> None:
        box, read = part
        values = None
        for held, target in targets:
            common = box & held
            if not common.numel:
                continue
            if values is None:
                values = read()
            target[held.selector(common)] = values[box.selector(common)].to(self.dtype).to(target)

    def fitted(self, name: str, shape: Sequence[int]) -> Stored:
        """This tensor in the shape that it has in the model. Raises if it cannot be the same tensor."""
        shape = tuple(shape)
        if shape == self.shape:
            return self
        if self.is_flat and math.prod(shape) == self.shape[0]:
            return Stored.computed(shape, self.dtype, lambda: self.whole().view(shape))
        if self.is_vocabulary and shape and shape[1:] == self.shape[1:]:
            padding = Box.whole(shape).along(0, Spans.span(self.shape[0], shape[0]))
            if padding.numel:
                return Stored(shape, self.dtype, [*self.all_parts, (padding, lambda: torch.zeros(padding.shape))])
        raise UsageError(f"it was saved from another model: {name} is {self.shape} in it, and {shape} here")


@dataclass
class Contents:
    """An opened checkpoint. Parameters go by their names in the unsharded model."""

    kind: str  # in words, for the user
    weights: dict[str, Stored]  # with buffers, and tied parameters under each name
    optimizer: str | None = None  # the name of its class
    groups: list[dict[str, Any]] = field(default_factory=list)  # their "params" are names
    state: dict[str, dict[str, Any]] = field(default_factory=dict)  # by parameter; elementwise values are ``Stored``
    common_state: dict[Any, Any] = field(default_factory=dict)  # of the optimizer, that is of no one parameter
    values: dict[str, Any] = field(default_factory=dict)  # scheduler, scaler, config and the like
    of_rank: Callable[[Topology], dict[str, Any]] = lambda _: {}  # extra, and what may differ between ranks
    all_tensors: Callable[[], Sequence[Stored]] | None = None  # all that have checksums to verify
    path: Path | None = None  # of one of autotp's
    is_verified: bool = False  # opening it has made every check that reading could
