"""Which elements of a parameter a rank holds.

tp cuts the whole tensor into *pieces*. From ZeRO stage 1 on, dp cuts each piece into *shards*: spans of its
flattened elements. Where there are no shards, a rank's shard is its piece. Under pp, the shard is empty on the ranks
of the stages that do not use the parameter.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from autotp.passes.extents import divide_rounding_up
from autotp.passes.placement import WHOLE, Placement, deal, owners, place
from autotp.passes.redistribute import redistribute

from .mesh import Axis, Mesh

_ATTRIBUTE = "_autotp_layout"
SHARD, FACE = "_autotp_shard", "_autotp_face"
_UNEVEN_ROWS = 16  # with this many rows a rank, one more or less hardly matters


@dataclass(frozen=True)
class Layout:
    """What this rank holds of a parameter, and likewise of its gradient and its optimizer state."""

    name: str
    shape: tuple[int, ...]
    placement: Placement
    mesh: Mesh
    shards: int = 1
    is_vocabulary: bool = False
    is_optional: bool = False  # only some batches reach it, such as those with an image
    stages: tuple[int, ...] = ()  # of a pipeline, that use it. Stage ``s`` runs on pp rank ``s % pp``. Empty: all

    def attach(self, parameter: Tensor) -> None:
        setattr(parameter, _ATTRIBUTE, self)

    @staticmethod
    def detach(parameter: Tensor) -> None:
        vars(parameter).pop(_ATTRIBUTE, None)

    @functools.cached_property
    def holders(self) -> tuple[int, ...]:
        """The pp ranks that hold it."""
        pp = self.mesh["pp"].size
        return tuple(sorted({stage % pp for stage in self.stages} or range(pp)))

    @functools.cached_property
    def is_elsewhere(self) -> bool:
        return self.mesh["pp"].rank not in self.holders

    @functools.cached_property
    def is_split(self) -> bool:
        return self.placement.cut is not None or self.shards > 1 or len(self.holders) < self.mesh["pp"].size

    @property
    def is_replica(self) -> bool:
        """Whether another rank of dp, cp or pp answers for this shard."""
        layout = self.for_zero
        return layout.mesh.dp_cp.rank >= layout.shards or self.mesh["pp"].rank != self.holders[0]

    @property
    def for_zero(self) -> Layout:
        """The layout of what ZeRO gathers and reduces."""
        return self

    def matches(self, other: Layout) -> bool:
        """Whether each rank holds the same elements under both layouts."""
        return self is other or self._division == other._division

    @functools.cached_property
    def _division(self) -> tuple[object, ...]:
        return self.shape, self.placement, self.shards, (self.mesh.sizes, self.holders) if self.is_split else None

    def indices(self, device: torch.device) -> Tensor:
        """Where this rank's piece lies in the dimension that is cut."""
        return _indices(self.placement, self.shape, self.mesh["tp"].rank, device)

    @functools.cached_property
    def piece_shape(self) -> tuple[int, ...]:
        return tuple(self.placement.local_shape(self.shape, self.mesh["tp"].rank))

    @functools.cached_property
    def _row(self) -> tuple[int, ...]:
        """A shard is whole rows where that is balanced. Either way it keeps the number of dimensions."""
        rows, *rest = self.piece_shape or (1,)
        balanced = rows % self.shards == 0 or rows >= _UNEVEN_ROWS * self.shards
        return tuple(rest) if balanced and all(rest) else (1,) * len(rest)

    @functools.cached_property
    def stride(self) -> int:
        """The elements of the longest shard."""
        row = math.prod(self._row)
        rows = math.prod(self.piece_shape) // row
        return math.ceil(rows / self.shards) * row

    def span(self, dp_rank: int | None = None) -> slice:
        """Where a shard lies in the flattened piece."""
        index = (self.mesh.dp_cp.rank if dp_rank is None else dp_rank) % self.shards
        elements = 0 if self.is_elsewhere else math.prod(self.piece_shape)
        return slice(min(index * self.stride, elements), min((index + 1) * self.stride, elements))

    @functools.cached_property
    def shards_are_rows(self) -> bool:
        """Whether a shard is a span of the piece's first dimension."""
        return bool(self.piece_shape) and self._row == self.piece_shape[1:]

    @functools.cached_property
    def strides(self) -> tuple[int, ...]:
        """Those of the contiguous whole."""
        return torch.empty(self.shape, device="meta").stride()

    @functools.cached_property
    def local_strides(self) -> tuple[int, ...]:
        """Those of a contiguous shard."""
        return tuple(math.prod(self.local_shape[dim + 1 :]) for dim in range(len(self.local_shape)))

    @functools.cached_property
    def local_shape(self) -> tuple[int, ...]:
        if self.shards == 1 and not self.is_elsewhere:
            return self.piece_shape
        span = self.span()
        return ((span.stop - span.start) // math.prod(self._row), *self._row)

    def shard_of(self, piece: Tensor) -> Tensor:
        if self.shards == 1 and not self.is_elsewhere:
            return piece
        return piece.reshape(-1)[self.span()].view(self.local_shape)

    def local_of(self, whole: Tensor) -> Tensor:
        return self.shard_of(redistribute(whole, WHOLE, self.placement, self.mesh["tp"].for_passes))

    def whole_from(self, local: Tensor) -> Tensor:
        """Gather the whole tensor from the shards. Every rank must call this."""
        mesh = self.mesh.on_host() if local.is_cpu else self.mesh
        return redistribute(self.piece_from(local), self.placement, WHOLE, mesh["tp"].for_passes)

    def piece_from(self, local: Tensor) -> Tensor:
        """Gather this rank's piece from the shards."""
        pp = self.mesh["pp"]
        if len(self.holders) == pp.size:
            return self._piece_in_stage(local)
        piece = local.new_empty(self.piece_shape) if self.is_elsewhere else self._piece_in_stage(local)
        sent = piece.detach().clone(memory_format=torch.contiguous_format) if pp.rank in self.holders[1:] else piece
        dist.broadcast(sent.contiguous(), group=pp.group_for(local), group_src=self.holders[0])
        return piece

    def _piece_in_stage(self, local: Tensor) -> Tensor:
        if self.shards == 1:
            return local
        padded = _gather_padded(local, self.stride, self.mesh.sharding)
        return padded.view(-1)[: math.prod(self.piece_shape)].view(self.piece_shape)

    def owned(self, local: Tensor) -> list[Tensor]:
        """The parts of a local tensor that this rank answers for. Over all ranks, they hold each element once."""
        cut, dim = self.placement.cut, self.placement.dim
        is_tp_replica = cut is None and self.mesh["tp"].rank > 0
        if self.is_replica or is_tp_replica:
            return []
        if cut is None or cut.disjoint:
            return [local]
        if sum(length for _, length in self._owned_spans) in (0, self.piece_shape[dim]):
            return [local] if self._owned_spans else []
        mask = torch.zeros(self.piece_shape, dtype=torch.bool, device=local.device)
        for start, length in self._owned_spans:
            mask.narrow(dim, start, length).fill_(True)
        return [local.where(self.shard_of(mask), 0)]

    @functools.cached_property
    def _owned_spans(self) -> list[tuple[int, int]]:
        """Where pieces overlap: the start and length of each span of the cut dimension that this rank answers for."""
        assert self.placement.cut is not None
        held = self.placement.cut.over(self.shape[self.placement.dim])
        tp_rank = self.mesh["tp"].rank
        return [(held[tp_rank].position(start), stop - start) for start, stop in owners(held)[tp_rank]]


@dataclass(frozen=True)
class ExpertLayout(Layout):
    """Of a weight whose first dimension counts experts. ep deals those out, and ZeRO shards a rank's experts further.

    ``shards`` counts both, so a shard is still one span of the flattened piece.
    """

    @property
    def is_dealt_over_tp(self) -> bool:
        """Whether the ranks of a tp group hold different experts, and not parts of the same."""
        return self.placement.cut is not None and self.placement.dim == 0

    @property
    def own_experts(self) -> range:
        """Among those of the piece."""
        return experts_of(self.mesh.ep.rank, self.mesh.ep.size, self.piece_shape[0])

    @functools.cached_property
    def for_zero(self) -> Layout:
        """To ZeRO, this rank's experts are a weight of their own."""
        assert self.mesh.of_experts is not None
        count, placement = len(self.own_experts), self.placement
        if self.is_dealt_over_tp:
            count *= self.mesh["tp"].size
            placement = place(deal(count, self.mesh["tp"].size))
        shape = (count, *self.shape[1:])
        shards = self.shards // self.mesh.ep.size
        return Layout(self.name, shape, placement, self.mesh.of_experts, shards, is_optional=self.is_optional)

    @functools.cached_property
    def _division(self) -> tuple[object, ...]:
        return self.shape, self.placement, self.shards, self.mesh.sizes, self.holders, self.mesh.ep.size

    @functools.cached_property
    def _row(self) -> tuple[int, ...]:
        return self.for_zero.local_shape[1:]

    @functools.cached_property
    def stride(self) -> int:
        return self.for_zero.stride

    def span(self, dp_rank: int | None = None) -> slice:
        before = self.own_experts.start * math.prod(self.piece_shape[1:])
        within = self.for_zero.span(dp_rank)
        return slice(0, 0) if self.is_elsewhere else slice(before + within.start, before + within.stop)

    def _piece_in_stage(self, local: Tensor) -> Tensor:
        ep = self.mesh.ep
        counts = [len(experts_of(rank, ep.size, self.piece_shape[0])) for rank in range(ep.size)]
        elements = math.prod(self.piece_shape[1:])  # of one expert
        rows = _gather_padded(self.for_zero.piece_from(local), max(counts) * elements, ep)
        parts = [row[: count * elements] for row, count in zip(rows, counts, strict=True)]
        return torch.cat(parts).view(self.piece_shape)


def experts_of(rank: int, ranks: int, experts: int) -> range:
    """The experts of one rank of an ep group. Expert ``e`` belongs to rank ``e * ranks // experts``."""
    return range(divide_rounding_up(rank * experts, ranks), divide_rounding_up((rank + 1) * experts, ranks))


def _gather_padded(mine: Tensor, length: int, axis: Axis) -> Tensor:
    """A row of this length for each rank, which begins with its elements."""
    rows = mine.new_empty(axis.size, length)
    padded = torch.nn.functional.pad(mine.reshape(-1), (0, length - mine.numel()))
    dist.all_gather(list(rows), padded, axis.group_for(mine))
    return rows


@functools.cache
def _indices(placement: Placement, shape: tuple[int, ...], tp_rank: int, device: torch.device) -> Tensor:
    assert placement.cut is not None
    spans = placement.cut.over(shape[placement.dim])[tp_rank]
    with torch.inference_mode(False):
        return torch.cat([torch.arange(start, stop, device=device) for start, stop in spans])


def keep_own_shard(parameter: Tensor, layout: Layout) -> None:
    """Replace the values of a whole parameter by this rank's."""
    shard = layout.local_of(parameter.data).clone(memory_format=torch.contiguous_format)
    if parameter.requires_grad:  # in torch 2.11, only a new type makes autograd forget the gradient's old shape
        parameter.data = shard.new_empty(0, dtype=torch.complex64)
    parameter.data = shard


def mark_as_packed(parameter: Any) -> Any:
    """These bytes stand for a quantized weight. They are split like one, although they can have no gradient."""
    vars(parameter)["is_packed_weight"] = True
    return parameter


def is_packed(parameter: Tensor) -> bool:
    return getattr(parameter, "is_packed_weight", False)


def layout_of(parameter: Tensor | None) -> Layout | None:
    return getattr(parameter, _ATTRIBUTE, None)


def own_shard(parameter: Any) -> Any:
    """The plain parameter that holds this rank's elements. Anything but a parallel model's parameter is its own."""
    return getattr(parameter, SHARD, parameter)


def face_of(shard: Any) -> Any:
    """The parameter that the script sees for a shard. The inverse of ``own_shard``."""
    reference = getattr(shard, FACE, None)
    return shard if reference is None else reference()
