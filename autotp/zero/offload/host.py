"""Memory off the device, and the copies to and from it. With no GPU the device is a second set of host buffers."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autotp.core.mesh import Mesh
from autotp.core.options import Offload
from autotp.passes import torch_internals as internals

from . import swap
from .cores import share_of_cores
from .swap import Bucket, Swap, is_swapped

_WEIGHT_BYTES = 4  # for each element of a weight in a file, at most
_PADDING = swap.ALIGNMENT // 2  # the most 16-bit elements that aligning a tensor in a file adds
_NEVER_AWAITED = 2  # waiting for the newest downloads, however large, would leave the device with nothing queued


@dataclass
class _Download:
    """Copies from the device that have been started."""

    sources: Sequence[Tensor]  # held until the copies have ended, so that the device does not reuse their memory
    arrived: Sequence[Tensor]
    ended: torch.cuda.Event | None
    then: Callable[[Sequence[Tensor]], None]


class Host:
    """Allocates what one rank offloads, and moves it between the device, host memory and files."""

    def __init__(self, offload: Offload, device: torch.device, trained: Sequence[int], frozen: Sequence[int]) -> None:
        """``trained`` and ``frozen`` hold the elements of each shard."""
        self.offload = offload
        self.device = device
        self.threads: int | None = None  # for autotp's CPU kernels; by default, as many as torch uses
        self._bucket_length = min(offload.sub_group_size, max([1, *trained, *frozen]))
        self._pinned = offload.pin_memory and device.type == "cuda"
        # One stream for each direction, so that neither waits for the other or holds up the computation.
        self._download_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._upload_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._arriving: deque[_Download] = deque()
        self._swap: Swap | None = None
        if offload.nvme_path is not None and "nvme" in (offload.optimizer, offload.parameters):
            size = _expected_file_bytes(offload, trained, frozen)
            self._swap = Swap(os.fspath(offload.nvme_path), size, self._bucket_length, offload.buffer_count)

    def take_share_of_cores(self, mesh: Mesh) -> None:
        """Choose ``threads``. Every rank must call this."""
        self.threads = share_of_cores(mesh)

    @property
    def keeps_state_in_files(self) -> bool:
        """Whether masters, gradients and optimizer state live in files."""
        return self.offload.optimizer == "nvme"

    # Host memory and files

    def zeros(self, shape: Sequence[int], dtype: torch.dtype, where: str) -> Tensor:
        """A new tensor in a file if ``where`` is ``"nvme"``, and otherwise in host memory."""
        if self._swap and where == "nvme":
            return self._swap.zeros(shape, dtype)
        return torch.zeros(shape, dtype=dtype, pin_memory=self._pinned)

    def staging(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A buffer for one copy. torch does not reuse pinned memory until the copies started on it have ended."""
        return torch.empty(shape, dtype=dtype, pin_memory=self._pinned)

    def buckets(self, groups: Sequence[Bucket], written: Collection[int] = ()) -> Iterator[tuple[int, slice, Any]]:
        """Cut each group of equally large tensors into buckets, and yield the group's index, the span and the bucket.

        The bucket is in memory. What the caller writes to its members at the ``written`` positions is kept.
        """
        places: list[tuple[int, slice]] = []
        buckets: list[Bucket] = []
        for index, group in enumerate(groups):
            length = next(tensor.numel() for tensor in group if tensor is not None)
            for start in range(0, length, self._bucket_length):
                span = slice(start, start + self._bucket_length)
                places.append((index, span))
                buckets.append([None if tensor is None else tensor.detach().view(-1)[span] for tensor in group])
        in_memory: Iterable[Bucket] = buckets
        if self._swap and any(map(is_swapped, itertools.chain(*groups))):
            in_memory = self._swap.stream(buckets, written)
        for position, bucket in enumerate(in_memory):  # a stream stores its last bucket only if it is run to its end
            yield *places[position], bucket

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        """Copy between any two places, and return ``target``. A copy to a GPU is only started.

        It then reads a buffer of its own, because ``source`` may be a parameter that the script writes meanwhile.
        """
        if is_swapped(source):
            for _, span, (values,) in self.buckets([[source]]):
                self.put(target.view(-1)[span], self.staging(values.shape, target.dtype).copy_(values))
        elif target.is_cuda and source.is_cpu:
            self.put(target, self.staging(source.shape, target.dtype).copy_(source))
        else:
            self.put(target, source)
        return target

    def put(self, target: Tensor, source: Tensor) -> None:
        """As ``copy``, from memory that nothing writes afterwards. It can be called while buckets are streaming."""
        if self._swap and is_swapped(target):
            swap.write(target, source.to("cpu", target.dtype).contiguous())
        else:
            target.copy_(source.view(target.shape), non_blocking=target.is_cuda)

    def add(self, totals: Sequence[Tensor], additions: Sequence[Tensor]) -> None:
        """Add tensors in memory to tensors that may be in a file."""
        for index, span, (total,) in self.buckets([[total] for total in totals], written=[0]):
            total += additions[index].view(-1)[span]

    # Copies beside the computation

    @contextlib.contextmanager
    def uploading(self) -> Iterator[None]:
        """What is started inside runs beside the computation, once that has got as far as it is queued now.

        Allocate the buffers before, and keep them until the current stream has waited for the work.
        """
        if self._upload_stream is None:
            yield
            return
        self._upload_stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._upload_stream):
            yield

    def mark_uploads(self) -> Callable[[], None]:
        """A function that makes the current stream wait for the uploads that were started so far."""
        if self._upload_stream is None:
            return lambda: None
        ended = self._upload_stream.record_event()
        return lambda: torch.cuda.current_stream(self.device).wait_event(ended)

    def download(self, tensors: Sequence[Tensor], then: Callable[[Sequence[Tensor]], None]) -> None:
        """Start copies to the host beside the computation. ``then`` gets them, by ``finish_downloads``."""
        with internals.named_range("autotp::offload"):
            arrived = [self.staging(tensor.shape, tensor.dtype) for tensor in tensors]
            ended = None
            if self._download_stream:
                self._download_stream.wait_stream(torch.cuda.current_stream(self.device))
                with torch.cuda.stream(self._download_stream):
                    internals.copy_each_(arrived, list(tensors), non_blocking=True)
                ended = self._download_stream.record_event()
            else:
                internals.copy_each_(arrived, list(tensors))
            self._arriving.append(_Download(tensors, arrived, ended, then))
            budget = self._bucket_length * self.offload.buffer_count
            while len(self._arriving) > _NEVER_AWAITED and self._elements_under_way() > budget:
                self._finish_oldest_download()

    def _elements_under_way(self) -> int:
        sources = itertools.chain.from_iterable(download.sources for download in self._arriving)
        return sum(source.numel() for source in sources)

    def _finish_oldest_download(self) -> None:
        download = self._arriving.popleft()
        if download.ended:
            download.ended.synchronize()
        download.then(download.arrived)

    def finish_downloads(self) -> None:
        with internals.named_range("autotp::offload"):
            while self._arriving:
                self._finish_oldest_download()

    def discard_downloads(self) -> None:
        """Hand the results of those that are under way to nobody. Their sources stay held until they have ended."""
        for download in self._arriving:
            download.then = lambda _: None

    def synchronize(self) -> None:
        """Wait until no upload reads the host's copies of the weights, so that they can be written."""
        if self._upload_stream:
            with internals.named_range("autotp::offload"):
                self._upload_stream.synchronize()


def _expected_file_bytes(offload: Offload, trained: Sequence[int], frozen: Sequence[int]) -> int:
    trained_elements = sum(trained) + _PADDING * len(trained)
    frozen_elements = sum(frozen) + _PADDING * len(frozen)
    size = 0
    if offload.optimizer == "nvme":
        size += swap.STATE_BYTES * trained_elements + _WEIGHT_BYTES * frozen_elements
    if offload.parameters == "nvme":
        size += _WEIGHT_BYTES * (trained_elements + frozen_elements)
    return size
