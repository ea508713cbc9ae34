"""The memory behind a whole tensor: this rank's shard, and how other ranks can find theirs."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autotp.core.layout import Layout
from autotp.passes.placement import WHOLE
from autotp.passes.torch_internals import without_dispatch_modes

from . import recipes
from .history import GRAD, Found, History, Place
from .recipes import Recipe

computed: weakref.WeakKeyDictionary[Memory, None] = weakref.WeakKeyDictionary()  # those with a recipe, oldest first


class _Thread(threading.local):
    made: list[weakref.ref[Memory]] | None = None  # inside ``naming_what_stays``


_thread = _Thread()


class Memory:
    """What a whole tensor shares with its views.

    Other ranks find their shards by its place or its recipe. Without either, it takes all ranks to read it.
    """

    place: Place | None = None
    parameter: Any = None  # the shard of the parameter whose weight or gradient this is
    moved_from: Recipe | None = None  # of the tensor of which this is only a copy, perhaps on another device
    is_of_model = False  # it is a weight, a gradient or optimizer state
    is_result = False  # of an op on whole tensors. Every rank has all of it, and a script gets it plain
    is_own = False  # this rank has all of it, and other ranks may have other values or none
    loss: str | None = None  # why it can no longer be read
    host_copy: Any = None
    _recipe: Recipe | None = None

    def __init__(self, local: Tensor, layout: Layout, context: Any) -> None:
        self._local, self.layout, self.context = local, layout, context
        self.device = local.device

    @staticmethod
    def of_result(value: Tensor, source: Memory) -> Memory:
        memory = Memory(value.contiguous(), _unsplit(source.layout, value), source.context)
        memory.is_result = True
        return memory

    @property
    def history(self) -> History:
        return self.context.history

    @property
    def dtype(self) -> torch.dtype:
        return self._local.dtype

    @property
    def is_computed(self) -> bool:
        """Whether it has a recipe, and so may be on this rank alone."""
        return self._recipe is not None

    @property
    def is_weight(self) -> bool:
        return self._local is self.parameter

    @property
    def local(self) -> Tensor:
        """A parameter's shard may get other data at any time, as ZeRO moves it."""
        return self._local.detach() if self._local is self.parameter else self._local

    def hold(self, local: Tensor) -> None:
        self._local, self.device = local, local.device

    # What other ranks know it by

    def name(self, place: Place | None, is_of_model: bool = False) -> None:
        """All ranks have this tensor, and give it this name."""
        self.place, self.is_of_model = place, is_of_model
        self.follow(None)
        if place and not place.detail:
            self.history.holders[place.holder] = self
            self.history.note_work(place.topic)

    def follow(self, recipe: Recipe | None) -> None:
        self._recipe = recipe
        if recipe is not None:
            computed[self] = None
            return
        computed.pop(self, None)
        if _thread.made is not None and self.place is None and self.layout.is_split:
            _thread.made.append(weakref.ref(self))

    def present_place(self) -> Place | None:
        """A gradient that has been cleared, or state that has been replaced, is no longer where it was."""
        found = self.place and self.history.find(self.place)
        return self.place if found and found[0] is self._local else None

    def recipe(self) -> Recipe | None:
        place = self.present_place()
        return recipes.leaf(place, self.history.stamp(place)) if place else self._recipe

    def become_own(self, whole: Tensor) -> None:
        """Keep all the elements here. They may be on the host, though the tensor is said to be on a GPU."""
        self._local, self.layout, self.is_own = whole, _unsplit(self.layout, whole), True
        self.name(None)

    def find(self, detail: str) -> Found | None:
        tensor = self._local.grad if detail == GRAD else self._local
        return None if tensor is None else (tensor, self.layout)

    def settle(self) -> None:
        pass

    def __del__(self) -> None:
        place = self.place
        if place and not place.detail and self.layout.is_split:
            with without_dispatch_modes():  # it may be collected while a model is traced
                self.history.leave(place.holder, {"": (self._local.detach(), self.layout)})

    # From the shard to the whole, and back

    def spread(self) -> Tensor:
        """This rank's elements in their places, and zeros for the others. A write needs no more than that."""
        layout = self.layout
        piece = self.local.new_zeros(layout.piece_shape)
        layout.shard_of(piece).copy_(self.local)
        if layout.placement.cut is None:
            return piece
        return piece.new_zeros(layout.shape).index_copy_(layout.placement.dim, layout.indices(piece.device), piece)

    def store(self, whole: Tensor) -> None:
        """Keep this rank's part of ``whole``."""
        local = self.local
        if whole.device != local.device or not torch.Tensor.is_set_to(whole, local):
            local.copy_(self.layout.local_of(whole))


def _unsplit(layout: Layout, value: Tensor) -> Layout:
    return Layout(layout.name, tuple(value.shape), WHOLE, layout.mesh)


@contextlib.contextmanager
def naming_what_stays() -> Iterator[None]:
    """Surround code that every rank runs. What it computes and keeps can later be read by one rank alone."""
    if _thread.made is not None:
        yield
        return
    made: list[weakref.ref[Memory]] = []
    _thread.made = made
    try:
        yield
    finally:
        _thread.made = None
        for number, reference in enumerate(made):
            memory = reference()
            if memory is not None and memory.place is None and not (memory.is_own or memory.is_computed):
                history = memory.history
                memory.name(Place(history.name, history.new_name(f"result {number} from {memory.layout.name}")))
