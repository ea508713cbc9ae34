"""Messages between the ranks of a pipeline: a JSON header that the hosts pass, and tensors that the devices do.

The header has the tensors' shapes, so each micro-batch may have its own. Nothing has a tag, since NCCL has none.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.core.mesh import Axis
from autotp.core.ranks import watchdog

from .encoding import Json, decode, encode

_FIRST_BYTES = 2048  # of a header, which begin with its length. Most headers end within them
_LENGTH_BYTES = 4
_MOST_UNFINISHED = 2  # sent messages whose tensors are still held


@dataclass
class Message:
    header: Json
    tensors: list[Tensor]
    transfers: list[Any]

    def wait(self) -> Message:
        """On a GPU, the stream waits and the host does not."""
        with watchdog.waiting("waits for a message to or from another stage of its pipeline"):
            while self.transfers:
                self.transfers.pop(0).wait()
        return self


class Link:
    def __init__(self, pp: Axis, device: torch.device) -> None:
        self.pp, self.device = pp, device
        self._sent: deque[Message] = deque()

    def send(self, peer: int, header: Json, tensors: Sequence[Tensor]) -> None:
        parts = [*_packed(header, tensors), *_as_bytes(tensors)]
        transfers = [dist.isend(part, group=self.pp.group_for(part), group_dst=peer) for part in parts]
        self._sent.append(Message(header, parts, transfers))
        if len(self._sent) > _MOST_UNFINISHED:
            self._sent.popleft().wait()

    def receive(self, peer: int) -> Message:
        """It waits for the header, and only starts to receive the tensors."""
        header, tensors = self._unpacked(lambda part: dist.recv(part, group=self.pp.host_group, group_src=peer))
        transfers = [dist.irecv(part, group=self.pp.group_for(part), group_src=peer) for part in _as_bytes(tensors)]
        return Message(header, tensors, transfers)

    def finish(self) -> None:
        while self._sent:
            self._sent.popleft().wait()

    def broadcast(self, source: int, header: Json = None, tensors: Sequence[Tensor] = ()) -> Message:
        """Every rank gets the source's header and tensors."""

        def carry(part: Tensor) -> None:
            dist.broadcast(part, group=self.pp.group_for(part), group_src=source)

        if source == self.pp.rank:
            for part in _packed(header, tensors):
                carry(part)
        else:
            header, tensors = self._unpacked(carry)
        for part in _as_bytes(tensors):
            carry(part)
        return Message(header, list(tensors), [])

    def _unpacked(self, fill: Callable[[Tensor], Any]) -> tuple[Json, list[Tensor]]:
        text = bytearray(_FIRST_BYTES)
        fill(torch.frombuffer(text, dtype=torch.uint8))
        length = int.from_bytes(text[:_LENGTH_BYTES])
        rest = bytearray(max(length - _FIRST_BYTES, 0))
        if rest:
            fill(torch.frombuffer(rest, dtype=torch.uint8))
        header, kinds = json.loads((text + rest)[_LENGTH_BYTES:length])
        places = {True: torch.device("cpu"), False: self.device}
        return header, [torch.empty(shape, dtype=decode(x, str), device=places[is_cpu]) for shape, x, is_cpu in kinds]


def _packed(header: Json, tensors: Sequence[Tensor]) -> list[Tensor]:
    kinds = [[tensor.shape, encode(tensor.dtype, lambda _: None), tensor.is_cpu] for tensor in tensors]
    text = json.dumps([header, kinds], separators=(",", ":")).encode()
    whole = bytearray(((_LENGTH_BYTES + len(text)).to_bytes(_LENGTH_BYTES) + text).ljust(_FIRST_BYTES))
    parts = torch.frombuffer(whole, dtype=torch.uint8).tensor_split([_FIRST_BYTES])
    return [part for part in parts if len(part)]


def _as_bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    dense = (tensor.detach().resolve_conj().contiguous() for tensor in tensors if tensor.numel())
    return [tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8) for tensor in dense]
