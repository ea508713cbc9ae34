"""What each rank writes, and how the files of all ranks are read as one checkpoint."""

from __future__ import annotations

import functools
import hashlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor

from autotp.core.errors import UsageError
from autotp.core.layout import Layout
from autotp.core.mesh import Topology
from autotp.passes.spans import Spans
from autotp.zero.offload.swap import unmap_pages

from . import files, folder, values
from .boxes import BLOCK, Box, extract, owned_boxes
from .stored import Contents, Part, Stored


class RankFile:
    """Collects views of what a rank owns."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._entries: list[files.Entry] = []
        self._index: dict[str, Any] = {"tensors": {}, "blocks": {}, "values": {}}

    def add_tensor(self, name: str, local: Tensor, layout: Layout | None = None) -> str:
        """Without a layout, this rank writes the whole tensor."""
        whole = Box.whole(local.shape)
        boxes = owned_boxes(layout) if layout else ((b, b, span) for b, span in whole.cover(0, whole.numel, BLOCK))
        if local.dtype not in files.TYPE_NAMES:
            raise UsageError(f"cannot save {name}: safetensors has no {local.dtype}")
        if layout is None or self.rank == 0:
            self._index["tensors"][name] = [files.TYPE_NAMES[local.dtype], layout.shape if layout else whole.shape]
        for number, (owned, held, span) in enumerate(boxes):
            key = f"{name}#{number}"
            self._index["blocks"][key] = [_periods(axis) for axis in owned.axes]
            self._entries.append(
                files.Entry(key, owned.shape, local.dtype, functools.partial(_take, local, owned, held, span))
            )
        return name

    def add_value(self, key: str, value: Any) -> None:
        def store(tensor: Tensor) -> str:
            return self.add_tensor(f"values/{self.rank}/{len(self._index['tensors'])}", tensor)

        self._index["values"][key] = values.encode(value, key, store)

    def snapshot(self) -> None:
        """Copy everything, so that training can go on while it is written."""
        self._entries = [e._replace(make=e.make().to("cpu", copy=True).detach) for e in self._entries]

    def write(self, path: Path, name: str) -> folder.File:
        header = files.write(path / name, self._entries, {"autotp": json.dumps(self._index)}, checked=True)
        size = len(header) + sum(entry.nbytes for entry in self._entries)
        return folder.File(name=name, bytes=size, header_sha256=hashlib.sha256(header).hexdigest())


def _take(local: Tensor, owned: Box, held: Box, span: slice) -> Tensor:
    unmap_pages()
    return extract(local, owned, held, span)


def _periods(axis: Spans) -> list[list[int]]:
    """Spans as ``[start, stop, step, count]``, so that interleaved columns stay short."""
    found: list[list[int]] = []
    for start, stop in axis:
        last = found[-1] if found else None
        if last and last[1] - last[0] == stop - start and (last[3] == 1 or last[0] + last[2] * last[3] == start):
            last[2:] = (start - last[0]) // last[3], last[3] + 1
        else:
            found.append([start, stop, 0, 1])
    return found


def _read_block(path: Path, name: str, offset: int, box: Box, dtype: Any, expected: str) -> Tensor:
    block = files.read(path, offset, box.shape, dtype)
    if files.checksum(files.raw(block)) != expected:
        raise UsageError(f"{path} is damaged: {name} does not match its checksum")
    return block


def read(path: Path) -> Contents:
    manifest = folder.read_manifest(path)
    folder.require_files(path, manifest)
    tensors: dict[str, Stored] = {}
    parts: dict[str, list[Part]] = defaultdict(list)
    encoded = []
    for file in manifest.files:
        with files.blaming("read", where := path / file.name):
            header = files.read_header(where)
            if hashlib.sha256(header).hexdigest() != file.header_sha256:
                raise UsageError(f"{where} is damaged, or belongs to another save: its header does not match")
            table = json.loads(header[8:])
            metadata = table.pop("__metadata__")
            index = json.loads(metadata["autotp"])
            encoded.append(index["values"])
            tensors |= {
                k: Stored(tuple(size), files.TYPES[kind], parts[k]) for k, (kind, size) in index["tensors"].items()
            }
            for number, (key, entry) in enumerate(table.items()):
                name, crc = key.rpartition("#")[0], metadata["crc32"][8 * number : 8 * number + 8]
                box = _box(index["blocks"][key], file.bytes)
                place = len(header) + entry["data_offsets"][0], box, files.TYPES[entry["dtype"]]
                parts[name].append((box, functools.partial(_read_block, where, name, *place, crc)))
    for name, tensor in tensors.items():
        if sum(box.numel for box, _ in tensor.parts) != Box.whole(tensor.shape).numel:
            raise UsageError(f"{path} does not hold all of {name}: the ranks that saved it disagreed")

    def decoded(rank: int, key: str) -> Any:
        with files.blaming("read", path / manifest.files[rank].name):
            return values.decode(encoded[rank][key], lambda name: tensors[name].whole())

    def of_rank(topology: Topology) -> dict[str, Any]:
        """A tp group takes what the group in its place saved; on another mesh, what that group's first rank did."""
        same = (topology.tp, topology.dp) == (manifest.tp, manifest.dp)
        rank = topology.dp_rank % manifest.dp * manifest.tp + topology.tp_rank * same
        extra = decoded(rank if same and "extra" in encoded[rank] else 0, "extra")
        buffers = decoded(rank, "buffers") if same and "buffers" in encoded[rank] else {}
        return {"extra": extra, "rng": decoded(rank, "rng"), "buffers": buffers}

    shared = decoded(0, "shared")
    weights = {name: tensors[f"weights/{first}"] for name, first in shared.pop("weights").items()}
    optimizer = shared.pop("optimizer") or {"class": None, "groups": [], "state": {}, "elementwise": {}}
    for name, keys in optimizer["elementwise"].items():
        optimizer["state"][name] |= {key: tensors[f"state/{key}/{name}"] for key in keys}
    kind = f"autotp checkpoint, format {manifest.version}, saved at tp={manifest.tp} and dp={manifest.dp}"
    return Contents(
        kind, weights, optimizer["class"], optimizer["groups"], optimizer["state"], shared, of_rank, [*tensors.values()]
    )


def _box(axes: list[list[list[int]]], limit: int) -> Box:
    if sum(count for axis in axes for *_, count in axis) > limit:
        raise ValueError("a block has more segments than the file has bytes")
    return Box(
        tuple(Spans.of((a + k * step, b + k * step) for a, b, step, n in axis for k in range(n)) for axis in axes)
    )
