"""Every rank has all buffers, and only one stage changes each. After a call, the other stages take its values."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from autotp.passes import torch_internals as internals
from autotp.zero.buffers import MOST_UNWATCHED

from .links import Link


class StageBuffers:
    """The saved buffers of a module, as a call finds them."""

    def __init__(self, places: list[tuple[nn.Module, str]]) -> None:
        self._places = places
        self._before = [(tensor, _version(tensor)) for tensor in self._tensors()]
        self.ids = {id(tensor) for tensor, _ in self._before}
        self.ran: set[nn.Module] = set()  # the layers that this rank has computed

    @staticmethod
    def places_in(module: nn.Module) -> list[tuple[nn.Module, str]]:
        tables = [(inner, internals.buffer_table(inner)) for inner in module.modules()]
        found = [(inner, name) for inner, table in tables for name in table if type(table[name]) is Tensor]
        return [(inner, name) for inner, name in found if name not in internals.unsaved_buffers(inner)]

    def _tensors(self) -> list[Any]:
        return [internals.buffer_table(module)[name] for module, name in self._places]

    def may_have_changed(self) -> list[bool]:
        """Not every write shows in a version, so a small buffer of a layer that has trained always counts."""
        trained = {inner for layer in self.ran if self._places for inner in layer.modules() if inner.training}
        return [
            now is not before or _version(now) != version or (module in trained and now.numel() <= MOST_UNWATCHED)
            for (module, _), now, (before, version) in zip(self._places, self._tensors(), self._before, strict=True)
        ]

    def share(self, link: Link, writers: list[int]) -> None:
        """``writers`` has the rank that has changed each buffer, or -1."""
        tensors = self._tensors()
        for writer in sorted(set(writers) - {-1}):
            numbers = [number for number, rank in enumerate(writers) if rank == writer]
            values = link.broadcast(writer, None, [tensors[number] for number in numbers]).tensors
            for number, value in zip(numbers, values, strict=True) if writer != link.pp.rank else ():
                self._store(number, tensors[number], value)

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """Surround a forward that only repeats one, so that running statistics count it once."""
        saved = [(tensor, tensor.clone() if tensor.numel() <= MOST_UNWATCHED else tensor) for tensor in self._tensors()]
        yield
        for number, (tensor, value) in enumerate(saved):
            self._store(number, tensor, value)

    def _store(self, number: int, tensor: Tensor, value: Tensor) -> None:
        module, name = self._places[number]
        is_fit = (tensor.shape, tensor.dtype) == (value.shape, value.dtype) and 0 not in tensor.stride()
        if is_fit:
            with torch.no_grad():
                tensor.data.copy_(value)
        internals.buffer_table(module)[name] = tensor if is_fit else value


def _version(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else internals.version_of(tensor)
