"""safetensors files, a block at a time. The library itself holds a whole file in memory to write it, and maps it."""

from __future__ import annotations

import contextlib
import json
import math
import mmap
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotp.core.errors import UsageError, first_line

MAX_HEADER = 100 * 10**6  # the format's own limit
_MAPPED = 2**18  # bytes
TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class Entry(NamedTuple):
    """A tensor to write. ``make`` is called once, when its turn comes."""

    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@contextlib.contextmanager
def blaming(verb: str, path: Path) -> Iterator[None]:
    """Whatever the system, or a file that is not what it should be, makes go wrong becomes an error that names it."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {first_line(error)}"
        raise UsageError(f"cannot {verb} {path}: {cause}") from error


def raw(tensor: Tensor) -> Any:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def checksum(data: Any) -> str:
    return f"{zlib.crc32(data):08x}"


def write(path: Path, entries: Iterable[Entry], metadata: Mapping[str, str], checked: bool = False) -> bytes:
    """Write and flush a file, and return its header. With ``checked``, that holds each tensor's CRC-32."""
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # so that each is aligned
    table, offset, sums = {}, 0, []
    for entry in entries:
        if entry.dtype not in TYPE_NAMES:
            raise UsageError(f"cannot save {entry.name}: safetensors has no {entry.dtype}")
        span = [offset, offset := offset + entry.nbytes]
        table[entry.name] = {"dtype": TYPE_NAMES[entry.dtype], "shape": list(entry.shape), "data_offsets": span}

    def header(checksums: str) -> bytes:
        text = json.dumps({"__metadata__": {**metadata, **({"crc32": checksums} if checked else {})}} | table).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER:
            raise UsageError(
                f"cannot write {path}: its header is over {MAX_HEADER:,} bytes. Keep large data in tensors"
            )
        return len(text).to_bytes(8, "little") + text

    with blaming("write", path), path.open("wb") as file:
        file.write(header("0" * 8 * len(entries)))
        for entry in entries:
            data = raw(entry.make().to(entry.dtype))
            sums.append(checksum(data) if checked else "")
            file.write(data)
            del data
        file.seek(0)
        file.write(final := header("".join(sums)))
        file.flush()
        os.fsync(file.fileno())
    return final


def read_header(path: Path) -> bytes:
    with path.open("rb") as file:
        prefix = file.read(8)
        if (size := int.from_bytes(prefix, "little")) > min(MAX_HEADER, path.stat().st_size - 8):
            raise UsageError(f"{path} is cut short, or is not a safetensors file")
        return prefix + file.read(size)


def scratch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor that is mapped if it is large. On the heap it would leave a hole between those that stay."""
    size = math.prod(shape) * dtype.itemsize
    if size < _MAPPED:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tuple(shape))


def read(path: Path, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    with blaming("read", path), path.open("rb") as file:
        tensor = scratch(shape, dtype)
        file.seek(offset)
        if tensor.numel() and file.readinto(raw(tensor)) != tensor.nbytes:
            raise UsageError(f"{path} is cut short")
    return tensor


def replace(path: Path, text: str) -> None:
    """A small file that, whenever the machine stops, has its old or its new text."""
    draft = path.with_name(f".{path.name}.partial")
    with blaming("write", path):
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
        flush_folder(path.parent)


def flush_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
