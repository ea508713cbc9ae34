"""When logits are needed after all: make them, and repeat on them what the script has done so far."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from autotp.passes import torch_internals as internals
from autotp.runtime.tensors.outputs import unchanged


class Making:
    """How to make one tensor. Once it is made, it lets go of what it was made from."""

    def __init__(self, make: Callable[[], Tensor]) -> None:
        self._make: Callable[[], Tensor] | None = make
        self._has_grad = torch.is_grad_enabled()
        self.value: Tensor | None = None
        self._version = 0  # of the value, when it was made

    def get(self) -> Tensor:
        """The tensor. It is made with gradients on or off as they were when the script asked for it."""
        if self._make is not None:
            with torch.inference_mode(False), torch.set_grad_enabled(self._has_grad):
                self.value = self._make()
            self._make = None
            self._version = internals.version_of(self.value)
        assert self.value is not None
        return self.value

    @property
    def was_written(self) -> bool:
        """Whether the tensor has been changed in place since it was made. It is made first if need be."""
        version = internals.version_of(self.get())
        return version != self._version


@dataclass
class Family:
    """The makings of logits and of the tensors derived from them, in the script's order."""

    leaving: Callable[[Tensor], Tensor] = unchanged  # what the model's outputs go through, if these are among them
    _makings: list[weakref.ref[Making]] = field(default_factory=list)
    _writes: list[Making] = field(default_factory=list)  # they count even if the script has dropped their result

    def add(self, make: Callable[[], Tensor], is_write: bool = False) -> Making:
        making = Making(make)
        self._makings.append(weakref.ref(making))
        if is_write:
            self._writes.append(making)
        return making

    def make_all(self, hide_from_hooks: bool) -> None:
        """Make all the tensors at once, so that a write to one has the effect on the others that it should.

        A checkpoint must not see this happen, since it will not happen again when the checkpoint recomputes.
        """
        hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, unchanged)
        with hooks if hide_from_hooks else contextlib.nullcontext():
            for reference in self._makings:
                if making := reference():
                    making.get()
        self._makings = []
        self._writes = []
