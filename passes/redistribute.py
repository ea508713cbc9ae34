"""Turn a rank's piece of a tensor from one placement into another, with the least communication."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .extents import Extent
from .placement import PARTIAL, WHOLE, Cut, Pieces, Placement, align, owners, place
from .spans import Spans

Route = Literal["local", "all_reduce", "all_gather"]
_collectives = torch.ops._c10d_functional


@dataclass(frozen=True)
class Group:
    """The ranks that share a tensor. ``name`` is the process group's, as functional collectives take it."""

    name: str
    rank: int
    size: int
    chunks: int | None = None  # in which sequence parallelism deals the tokens; see ``chunked.py``

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every rank's ``x``."""
        x = x.contiguous()
        if x.device.type == "cpu" and x.dtype in (torch.bfloat16, torch.float16):  # gloo adds these one at a time
            if self.size == 2:
                return x + self._swap(x)
            return self.all_reduce(x.float()).to(x.dtype)
        return _collectives.wait_tensor(_collectives.all_reduce(x, "sum", self.name))

    def _swap(self, x: Tensor) -> Tensor:
        """The ``x`` of the other rank of two."""
        counts = [0, 1] if self.rank == 0 else [1, 0]  # the rows sent to each rank, and received from it
        return _collectives.wait_tensor(_collectives.all_to_all_single(x[None], counts, counts, self.name))[0]

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's ``x``, stacked along a new first dimension."""
        return _collectives.wait_tensor(_collectives.all_gather_into_tensor(x.contiguous()[None], self.size, self.name))


@dataclass(frozen=True)
class _Move:
    """One move within a dimension read as ``(outer, size, inner)``: rank ``r`` goes from ``have[r]`` to ``want[r]``."""

    route: Route
    dim: int
    size: int
    inner: Extent
    have: Pieces
    want: Pieces
    keep: Pieces  # local: what stays non-zero. all_reduce: what is summed. all_gather: what each rank supplies

    @property
    def longest(self) -> int:
        """How many indices each rank puts into the collective, with padding."""
        return max(piece.count for piece in self.keep)


@functools.lru_cache(maxsize=4096)
def _steps(source: Placement, target: Placement, ranks: int) -> tuple[_Move, ...]:
    if source == target:
        return ()
    frame = _common_frame(source, target, ranks)
    if frame is None:
        middle = PARTIAL if source.partial and target.partial else WHOLE
        return _steps(source, middle, ranks) + _steps(middle, target, ranks)
    dim, before, after = frame
    have, want = before.pieces, after.pieces

    def step(route: Route, keep: Pieces) -> tuple[_Move, ...]:
        return (_Move(route, dim, before.size, before.inner, have, want, keep),)

    staying = tuple(held & wanted for held, wanted in zip(have, want, strict=True))
    if target.partial:
        if source.partial and staying == have:  # no term is lost
            return step("local", have)
        if not source.partial and Spans.union(staying).count == before.size:  # one copy of each index is its term
            return step("local", owners(staying))
        copies = place(target.cut, target.dim)
        return _steps(source, copies, ranks) + _steps(copies, target, ranks)
    if source.partial:
        return step("all_reduce", (_wanted_from_others(have, want),) * ranks)
    if staying == want:
        return step("local", want)
    return step("all_gather", owners(have))


def _wanted_from_others(have: Pieces, want: Pieces) -> Spans:
    """The indices that some rank wants and of which another rank has a term."""
    needed = Spans()
    for rank, wanted in enumerate(want):
        needed |= wanted & Spans.union(have[:rank] + have[rank + 1 :])
    return needed


def _common_frame(source: Placement, target: Placement, ranks: int) -> tuple[int, Cut, Cut] | None:
    """One dimension, and both placements as cuts of it with the same size and unit. ``None`` if there is none."""

    def everything(size: int, inner: Extent) -> Cut:
        return Cut(size, inner, (Spans.span(0, size),) * ranks)

    if source.cut and target.cut:
        aligned = align(source.cut, target.cut) if source.dim == target.dim else None
        return (source.dim, *aligned) if aligned else None
    if source.cut:
        return source.dim, source.cut, everything(source.cut.size, source.cut.inner)
    if target.cut:
        return target.dim, everything(target.cut.size, target.cut.inner), target.cut
    return 0, everything(1, 1), everything(1, 1)


def routes(source: Placement, target: Placement, ranks: int) -> list[Route]:
    """The collectives that :func:`redistribute` would issue."""
    return [step.route for step in _steps(source, target, ranks) if step.route != "local"]


def payloads(source: Placement, target: Placement, ranks: int) -> list[tuple[Route, Fraction]]:
    """Those collectives, each with the share of the whole tensor that a rank puts in."""
    shares: list[tuple[Route, Fraction]] = []
    for step in _steps(source, target, ranks):
        if step.route != "local":
            shares.append((step.route, Fraction(step.longest, step.size)))
    return shares


class _HeldIndices(NamedTuple):
    """A tensor that holds the indices ``held``, packed together, of which ``taken`` are to be used."""

    tensor: Tensor
    held: Spans
    taken: Spans


def redistribute(
    x: Tensor, source: Placement, target: Placement, group: Group, evaluate: Callable[[Extent], Any] = int
) -> Tensor:
    """This rank's piece under ``target``. ``evaluate`` gives the traced value of a symbolic size."""
    for step in _steps(source, target, group.size):
        if step.size > 1:
            unflattened = x.unflatten(step.dim, (-1, step.have[group.rank].count, evaluate(step.inner)))
            moved = _assemble(step.want[group.rank], _fetch(unflattened, step, group), step.dim + 1)
            x = moved.flatten(step.dim, step.dim + 2)
        elif step.route == "all_reduce":  # from partial to whole
            x = group.all_reduce(x)
        else:  # from whole to partial
            x = _zero_unless(x, bool(step.keep[group.rank]))
    return x


def _fetch(x: Tensor, step: _Move, group: Group) -> list[_HeldIndices]:
    """Make the step's collective, if it has one, and say where this rank finds what it wants."""
    have, want, keep = step.have[group.rank], step.want[group.rank], step.keep[group.rank]
    dim = step.dim + 1
    if step.route == "local":
        if keep:
            return [_HeldIndices(x, have, keep)]
        return [_HeldIndices(_zero_unless(x, False), have, have & want)]
    if step.route == "all_reduce":
        total = group.all_reduce(_assemble(keep, [_HeldIndices(x, have, have & keep)], dim))
        return [_HeldIndices(total, keep, want & keep), _HeldIndices(x, have, want - keep)]
    padding = Spans.span(step.size, step.size + step.longest - keep.count)
    stacked = group.all_gather(_assemble(keep | padding, [_HeldIndices(x, have, keep)], dim))
    return [_HeldIndices(stacked[rank], piece, piece & want) for rank, piece in enumerate(step.keep)]


def _zero_unless(x: Tensor, keep: bool) -> Tensor:
    # Every rank's graph keeps its dependence on x, so that all of them schedule the same collectives.
    return torch.where(torch.full((), keep, device=x.device), x, 0)


def _assemble(want: Spans, sources: list[_HeldIndices], dim: int) -> Tensor:
    """Pack the indices ``want`` along ``dim``. Those that no source supplies are zero."""
    blocks = {}  # by their first index
    for tensor, held, taken in sources:
        for start, stop in taken:
            blocks[start] = tensor.narrow(dim, held.position(start), stop - start)
    like = sources[0].tensor
    for start, stop in want - Spans.union(source.taken for source in sources):
        blocks[start] = like.new_zeros((*like.shape[:dim], stop - start, *like.shape[dim + 1 :]))
    ordered = [blocks[start] for start in sorted(blocks)]
    return ordered[0] if len(ordered) == 1 else torch.cat(ordered, dim)
