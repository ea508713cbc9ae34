"""A parameter, and the copy of it that forward computes with."""

from __future__ import annotations

import contextlib
import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from autotp.core.layout import Layout
from autotp.core.mesh import Mesh
from autotp.passes import torch_internals as internals
from autotp.passes.placement import WHOLE
from autotp.passes.zero import buckets

from .offload.host import Host

_DATA: Any = Tensor.data
_ALONE = Mesh.seen_by(0)


@internals.allow_foreach
class Master(nn.Parameter):
    """A parameter that notes each use of ``.data``, through which a write would not show in the version counter."""

    touched = False

    @property
    def data(self) -> Tensor:
        self.touched = True
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        self.touched = True
        keep = vars(self).get("_autotp_keep")  # ``model.cuda()`` leaves an offloaded parameter on the host
        _DATA.__set__(self, keep(value) if keep else value)


Master.__name__ = "Parameter"  # as transformers and others print and match it


class _Freshness(enum.Enum):
    """What optimizers have done to a weight since forward last read it."""

    RENEWED = enum.auto()  # nothing
    STEPPED = enum.auto()  # one has updated the parameter
    STEPPED_AND_CAST = enum.auto()  # its kernel has also written the new shard into ``cast_target``


class Weight:
    """A parameter with its compute copy. Others read its attributes, and change them only through its methods."""

    host: Host | None = None  # where the parameter lives, if it is offloaded

    def __init__(self, parameter: nn.Parameter, layout: Layout, dtype: torch.dtype | None) -> None:
        """``dtype`` is the compute type, or ``None`` for the parameter's own."""
        self.parameter: Any = parameter
        self.is_elsewhere = layout.is_elsewhere  # on another stage. Here it is an empty weight that no rank shares
        if self.is_elsewhere:
            layout = Layout(layout.name, layout.local_shape, WHOLE, _ALONE)
        self.layout = layout.for_zero
        self.numel = math.prod(self.layout.piece_shape)
        # What buckets are planned by. It is the same on all ranks of dp, even where their numbers of experts differ.
        self.size = math.prod(layout.piece_shape) * self.layout.shards // layout.shards
        self.persistent = True
        self.is_optional = False  # at stage 3: persistent, so that some dp ranks may use it while others do not
        self.copy: Tensor | None = None  # this rank's whole tp piece, or ``None`` while it is released
        self.scale: Tensor | None = None  # of one element, if training gathers the weight as float8
        self.writes = 0  # how often the parameter was found written other than by an optimizer
        self._compute_dtype = dtype
        self._state = _Freshness.STEPPED
        self._version = -1  # of the parameter, when it was last read
        if dtype and not parameter.requires_grad:
            parameter.data = parameter.data.to(dtype)
        self.promote()
        if type(parameter) is nn.Parameter:
            parameter.__class__ = Master

    @property
    def dtype(self) -> torch.dtype:
        """The type of the compute copy."""
        return self._compute_dtype or self.parameter.dtype

    @property
    def device(self) -> torch.device:
        """Where forward runs."""
        return self.parameter.device

    @property
    def computes_with_parameter(self) -> bool:
        """Whether the compute copy is the parameter's own data: neither gathered nor cast."""
        return self.layout.shards == 1 and self.parameter.dtype == self.dtype

    def promote(self) -> None:
        """Give the weight its float32 master when it first trains."""
        if self._compute_dtype and self.parameter.requires_grad and self.parameter.dtype != torch.float32:
            self.parameter.data = self.parameter.data.float()

    def keep_gradient(self, grad: Tensor) -> None:
        """Make ``grad`` the parameter's first gradient."""
        self.parameter.grad = grad

    # Whether the copy is up to date

    @property
    def was_written(self) -> bool:
        """Whether the parameter may have been written, in place or through ``.data``, since it was last read."""
        return getattr(self.parameter, "touched", True) or internals.version_of(self.parameter) != self._version

    @property
    def was_stepped(self) -> bool:
        return self._state is not _Freshness.RENEWED

    @property
    def is_stale(self) -> bool:
        return self._state is not _Freshness.RENEWED or self.was_written

    @property
    def is_cast(self) -> bool:
        """Whether an optimizer has left the parameter's present values in ``cast_target``."""
        return self._state is _Freshness.STEPPED_AND_CAST and not self.was_written

    def note_step(self) -> None:
        self._state = _Freshness.STEPPED

    def note_step_with_cast(self) -> None:
        self._mark_read()
        self._state = _Freshness.STEPPED_AND_CAST

    def note_renewal(self) -> None:
        if self.was_written:
            self.writes += 1
        self._mark_read()
        self._state = _Freshness.RENEWED

    def _mark_read(self) -> None:
        self.parameter.touched = False
        self._version = internals.version_of(self.parameter)

    # Making the copy

    def release_between_uses(self) -> None:
        self.persistent = False

    def travel_rounded(self, scale: Tensor | None) -> None:
        """``None`` has it travel with all its bits again. So does a persistent copy, which every forward shares."""
        self.scale = None if self.persistent else scale

    def take_copy(self, copy: Tensor) -> None:
        self.copy = copy

    def settle(self) -> None:
        """Make the copy of a persistent weight now, since the shard moves into it."""
        if self.persistent and self.layout.shards > 1 and not self.host:
            self.take_copy(self.destination())

    def drop_copy(self) -> None:
        self.copy = None

    def prepare(self) -> None:
        """Make ``source`` ready after a change. Only an offloaded weight has anything to do."""

    def cast_target(self) -> Tensor | None:
        """Where an optimizer may write the new shard in the compute type, which saves the next forward a pass.

        A shard that is gathered needs none: it is cast as it is packed.
        """
        if self.copy is None or self.layout.shards > 1 or self.copy.dtype == self.parameter.dtype:
            return None
        return self.copy if self.parameter.is_contiguous() else None

    def source(self) -> Tensor:
        """This rank's shard, to be sent or cast."""
        if self.copy is not None and self.is_cast:
            return self.copy
        return self.parameter

    def destination(self) -> Tensor:
        """Where to gather or cast to."""
        if not self.persistent:
            return self._new_copy()
        if self.computes_with_parameter:
            return self.parameter.detach()
        copy = self.copy
        if copy is None or copy.device != self.parameter.device or copy.dtype != self.dtype or self._has_left(copy):
            copy = self._new_copy()
        if self.parameter.dtype == self.dtype:
            self._move_parameter_into(copy)
        return copy

    def _move_parameter_into(self, copy: Tensor) -> None:
        """A persistent copy of the parameter's own type holds the parameter, so that the shard is kept only once."""
        if not self._lies_in(copy):
            _DATA.__set__(self.parameter, self.layout.shard_of(copy).copy_(self.parameter.detach()))

    def _lies_in(self, copy: Tensor) -> bool:
        address = copy.data_ptr() + self.layout.span().start * copy.itemsize
        return self.parameter.data_ptr() == address or not self.parameter.numel()

    def _has_left(self, copy: Tensor) -> bool:
        """Whether the parameter was given other data. The script may still hold the old, which is part of the copy."""
        return self.parameter.dtype == self.dtype and not self._lies_in(copy)

    def _new_copy(self) -> Tensor:
        """An empty compute copy. It has room behind it, as if all shards were as long as the first."""
        room = self.layout.shards * self.layout.stride
        shape = self.layout.piece_shape
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
            if room == self.numel:
                return torch.empty(shape, dtype=self.dtype, device=self.device)
            return torch.empty(room, dtype=self.dtype, device=self.device).resize_(shape)


Unit = tuple[Weight, ...]  # the weights of one region


def size_of(weight: Weight) -> int:
    return weight.size


def in_buckets(weights: Sequence[Weight], limit: float) -> list[list[Weight]]:
    """Buckets in the order of the weights. Experts travel between other ranks than the rest, so they go apart."""
    by_mesh: dict[object, list[Weight]] = {}
    for weight in weights:
        by_mesh.setdefault(weight.layout.mesh, []).append(weight)
    found = [bucket for members in by_mesh.values() for bucket in buckets(members, size_of, limit)]
    if len(by_mesh) > 1:
        position = {weight: index for index, weight in enumerate(weights)}
        found.sort(key=lambda bucket: position[bucket[0]])
    return found


def any_sharded(weights: Sequence[Weight]) -> bool:
    return any(weight.layout.shards > 1 for weight in weights)


def any_released(weights: Sequence[Weight]) -> bool:
    return not all(weight.persistent for weight in weights)


def bucket_limit(setting: float | None, units: Sequence[Unit]) -> float:
    """The most elements in a bucket: the user's setting, or else the size of the largest unit."""
    if setting is not None:
        return setting
    return max((sum(map(size_of, unit)) for unit in units), default=0)
