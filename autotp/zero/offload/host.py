"""Memory off the device, and the copies to and from it. With no GPU the device is a second set of host buffers."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core.options import Offload
from autotp.passes import torch_internals as internals

from .swap import Run, Swap, is_swapped


@dataclass
class _Download:
    sources: Sequence[Tensor]  # held until the copies have ended, so that the device does not reuse their memory
    arrived: Sequence[Tensor]
    ended: torch.cuda.Event | None
    then: Callable[[Sequence[Tensor]], None]


class Host:
    def __init__(self, offload: Offload, device: torch.device, trained: Sequence[int], frozen: Sequence[int]) -> None:
        """``trained`` and ``frozen`` hold the elements of each shard."""
        self.offload, self.device = offload, device
        self.run = min(offload.sub_group_size, max([1, *trained, *frozen]))
        self._pinned = offload.pin_memory and device.type == "cuda"
        self.threads: int | None = None  # for autotp's CPU kernels; by default, as many as torch uses
        # One stream for each direction, so that neither waits for the other or holds up the computation.
        self._downloads = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._uploads = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._arriving: deque[_Download] = deque()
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

    def add(self, totals: Sequence[Tensor], additions: Sequence[Tensor]) -> None:
        """Add tensors in memory to tensors that may be in a file."""
        for index, span, (run,) in self.buckets([[total] for total in totals], written=[0]):
            run += additions[index].view(-1)[span]

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """What is started inside runs beside the computation, once that has got as far as it is queued now.

        Allocate the buffers before, and keep them until the current stream has waited for the work.
        """
        if self._uploads is None:
            yield
            return
        self._uploads.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._uploads):
            yield

    def mark_uploads(self) -> Callable[[], None]:
        """A function that makes the current stream wait for the uploads that were started so far."""
        if self._uploads is None:
            return lambda: None
        ended = self._uploads.record_event()
        return lambda: torch.cuda.current_stream(self.device).wait_event(ended)

    def download(self, tensors: Sequence[Tensor], then: Callable[[Sequence[Tensor]], None]) -> None:
        """Start copies to the host beside the computation. ``then`` gets them, at the latest in ``synchronize``."""
        with internals.named_range("autotp::offload"):
            arrived, ended = [self.staging(x.shape, x.dtype) for x in tensors], None
            if self._downloads:
                self._downloads.wait_stream(torch.cuda.current_stream(self.device))
                with torch.cuda.stream(self._downloads):
                    internals.copy_each_(arrived, list(tensors), non_blocking=True)
                ended = self._downloads.record_event()
            else:
                internals.copy_each_(arrived, list(tensors))
            self._arriving.append(_Download(tensors, arrived, ended, then))
            # Waiting for the newest ones, however large, would leave the device with nothing queued.
            while len(self._arriving) > 2 and self._elements_under_way() > self.run * self.offload.buffer_count:
                self._land()

    def _elements_under_way(self) -> int:
        return sum(x.numel() for download in self._arriving for x in download.sources)

    def _land(self) -> None:
        download = self._arriving.popleft()
        if download.ended:
            download.ended.synchronize()
        download.then(download.arrived)

    def synchronize(self) -> None:
        """Afterwards no copy reads or writes host memory."""
        with internals.named_range("autotp::offload"):
            while self._arriving:
                self._land()
            if self._uploads:
                self._uploads.synchronize()
                torch.cuda.current_stream(self.device).synchronize()
