"""What each rank writes, and how the files of all ranks are read as one checkpoint. docs/checkpoints.md has the format.

``torch.distributed.checkpoint`` does not serve: its shards are single rectangles, while a piece of a fused weight has
gaps and a shard may end inside a row, and it reads its metadata with ``pickle``, which runs code.
"""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from autotp.core import values
from autotp.core.errors import UsageError
from autotp.core.layout import Layout
from autotp.core.mesh import Mesh, Topology
from autotp.passes.spans import Spans
from autotp.passes.torch_internals import pytree
from autotp.zero.offload.swap import unmap_pages

from . import files, folder, tensor_files
from .boxes import Box, OwnedBox, boxes_of_whole, owned_boxes
from .holders import SavedLayout, ranks_with
from .stored import Contents, Part, Stored


class RankFile:
    """The file that one rank will write. Until then it holds only views of what the rank owns."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self._entries: list[tensor_files.TensorToWrite] = []
        self._index: dict[str, Any] = {"tensors": {}, "blocks": {}, "values": {}}  # the format calls a box a block

    def add_tensor(self, name: str, local: Tensor, layout: Layout | None = None) -> None:
        """Add this rank's share of a tensor. Without a layout, this rank writes the whole of it."""
        type_name = tensor_files.type_name(local.dtype, name)
        if layout is None or self.rank == 0:
            self._index["tensors"][name] = [type_name, layout.shape if layout else tuple(local.shape)]
        if layout and self.rank == 0:
            self._index.setdefault("layouts", {})[name] = SavedLayout.of(layout)
            if layout.holders[0]:
                self._index.setdefault("pp_ranks", {})[name] = layout.holders[0]
        boxes = owned_boxes(layout) if layout else boxes_of_whole(local.shape)
        for number, owned in enumerate(boxes):
            key = f"{name}#{number}"
            self._index["blocks"][key] = encode_box(owned.box)
            extract = functools.partial(_extract, local, owned)
            self._entries.append(tensor_files.TensorToWrite(key, owned.box.shape, local.dtype, extract))

    def add_value(self, key: str, value: Any) -> None:
        """Add plain Python data, which may hold tensors."""
        self._index["values"][key] = self.encode(key, value)

    def encode(self, key: str, value: Any) -> Any:
        """Add the tensors in plain Python data, and return it as JSON that names them."""

        def store(tensor: Tensor) -> str:
            name = f"values/{self.rank}/{len(self._index['tensors'])}"
            self.add_tensor(name, tensor)
            return name

        return values.encode(value, key, store)

    def snapshot(self) -> None:
        """Copy everything to host memory, so that training can go on while it is written."""
        for number, entry in enumerate(self._entries):
            copy = entry.make().to("cpu", copy=True)
            self._entries[number] = entry._replace(make=copy.detach)

    def write(self, checkpoint: Path, name: str) -> folder.ListedFile:
        metadata = {"autotp": json.dumps(self._index)}
        header = tensor_files.write(checkpoint / name, self._entries, metadata, checked=True)
        size = len(header) + sum(entry.nbytes for entry in self._entries)
        return folder.ListedFile(name=name, bytes=size, header_sha256=hashlib.sha256(header).hexdigest())


def _extract(local: Tensor, owned: OwnedBox) -> Tensor:
    unmap_pages()  # of the box before, if it was offloaded to a file
    return owned.extract(local)


class _Series(NamedTuple):
    """Evenly spaced spans of one length, so that interleaved columns stay short in the header."""

    start: int  # of the first span
    stop: int
    step: int
    spans: int

    def extended(self, start: int, stop: int) -> _Series | None:
        """This series with one more span, if that span continues it."""
        step = start - self.start if self.spans == 1 else self.step
        if (start, stop) != (self.start + step * self.spans, self.stop + step * self.spans):
            return None
        return _Series(self.start, self.stop, step, self.spans + 1)


def encode_box(box: Box) -> list[list[_Series]]:
    return [_encode_spans(spans) for spans in box.indices]


def _encode_spans(spans: Spans) -> list[_Series]:
    encoded: list[_Series] = []
    for start, stop in spans:
        longer = encoded[-1].extended(start, stop) if encoded else None
        if longer:
            encoded[-1] = longer
        else:
            encoded.append(_Series(start, stop, 0, 1))
    return encoded


def decode_box(encoded: list[Any], max_spans: int) -> Box:
    """``max_spans`` keeps a few bytes of a bad file from asking for all of the memory."""
    indices = []
    total = 0
    for dimension in encoded:
        spans = []
        for start, stop, step, count in dimension:
            total += count
            if total > max_spans:
                raise ValueError("a block has more segments than the file has bytes")
            spans += [(start + number * step, stop + number * step) for number in range(count)]
        indices.append(Spans.of(spans))
    return Box(tuple(indices))


@dataclass
class _Header:
    index: dict[str, Any]
    parts: dict[str, list[Part]]  # by tensor


class _Reader:
    """A file is opened only once something in it is asked for. Each rank of a mesh checks a share of all files."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = folder.read_manifest(path)
        self._headers: dict[int, _Header] = {}
        self._tensors: dict[str, Stored] = {}
        self._ranks = range(len(self.manifest.files))
        self._ranks_a_stage = len(self._ranks) // self.manifest.pp

    def check_files(self, mesh: Mesh | None) -> None:
        for rank in self._ranks[mesh.rank :: mesh.size] if mesh else self._ranks:
            self._header(rank)

    def _header(self, rank: int) -> _Header:
        if rank not in self._headers:
            file = self.manifest.files[rank]
            folder.require_files(self.path, [file])
            with files.blaming("read", self.path / file.name):
                self._headers[rank] = _read_header(self.path / file.name, file)
        return self._headers[rank]

    def tensor(self, name: str) -> Stored:
        if name not in self._tensors:
            of_one_rank = re.fullmatch(r"values/(\d+)/\d+", name)
            rank = int(of_one_rank[1]) if of_one_rank else 0
            type_name, shape = self._header(rank).index["tensors"][name]
            find_parts = functools.partial(self._parts, name, tuple(shape), rank if of_one_rank else None)
            self._tensors[name] = Stored(tuple(shape), tensor_files.TYPES[type_name], (), find_parts=find_parts)
        return self._tensors[name]

    def all_tensors(self) -> list[Stored]:
        return [self.tensor(name) for rank in self._ranks for name in self._header(rank).index["tensors"]]

    def _parts(self, name: str, shape: tuple[int, ...], writer: int | None, boxes: Sequence[Box]) -> list[Part]:
        """Without the tensor's layout, which the first files of this format lack, any rank may have a part."""
        ranks: Iterable[int] = self._ranks if writer is None else [writer]
        if saved := self._header(0).index.get("layouts", {}).get(name):
            how = shape, SavedLayout(*saved), self.manifest.tp, self._ranks_a_stage
            first = self._header(0).index.get("pp_ranks", {}).get(name, 0) * self._ranks_a_stage
            with files.blaming("read", self.path):
                ranks = sorted({first + rank for box in boxes for rank in ranks_with(box, *how)})
        parts = [part for rank in ranks for part in self._header(rank).parts.get(name, ())]
        if sum((part & box).numel for part, _ in parts for box in boxes) != sum(box.numel for box in boxes):
            raise UsageError(f"{self.path} does not hold all of {name}: the ranks that saved it disagreed")
        return parts

    def value(self, rank: int, key: str) -> Any:
        with files.blaming("read", self.path / self.manifest.files[rank].name):
            return values.decode(self._header(rank).index["values"][key], lambda name: self.tensor(name).whole())

    def shared_values(self) -> dict[str, Any]:
        """What rank 0 wrote for all. Tensors in the optimizer's state are left unread, since a rank needs only some."""

        def find(name: str) -> Any:
            return self.tensor(name) if self.tensor(name).shape else self.tensor(name).whole()

        def read(value: Any) -> Any:
            return pytree.tree_map_only(Stored, Stored.whole, value)

        with files.blaming("read", self.path / self.manifest.files[0].name):
            encoded = self._header(0).index["values"]["shared"]
            shared = values.decode(encoded, lambda name: self.tensor(name).whole(), find)
        state = shared["optimizer"].pop("state") if shared["optimizer"] else None
        shared = read(shared)
        if shared["optimizer"]:
            shared["optimizer"]["state"] = state
        return shared

    def values_of_rank(self, topology: Topology) -> dict[str, Any]:
        """What may differ between ranks. On another mesh, ``extra`` and the buffers are rank 0's.

        There, a tp group takes the random state of the first rank of the group that was in its place.
        """
        saved = self.manifest
        is_same_mesh = all(getattr(topology, axis) == getattr(saved, axis) for axis in ("tp", "cp", "dp", "pp"))
        rank = topology.dp_rank % saved.dp * saved.cp * saved.tp
        if is_same_mesh:
            rank += topology.pp_rank * self._ranks_a_stage + topology.cp_rank * topology.tp + topology.tp_rank
        own = self._header(rank).index["values"] if is_same_mesh else {}
        return {
            "extra": self.value(rank if "extra" in own else 0, "extra"),
            "buffers": self.value(rank, "buffers") if "buffers" in own else {},
            "rng": self.value(rank, "rng"),
        }


def _read_header(path: Path, file: folder.ListedFile) -> _Header:
    header = tensor_files.read_header(path)
    if hashlib.sha256(header).hexdigest() != file.header_sha256:
        raise UsageError(f"{path} is damaged, or belongs to another save: its header does not match")
    locations, metadata = tensor_files.parse_header(header)
    index = json.loads(metadata["autotp"])
    parts: dict[str, list[Part]] = defaultdict(list)
    for key, location in locations.items():
        name = key.rpartition("#")[0]
        box = decode_box(index["blocks"][key], max_spans=file.bytes)
        parts[name].append((box, _BoxInFile(path, name, location, box).read))
    return _Header(index, parts)


@dataclass
class _BoxInFile:
    path: Path
    name: str
    location: tensor_files.Location
    box: Box
    is_verified: bool = False  # loading reads each box twice

    def read(self) -> Tensor:
        tensor = tensor_files.read(self.path, self.location.offset, self.box.shape, self.location.dtype)
        if not self.is_verified and tensor_files.checksum(tensor_files.bytes_of(tensor)) != self.location.checksum:
            raise UsageError(f"{self.path} is damaged: {self.name} does not match its checksum")
        self.is_verified = True
        return tensor


def read(path: Path, mesh: Mesh | None = None, checks_all: bool = True) -> Contents:
    """Open one of autotp's checkpoints."""
    reader = _Reader(path)
    if checks_all:
        reader.check_files(mesh)
    manifest = reader.manifest
    shared = reader.shared_values()
    first_names = shared.pop("weights")
    optimizer = shared.pop("optimizer")
    others = "".join(f", {axis}={size}" for axis, size in (("cp", manifest.cp), ("pp", manifest.pp)) if size > 1)
    contents = Contents(
        kind=f"autotp checkpoint, format {manifest.version}, saved at tp={manifest.tp}{others} and dp={manifest.dp}",
        weights={name: reader.tensor(f"weights/{first}") for name, first in first_names.items()},
        values=shared,
        of_rank=reader.values_of_rank,
        all_tensors=reader.all_tensors,
        path=path,
    )
    if optimizer:
        contents.optimizer = optimizer["class"]
        contents.groups = optimizer["groups"]
        contents.state = optimizer["state"]
        contents.common_state = optimizer.get("common", {})
        for name, keys in optimizer["elementwise"].items():
            contents.state[name] |= {key: reader.tensor(f"state/{key}/{name}") for key in keys}
    return contents
