"""Memory off the device, and the copies to and from it. With no GPU the device is a second set of host buffers."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..settings import Offload
from .swap import Run, Swap, is_swapped


class Host:
    def __init__(self, offload: Offload, device: torch.device, trained: Sequence[int], frozen: Sequence[int]) -> None:
        """``trained`` and ``frozen`` hold the elements of each shard."""
        self.offload, self.device = offload, device
        self.run = min(offload.sub_group_size, max([1, *trained, *frozen]))
        self._pinned = offload.pin_memory and device.type == "cuda"
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._arriving: deque[tuple[Any, Tensor, Tensor, Callable[[Tensor], None]]] = deque()
        self._swap = None
        if offload.nvme_path is not None and "nvme" in (offload.optimizer, offload.parameters):
            padded = [sum(size + 32 for size in sizes) for sizes in (trained, frozen)]
            size = (16 * padded[0] + 4 * padded[1]) * (offload.optimizer == "nvme")
            size += 4 * sum(padded) * (offload.parameters == "nvme")
            self._swap = Swap(os.fspath(offload.nvme_path), size, self.run, offload.buffer_count)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, where: str) -> Tensor:
        if self._swap and where == "nvme":
            return self._swap.zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, pin_memory=self._pinned)

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """torch does not reuse pinned memory until the copies that were started on it have ended."""
        return torch.empty(shape, dtype=dtype, pin_memory=self._pinned)

    def buckets(self, groups: Sequence[Run], written: Collection[int] = ()) -> Iterator[tuple[int, slice, Any]]:
        """Cut each group of equally large tensors into flat runs in memory, with the group's index and the span."""
        spans = [
            (index, slice(start, start + self.run))
            for index, group in enumerate(groups)
            for start in range(0, next(x for x in group if x is not None).numel(), self.run)
        ]
        runs = [[x if x is None else x.detach().view(-1)[span] for x in groups[index]] for index, span in spans]
        on_disk = self._swap and any(is_swapped(x) for group in groups for x in group)
        for position, run in enumerate(self._swap.stream(runs, written) if self._swap and on_disk else runs):
            yield *spans[position], run

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Between any two places. A copy to a GPU is only started."""
        if is_swapped(source):
            for _, span, (run,) in self.buckets([[source]]):
                self.put(target.view(-1)[span], self.staging(run.shape, target.dtype).copy_(run))
        elif target.is_cuda and source.is_cpu and source.dtype != target.dtype:
            self.put(target, self.staging(source.shape, target.dtype).copy_(source))
        else:
            self.put(target, source)
        return target

    def put(self, target: Tensor, source: Tensor) -> None:
        """As ``copy``, from memory. It can be called while buckets are streaming."""
        if self._swap and is_swapped(target):
            self._swap.write(target, source.to("cpu", target.dtype).contiguous())
        else:
            target.copy_(source.view(target.shape), non_blocking=target.is_cuda)

    def download(self, tensor: Tensor, then: Callable[[Tensor], None]) -> None:
        """Start a copy to the host beside the computation. ``then`` gets it, at the latest in ``synchronize``."""
        arrived, event = self.staging(tensor.shape, tensor.dtype), None
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self.device))
            with torch.cuda.stream(self._stream):
                arrived.copy_(tensor, non_blocking=True)
            event = self._stream.record_event()
        else:
            arrived.copy_(tensor)
        self._arriving.append((event, tensor, arrived, then))  # the source must outlive the copy
        while sum(entry[1].numel() for entry in self._arriving) > self.run * self.offload.buffer_count:
            self._land()

    def _land(self) -> None:
        event, _, arrived, then = self._arriving.popleft()
        if event:
            event.synchronize()
        then(arrived)

    def synchronize(self) -> None:
        """Afterwards no copy reads or writes host memory."""
        while self._arriving:
            self._land()
        if self._stream:
            torch.cuda.current_stream(self.device).synchronize()
