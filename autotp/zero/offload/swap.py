"""Tensors that live in files.

Each is a view of a shared mapping, so any code can read and write it. The hot paths use :meth:`Swap.stream`
instead, which goes through a fixed set of buffers and maps no page. ``torch.from_file`` would need a file with a name,
and would neither reserve its space nor give its pages back.
"""

from __future__ import annotations

import math
import mmap
import os
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from autotp.core.errors import UsageError
from autotp.zero.alignment import round_up

Bucket = Sequence[Tensor | None]  # flat tensors of one length, that are worked on together
ALIGNMENT = 64  # bytes
STATE_BYTES = 16  # for each element: a master, two moments, and a gradient or a 16-bit gradient and weight
_files: weakref.WeakSet[_SwapFile] = weakref.WeakSet()


class _SwapFile:
    """A mapped file. It has no name, so nothing is left behind however the process ends. Its space is taken at once."""

    def __init__(self, folder: str, size: int) -> None:
        self.size = size
        self._folder = folder
        self._used = 0
        try:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            os.posix_fallocate(self._file.fileno(), 0, size)
            self._mapping = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            raise UsageError(f"cannot reserve {size:,} bytes for offload in {folder}: {error.strerror}") from error
        self._address = torch.frombuffer(self._mapping, dtype=torch.uint8).data_ptr()
        _files.add(self)

    def has_room(self, size: int) -> bool:
        return self._used + size <= self.size

    def holds(self, address: int) -> bool:
        return 0 <= address - self._address < self.size

    def allocate(self, count: int, dtype: torch.dtype) -> Tensor:
        """A flat tensor of zeros. Its space is never used again."""
        offset = self._used
        self._used += round_up(count * dtype.itemsize, ALIGNMENT)
        return torch.frombuffer(self._mapping, dtype=dtype, count=count, offset=offset)

    def unmap_pages(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def read(self, stored: Tensor, memory: Tensor) -> None:
        self._transfer(os.preadv, stored, memory)

    def write(self, stored: Tensor, memory: Tensor) -> None:
        self._transfer(os.pwritev, stored, memory)

    def _transfer(self, system_call: Callable[..., int], stored: Tensor, memory: Tensor) -> None:
        remaining = memory.view(torch.uint8).numpy().data
        offset = stored.data_ptr() - self._address
        try:
            while remaining:
                done = system_call(self._file.fileno(), [remaining], offset)
                if not done:
                    raise OSError(0, "the file was cut short")
                remaining = remaining[done:]
                offset += done
        except OSError as error:
            raise UsageError(f"the offload file in {self._folder} failed: {error.strerror}") from error


def _file_of(tensor: Tensor | None) -> _SwapFile | None:
    if tensor is None or not tensor.is_cpu or not tensor.numel():
        return None
    address = tensor.data_ptr()
    return next((file for file in _files if file.holds(address)), None)


def is_swapped(tensor: Tensor | None) -> bool:
    """Whether a tensor lives in a file."""
    return _file_of(tensor) is not None


def unmap_pages() -> None:
    """Give back the memory that plain use of swapped tensors has taken. Their values stay."""
    for file in _files:
        file.unmap_pages()


def write(target: Tensor, source: Tensor) -> None:
    """Store a contiguous tensor's values in ``target``, if that lives in a file."""
    if file := _file_of(target):
        file.write(target, source.view(-1))


class Swap:
    """One rank's files, and the buffers through which their tensors are streamed."""

    def __init__(self, folder: str, size: int, bucket_length: int, buffer_count: int) -> None:
        """``size`` is the bytes expected, and ``bucket_length`` the most elements in a tensor that is streamed."""
        self._folder = folder
        self._files = [_SwapFile(folder, size + mmap.PAGESIZE)]
        buffer_bytes = STATE_BYTES * round_up(bucket_length, ALIGNMENT)
        self._buffers = [torch.empty(buffer_bytes, dtype=torch.uint8) for _ in range(buffer_count)]

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=dtype)
        size = round_up(count * dtype.itemsize, ALIGNMENT)
        if not self._files[-1].has_room(size):
            self._files.append(_SwapFile(self._folder, max(size, self._files[0].size // 4)))
        return self._files[-1].allocate(count, dtype).view(tuple(shape))

    def stream(self, buckets: Sequence[Bucket], written: Collection[int]) -> Iterator[Bucket]:
        """Yield each bucket in memory. Meanwhile later ones are read, and earlier ones' ``written`` members stored."""
        depth = len(self._buffers)
        reads: deque[Future[Bucket]] = deque()
        stores: list[Future[None]] = []
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            for bucket, buffer in zip(buckets, self._buffers, strict=False):
                reads.append(reader.submit(_read_bucket, bucket, buffer, after=None))
            for index, bucket in enumerate(buckets):
                in_memory = reads.popleft().result()
                yield in_memory
                stores.append(writer.submit(_store_bucket, bucket, in_memory, written))
                if index + depth < len(buckets):
                    buffer = self._buffers[index % depth]
                    reads.append(reader.submit(_read_bucket, buckets[index + depth], buffer, after=stores[-1]))
        for store in stores:
            store.result()


def _read_bucket(bucket: Bucket, buffer: Tensor, after: Future[None] | None) -> Bucket:
    """Read a bucket's swapped members into ``buffer``. ``after`` is the store of what the buffer held before."""
    if after:
        after.result()
    in_memory = list(bucket)
    for index, tensor in enumerate(bucket):
        file = _file_of(tensor)
        if tensor is None or file is None:
            continue
        memory = buffer[: tensor.nbytes].view(tensor.dtype)
        buffer = buffer[round_up(tensor.nbytes, ALIGNMENT) :]
        file.read(tensor, memory)
        in_memory[index] = memory
    return in_memory


def _store_bucket(bucket: Any, in_memory: Any, written: Collection[int]) -> None:
    for index in written:
        write(bucket[index], in_memory[index])
