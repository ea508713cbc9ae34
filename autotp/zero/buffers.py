"""Give every dp rank the first rank's buffers, as DDP does.

They travel when a backward ends, which all ranks do together, so a forward needs no other rank for them. A rank adopts
them after the optimizer's step or at its next forward. Until then a script can read the rank's own, as under DDP.
"""

from __future__ import annotations

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autotp.core.mesh import Mesh
from autotp.passes import torch_internals as internals

from .lockstep import Lockstep

MOST_UNWATCHED = 2**20  # elements up to which a saved buffer always travels: not every write shows in its version


@dataclass(eq=False)
class _BufferPlace:
    """The place of a buffer in its module."""

    table: dict[str, Tensor | None]
    name: str
    is_saved: bool
    seen: Tensor | None = None
    version: int = 0
    was_written: bool = False
    form: Any = None  # as the ranks last compared it

    def look(self) -> Any:
        """Note any write since the last look. Gives all that decides whether, and how, the buffer travels."""
        tensor = self.table.get(self.name)
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta or tensor.is_inference():
            return None
        version = internals.version_of(tensor)
        if self.seen is tensor:
            self.was_written |= version != self.version
        elif self.seen is not None:  # an unsaved buffer that forward replaces is a cache for this rank's batch
            self.was_written |= self.is_saved
        self.seen, self.version = tensor, version
        is_wanted = self.was_written or (self.is_saved and tensor.numel() <= MOST_UNWATCHED)
        return tuple(tensor.shape), tensor.dtype, tensor.device.type, is_wanted


class _Arrival(NamedTuple):
    """Buffers of one type, each with its version, and their flat values here and on the first rank."""

    buffers: list[tuple[Tensor, int]]
    own: Tensor
    first: Tensor


class SharedBuffers:
    def __init__(self, model: nn.Module, mesh: Mesh, lockstep: Lockstep) -> None:
        self._dp = mesh.dp_cp
        self._lockstep = lockstep
        self._slots = [
            _BufferPlace(internals.buffer_table(module), name, name not in internals.unsaved_buffers(module))
            for module in (model.modules() if mesh["dp"].size > 1 else ())
            for name in internals.buffer_table(module)
        ]
        for slot in self._slots:
            slot.form = slot.look()
        self._shared = [slot for slot in self._slots if slot.form and slot.form[-1]]
        self._arrivals: list[_Arrival] = []

    @contextlib.contextmanager
    def sharing(self) -> Iterator[None]:
        """Surround the meeting that ends a backward, at which the ranks learn whether other buffers must travel."""
        forms = [slot.look() for slot in self._slots]
        self._lockstep.has_news |= any(form != slot.form for slot, form in zip(self._slots, forms, strict=True))
        yield
        if self._lockstep.has_news:
            self._lockstep.has_news = False
            self._choose_shared(forms)
        self._send()

    def _choose_shared(self, forms: list[Any]) -> None:
        """A buffer travels if any rank wants it to, and all have it in the same shape."""
        rows = []
        for slot, form in zip(self._slots, forms, strict=True):
            slot.form = form
            digest = zlib.crc32(repr(form and form[:-1]).encode())
            rows.append([digest, -digest, bool(form and form[-1])])
        message = self._dp.max_over_ranks(torch.tensor(rows, device="cpu"))
        pairs = zip(self._slots, message.tolist(), strict=True)
        self._shared = [slot for slot, (most, minus_least, is_wanted) in pairs if is_wanted and most == -minus_least]

    @torch.no_grad()
    def _send(self) -> None:
        by_type: dict[Any, list[Tensor]] = defaultdict(list)
        for slot in self._shared:
            assert slot.seen is not None
            by_type[slot.seen.dtype, slot.seen.device].append(slot.seen)
        self._arrivals = []
        for buffers in by_type.values():
            own = torch.cat([buffer.reshape(-1) for buffer in buffers])
            first = own.clone()
            dist.broadcast(first.view(torch.uint8), group=self._dp.group_for(first), group_src=0)
            if self._dp.rank > 0:
                self._arrivals.append(_Arrival([(each, internals.version_of(each)) for each in buffers], own, first))

    def adopt(self) -> None:
        """Take the first rank's values, except where the script has written since they were sent."""
        arrivals, self._arrivals = self._arrivals, []
        for buffers, own, first in arrivals:
            tensors = [tensor.data for tensor, _ in buffers]  # so that a graph that has saved one stays valid
            now = torch.cat([tensor.reshape(-1) for tensor in tensors])
            if (now.shape, now.dtype, now.device) != (own.shape, own.dtype, own.device):
                continue
            is_untouched = (now == own) | (now != now)  # a write through ``.data`` shows only in the values
            values = internals.unflatten(first.where(is_untouched, now), tensors)
            kept = [
                index
                for index, (tensor, version) in enumerate(buffers)
                if internals.version_of(tensor) == version and 0 not in tensor.stride()
            ]
            if kept:
                internals.copy_each_([tensors[index] for index in kept], [values[index] for index in kept])
