"""Tensors that live in files.

Each is a view of a shared mapping, so any code can read and write it. The hot paths use :meth:`Swap.stream`
instead, which goes through a fixed set of buffers and maps no page.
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

Run = Sequence[Tensor | None]  # flat tensors that are worked on together
_ALIGNMENT = 64
_RUN_BYTES = 16  # for each element: a master, two moments, and a gradient or a 16-bit gradient and weight
_files: weakref.WeakSet[_File] = weakref.WeakSet()


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _File:
    """It has no name, so nothing is left behind however the process ends. Its space is taken at once."""

    def __init__(self, folder: str, size: int) -> None:
        self.folder, self.size, self.used = folder, size, 0
        try:
            self.file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self.file.close)
            os.posix_fallocate(self.file.fileno(), 0, size)
            self.mapping = mmap.mmap(self.file.fileno(), size)
        except OSError as error:
            raise UsageError(f"cannot reserve {size:,} bytes for offload in {folder}: {error.strerror}") from error
        self.address = torch.frombuffer(self.mapping, dtype=torch.uint8).data_ptr()
        _files.add(self)

    def transfer(self, call: Callable[..., int], stored: Tensor, memory: Tensor) -> None:
        left, offset = memoryview(memory.view(torch.uint8).numpy()), stored.data_ptr() - self.address  # type: ignore[arg-type]
        try:
            while left:
                if not (done := call(self.file.fileno(), [left], offset)):
                    raise OSError(0, "the file was cut short")
                left, offset = left[done:], offset + done
        except OSError as error:
            raise UsageError(f"the offload file in {self.folder} failed: {error.strerror}") from error


def _file_of(tensor: Tensor | None) -> _File | None:
    address = tensor.data_ptr() if tensor is not None and tensor.is_cpu and tensor.numel() else 0
    return next((file for file in _files if 0 <= address - file.address < file.size), None)


def is_swapped(tensor: Tensor | None) -> bool:
    return _file_of(tensor) is not None


def unmap_pages() -> None:
    """Give back the memory that plain use of swapped tensors has taken. Their values stay."""
    for file in _files:
        file.mapping.madvise(mmap.MADV_DONTNEED)


class Swap:
    def __init__(self, folder: str, size: int, run: int, buffer_count: int) -> None:
        """``size`` is the bytes expected, and ``run`` the most elements in a tensor that is streamed."""
        self._folder, self._files = folder, [_File(folder, size + mmap.PAGESIZE)]
        self._buffers = [torch.empty(_RUN_BYTES * _padded(run), dtype=torch.uint8) for _ in range(buffer_count)]

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=dtype)
        size, file = _padded(count * dtype.itemsize), self._files[-1]
        if file.used + size > file.size:
            self._files.append(file := _File(self._folder, max(size, self._files[0].size // 4)))
        file.used += size
        return torch.frombuffer(file.mapping, dtype=dtype, count=count, offset=file.used - size).view(tuple(shape))

    @staticmethod
    def write(target: Tensor, source: Tensor) -> None:
        if file := _file_of(target):
            file.transfer(os.pwritev, target, source.view(-1))

    def stream(self, runs: Sequence[Run], written: Collection[int]) -> Iterator[Run]:
        """Each run, in memory. Meanwhile later runs are read, and the ``written`` members of earlier ones stored."""

        def fetch(run: Run, buffer: Tensor, stored: Future[None] | None) -> Run:
            if stored:
                stored.result()
            fetched = list(run)
            for index, tensor in enumerate(run):
                if tensor is not None and (file := _file_of(tensor)):
                    memory, buffer = buffer[: tensor.nbytes].view(tensor.dtype), buffer[_padded(tensor.nbytes) :]
                    fetched[index] = memory
                    file.transfer(os.preadv, tensor, memory)
            return fetched

        def store(run: Any, fetched: Any) -> None:
            for index in written:
                self.write(run[index], fetched[index])

        depth, stores = len(self._buffers), []
        with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
            reads = deque(reader.submit(fetch, *pair, None) for pair in zip(runs, self._buffers, strict=False))
            for index, run in enumerate(runs):
                fetched = reads.popleft().result()
                yield fetched
                stores.append(writer.submit(store, run, fetched))
                if index + depth < len(runs):
                    reads.append(reader.submit(fetch, runs[index + depth], self._buffers[index % depth], stores[-1]))
        for stored in stores:
            stored.result()
