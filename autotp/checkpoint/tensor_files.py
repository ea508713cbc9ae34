"""Write and read safetensors files, with only a few megabytes of them in memory at a time.

The safetensors library checks the files that others wrote. The bytes are moved here, because as of its version 0.8:

- ``save_file`` takes all of a file's tensors at once, contiguous and in host memory, and its metadata before them.
  We make one tensor at a time, and put each one's checksum into the header afterwards.
- ``safe_open`` maps the file, and every page that was read stays in the process's resident memory until it is closed.
  With ``backend="pread"``, each slice reads its whole tensor.
"""

from __future__ import annotations

import json
import math
import mmap
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import safetensors
import torch
from torch import Tensor

from autotp.core.errors import UsageError, first_line

from .files import blaming, can_rewrite

MAX_HEADER_BYTES = 100 * 10**6  # the format's own limit
_LENGTH_BYTES = 8  # a file starts with the length of the rest of its header
_ALIGNMENT = 8  # of the first tensor
_CHECKSUM_DIGITS = 8
_LEAST_MAPPED_BYTES = 2**18
TYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool,
    "U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8,
    "C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2,
}  # fmt: skip
_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}


class TensorToWrite(NamedTuple):
    """A tensor to write. ``make`` is called when its turn comes."""

    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    make: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Location(NamedTuple):
    """Where a tensor lies in a file."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    checksum: str  # empty in a file without checksums


def type_name(dtype: torch.dtype, tensor_name: str) -> str:
    if dtype not in _TYPE_NAMES:
        raise UsageError(f"cannot save {tensor_name}: safetensors has no {dtype}")
    return _TYPE_NAMES[dtype]


def bytes_of(tensor: Tensor) -> numpy.ndarray:
    """A tensor's elements as bytes. For a contiguous tensor in host memory, this is a view."""
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def checksum(data: numpy.ndarray) -> str:
    return f"{zlib.crc32(data.data):0{_CHECKSUM_DIGITS}x}"


def write(path: Path, entries: Iterable[TensorToWrite], metadata: Mapping[str, str], checked: bool = False) -> bytes:
    """Write and flush a file, and return its header. With ``checked``, that holds each tensor's CRC-32.

    Where the header cannot be written again at the end, each tensor is made twice, first for its checksum.
    """
    entries = sorted(entries, key=lambda entry: -entry.dtype.itemsize)  # so that each is aligned
    table = _table_of(entries)
    metadata = dict(metadata)
    rewrites = checked and can_rewrite(path.parent)
    if checked and not rewrites:
        metadata["crc32"] = "".join(checksum(bytes_of(entry.make().to(entry.dtype))) for entry in entries)
    if rewrites:
        metadata["crc32"] = "0" * _CHECKSUM_DIGITS * len(entries)  # keeps room for the real ones
    checksums = []
    with blaming("write", path), path.open("wb") as file:
        header = _encode_header(path, table, metadata)
        file.write(header)
        for entry in entries:
            data = bytes_of(entry.make().to(entry.dtype))
            if rewrites:
                checksums.append(checksum(data))
            file.write(data.data)
            del data  # before the next tensor is made
        if rewrites:
            header = _encode_header(path, table, metadata | {"crc32": "".join(checksums)})
            file.seek(0)
            file.write(header)
        file.flush()
        os.fsync(file.fileno())
    return header


def _table_of(entries: Sequence[TensorToWrite]) -> dict[str, Any]:
    table = {}
    offset = 0
    for entry in entries:
        table[entry.name] = {
            "dtype": type_name(entry.dtype, entry.name),
            "shape": list(entry.shape),
            "data_offsets": [offset, offset + entry.nbytes],
        }
        offset += entry.nbytes
    return table


def _encode_header(path: Path, table: dict[str, Any], metadata: Mapping[str, str]) -> bytes:
    text = json.dumps({"__metadata__": metadata} | table).encode()
    padding = -len(text) % _ALIGNMENT
    text += b" " * padding
    if len(text) > MAX_HEADER_BYTES:
        raise UsageError(
            f"cannot write {path}: its header is over {MAX_HEADER_BYTES:,} bytes. Keep large data in tensors"
        )
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def read_header(path: Path) -> bytes:
    """The header as it is in the file, with its length before it."""
    with path.open("rb") as file:
        prefix = file.read(_LENGTH_BYTES)
        length = int.from_bytes(prefix, "little")
        if length > min(MAX_HEADER_BYTES, path.stat().st_size - _LENGTH_BYTES):
            raise UsageError(f"{path} is cut short, or is not a safetensors file")
        return prefix + file.read(length)


def parse_header(header: bytes) -> tuple[dict[str, Location], dict[str, str]]:
    """Where each tensor lies, which the library does not tell, and the file's metadata."""
    table = json.loads(header[_LENGTH_BYTES:])
    metadata = table.pop("__metadata__", None) or {}
    checksums = metadata.get("crc32", "")
    locations = {}
    for number, (name, entry) in enumerate(table.items()):
        offset = len(header) + entry["data_offsets"][0]
        digits = checksums[number * _CHECKSUM_DIGITS : (number + 1) * _CHECKSUM_DIGITS]
        locations[name] = Location(offset, tuple(entry["shape"]), TYPES[entry["dtype"]], digits)
    return locations, metadata


def locate_tensors(path: Path) -> dict[str, Location]:
    """The tensors of a file that anyone may have written. The library checks that they fill it, and do not overlap."""
    header = read_header(path)
    try:
        with safetensors.safe_open(path, framework="numpy"):  # for torch, it would also map the file for writing
            pass
    except safetensors.SafetensorError as error:
        raise UsageError(f"{path} is cut short or damaged: {first_line(error)}") from error
    locations, _ = parse_header(header)
    return locations


def scratch(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor for brief use. A large one is mapped: on the heap it would leave a hole among those that stay."""
    size = math.prod(shape) * dtype.itemsize
    if size < _LEAST_MAPPED_BYTES:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=dtype).view(tuple(shape))


def read(path: Path, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Read consecutive elements, from ``offset`` bytes into the file."""
    with blaming("read", path), path.open("rb") as file:
        tensor = scratch(shape, dtype)
        file.seek(offset)
        if tensor.numel() and file.readinto(bytes_of(tensor).data) != tensor.nbytes:
            raise UsageError(f"{path} is cut short")
    return tensor
