"""Stop a tp group whose ranks got different batches, before any update and without waiting for the device.

Shapes, and the checksums of tensors in host memory, ride on the exchange that each forward makes anyway. The
checksums of tensors on a GPU are compared there. A difference vetoes every update from then on, and is raised once
the host has it, two forwards or one optimizer step later.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy
import torch
from torch import Tensor

from autotp.passes.torch_internals import all_gather_flat, has_own_memory

from .errors import UsageError
from .mesh import Mesh
from .readback import Readback

_ROW = 512  # words that are summed with a factor each. The rows' sums get factors too
_IN_FLIGHT = 2  # forwards whose comparison the host has not read
_MAX_DEPTH = 8  # to which a batch is searched for tensors
_WITHOUT_BATCHES = (int, float, str, bytes, range, type, types.NoneType, types.ModuleType, torch.optim.Optimizer)
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def different_batches(how: str | None, drew_alike: bool | None = None) -> UsageError:
    """``drew_alike`` is whether torch's generators were in the same state on all of them, if that is known."""
    rows = "They must get the same rows, and so must those of a cp group or a pipeline, as autotp.sampler gives them"
    causes = {
        None: rows,
        True: f"torch's generators agree, so the cause is the data. {rows}",
        False: (
            "Their random state differs, so noise, masks and shuffles do. Give them one seed, and let what one rank "
            f"does alone run under torch.random.fork_rng(). {rows}"
        ),
    }
    return UsageError(f"the ranks of a tp group got different batches: {how}. {causes[drew_alike]}")


@dataclass
class Batch:
    """The tensors among a forward's arguments, by name."""

    description: dict[str, str] = field(default_factory=dict)  # all that the host knows of them
    on_device: dict[str, Tensor] = field(default_factory=dict)

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: Mapping[str, Any], cache: object = None) -> Batch:
        """``cache`` is an argument that holds the model's own results, and is left out."""
        batch = Batch()
        if os.environ.get("AUTOTP_CHECK_BATCHES") == "0":
            return batch
        arguments = {f"argument {number}": value for number, value in enumerate(args)} | dict(sorted(kwargs.items()))
        for name, value in arguments.items():
            for number, x in enumerate(_tensors_in(value, {id(cache)})):
                batch._add(f"{name}[{number}]" if number else name, x)
        return batch

    def _add(self, name: str, x: Tensor) -> None:
        if is_on_host(x):
            self.description[name] = _describe(x.shape, int(checksum(x).numpy()))
        else:
            self.description[name] = f"{tuple(x.shape)} on a GPU"
            self.on_device[name] = x


def _tensors_in(value: Any, seen: set[int], depth: int = 0) -> Iterator[Tensor]:
    """The tensors and arrays in a value: in its items, and in the attributes of a dataclass or another object."""
    if isinstance(value, Tensor):
        if has_own_memory(value) and value.layout == torch.strided and not (value.is_meta or value.is_nested):
            yield value if type(value) is Tensor else value.as_subclass(Tensor)
    elif isinstance(value, numpy.ndarray) and not value.dtype.hasobject:
        yield torch.from_numpy(numpy.frombuffer(value.tobytes(), numpy.uint8).copy())
    elif id(value) not in seen and depth < _MAX_DEPTH and not isinstance(value, _WITHOUT_BATCHES):
        seen.add(id(value))
        for member in _members(value):
            yield from _tensors_in(member, seen, depth + 1)


def _members(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.values()
    if isinstance(value, (Sequence, numpy.ndarray)):
        return value
    if dataclasses.is_dataclass(value):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    return [] if callable(value) else getattr(value, "__dict__", {}).values()


def is_on_host(x: Tensor) -> bool:
    return x.is_cpu


def _describe(shape: torch.Size, total: int) -> str:
    return f"{tuple(shape)} with checksum {(total ^ total >> 32) & 0xFFFFFFFF:08x}"


def checksum(x: Tensor) -> Tensor:
    """One integer that depends on every bit and on its place. Integer sums are the same in any order."""
    flat = x.detach().resolve_conj().resolve_neg().reshape(-1)
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    words = flat.view(_WORDS.get(x.element_size(), torch.int32))
    while True:
        padding = -len(words) % _ROW if len(words) else _ROW
        rows = torch.nn.functional.pad(words, (0, padding)).view(-1, _ROW)
        words = (rows * _factors(x.device, words.dtype == torch.int64)).sum(1)
        if len(words) == 1:
            return words[0]


@functools.cache
def _factors(device: torch.device, of_sums: bool) -> Tensor:
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(int(of_sums))
        return (torch.randint(2**62, (_ROW,), generator=generator, device="cpu") | 1).to(device)


@dataclass
class _Comparison:
    shapes: dict[str, torch.Size]
    checksums: Readback  # a row for each rank
    drew_alike: bool | None


class BatchCheck:
    """Every rank of a tp group reads a comparison at the same call, so all of them raise together."""

    def __init__(self, mesh: Mesh) -> None:
        self.mesh = mesh
        self._unread: deque[_Comparison] = deque()
        self._differed: Tensor | None = None  # on the device: whether any comparison so far found a difference
        self._last_veto: Readback | None = None

    def compare(self, batch: Batch, drew_alike: bool | None = None) -> None:
        """In a forward, once the ranks are known to have the same shapes."""
        if not batch.on_device:
            return
        is_first = self._differed is None
        self._read(keep=_IN_FLIGHT - 1)
        with torch.inference_mode(False):
            mine = torch.stack([checksum(x) for x in batch.on_device.values()])
            everyone = mine.new_empty(self.mesh.same_batch.size, len(mine))
            all_gather_flat(everyone.view(-1), mine, self.mesh.same_batch.group)
            differs = (everyone != mine).any()
            self._differed = differs if self._differed is None else self._differed | differs
        shapes = {name: x.shape for name, x in batch.on_device.items()}
        self._unread.append(_Comparison(shapes, Readback(everyone), drew_alike))
        if is_first:  # a wrong sampler shows here, where the traceback points at the call
            self._read(keep=0)

    def veto(self, device: torch.device) -> Tensor | None:
        """Before an update, on every rank: a flag on the device, the same everywhere, that forbids it.

        ``None`` if everything was compared on the host. A caller that reads the flag and finds it set calls
        ``stop``. Otherwise the next call of this raises.
        """
        if self._last_veto and self._last_veto.read():
            self.stop()
        veto = self._differed
        if self.mesh.same_batch.size > 1 and self.mesh["dp"].size > 1 and (veto is not None or device.type != "cpu"):
            veto = torch.zeros((), dtype=torch.int32, device=device) if veto is None else veto.int()
            veto = self.mesh["dp"].max_over_ranks(veto).bool()  # the gradients hold every group's batch
        self._last_veto = None if veto is None else Readback(veto)
        return veto

    def finish(self) -> None:
        """Wait for every comparison that is still on its way."""
        self._read(keep=0)

    def stop(self) -> NoReturn:
        self.finish()
        self._forget()
        raise different_batches("those of another dp rank did")

    def _read(self, keep: int) -> None:
        while len(self._unread) > keep:
            comparison = self._unread.popleft()
            if how := self._difference(comparison.shapes, comparison.checksums.read()):
                self._forget()
                raise different_batches(how, comparison.drew_alike)

    def _difference(self, shapes: Mapping[str, torch.Size], rows: list[list[int]]) -> str | None:
        if rows.count(rows[0]) == len(rows):
            return None
        ranks = self.mesh.lines("pp", "cp", "tp")[self.mesh["dp"].rank].tolist()
        other = next(index for index, row in enumerate(rows) if row != rows[0])
        pairs = zip(shapes, rows[0], rows[other], strict=True)
        name, *totals = next(pair for pair in pairs if pair[1] != pair[2])
        ours, theirs = (_describe(shapes[name], total) for total in totals)
        return f"{name} is {ours} on rank {ranks[0]} and {theirs} on rank {ranks[other]}"

    def _forget(self) -> None:
        """The error has been raised, and a script that catches it may go on."""
        self._unread.clear()
        self._differed = self._last_veto = None
