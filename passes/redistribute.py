"""Turn a rank's piece of a tensor from one placement into another, with the least communication."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Literal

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
        if x.device.type == "cpu" and x.dtype in (torch.bfloat16, torch.float16):  # gloo adds these one at a time
            x = x.contiguous()
            return x + self._swap(x) if self.size == 2 else self.all_reduce(x.float()).to(x.dtype)
        return _collectives.wait_tensor(_collectives.all_reduce(x.contiguous(), "sum", self.name))

    def _swap(self, x: Tensor) -> Tensor:
        """The ``x`` of the other rank of two."""
        counts = [self.rank, 1 - self.rank]
        return _collectives.wait_tensor(_collectives.all_to_all_single(x[None], counts, counts, self.name))[0]

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's ``x``, stacked along a new first dimension."""
        return _collectives.wait_tensor(_collectives.all_gather_into_tensor(x.contiguous()[None], self.size, self.name))


@dataclass(frozen=True)
class _Step:
    """One move within a dimension read as ``(outer, size, inner)``: rank ``r`` goes from ``have[r]`` to ``want[r]``."""

    route: Route
    dim: int
    size: int
    inner: Extent
    have: Pieces
    want: Pieces
    keep: Pieces  # local: what stays non-zero. all_reduce: what is summed. all_gather: what each rank supplies


@functools.lru_cache(maxsize=4096)
def _steps(source: Placement, target: Placement, ranks: int) -> tuple[_Step, ...]:
    if source == target:
        return ()
    frame = _common_frame(source, target, ranks)
    if frame is None:
        middle = PARTIAL if source.partial and target.partial else WHOLE
        return _steps(source, middle, ranks) + _steps(middle, target, ranks)
    dim, (before, after) = frame
    have, want = before.pieces, after.pieces

    def step(route: Route, keep: Pieces) -> tuple[_Step, ...]:
        return (_Step(route, dim, before.size, before.inner, have, want, keep),)

    both = tuple(a & b for a, b in zip(have, want, strict=True))
    if target.partial:
        keep = have if source.partial else owners(both)
        if both == have if source.partial else Spans.union(keep).count == before.size:
            return step("local", keep)
        copies = place(target.cut, target.dim)
        return _steps(source, copies, ranks) + _steps(copies, target, ranks)
    if source.partial:
        others = [Spans.union(have[:rank] + have[rank + 1 :]) for rank in range(ranks)]
        return step("all_reduce", (Spans.union(a & b for a, b in zip(want, others, strict=True)),) * ranks)
    return step("local", want) if both == want else step("all_gather", owners(have))


def _common_frame(source: Placement, target: Placement, ranks: int) -> tuple[int, tuple[Cut, Cut]] | None:
    def everything(like: Cut) -> Cut:
        return Cut(like.size, like.inner, (Spans.span(0, like.size),) * ranks)

    if source.cut and target.cut:
        aligned = align(source.cut, target.cut) if source.dim == target.dim else None
        return (source.dim, aligned) if aligned else None
    if source.cut:
        return source.dim, (source.cut, everything(source.cut))
    if target.cut:
        return target.dim, (everything(target.cut), target.cut)
    return 0, (everything(Cut(1, 1, ())),) * 2


def routes(source: Placement, target: Placement, ranks: int) -> list[Route]:
    """The collectives that :func:`redistribute` would issue."""
    return [step.route for step in _steps(source, target, ranks) if step.route != "local"]


def payloads(source: Placement, target: Placement, ranks: int) -> list[tuple[Route, Fraction]]:
    """The same, each with the share of the whole tensor that a rank puts in."""
    steps = (step for step in _steps(source, target, ranks) if step.route != "local")
    return [(step.route, Fraction(max(piece.count for piece in step.keep), step.size)) for step in steps]


def redistribute(
    x: Tensor, source: Placement, target: Placement, group: Group, evaluate: Callable[[Extent], Any] = int
) -> Tensor:
    """This rank's piece under ``target``. ``evaluate`` gives the traced value of a symbolic size."""
    for step in _steps(source, target, group.size):
        have, want, keep = step.have[group.rank], step.want[group.rank], step.keep[group.rank]
        if step.size == 1:  # between whole and partial
            x = group.all_reduce(x) if step.route == "all_reduce" else _zero_unless(x, bool(keep))
            continue
        axis = step.dim + 1
        x = x.unflatten(step.dim, (-1, have.count, evaluate(step.inner)))
        if step.route == "local":
            parts = [(have, keep, x)] if keep else [(have, have & want, _zero_unless(x, False))]
        elif step.route == "all_reduce":
            total = group.all_reduce(_assemble(keep, [(have, have & keep, x)], axis))
            parts = [(keep, want & keep, total), (have, want - keep, x)]
        else:
            longest = max(piece.count for piece in step.keep)
            padding = Spans.span(step.size, step.size + longest - keep.count)
            stacked = group.all_gather(_assemble(keep | padding, [(have, keep, x)], axis))
            parts = [(piece, piece & want, stacked[rank]) for rank, piece in enumerate(step.keep)]
        x = _assemble(want, parts, axis).flatten(step.dim, step.dim + 2)
    return x


def _zero_unless(x: Tensor, keep: bool) -> Tensor:
    # Every rank's graph keeps its dependence on x, so that all of them schedule the same collectives.
    return torch.where(torch.full((), keep, device=x.device), x, 0)


def _assemble(want: Spans, parts: list[tuple[Spans, Spans, Tensor]], axis: int) -> Tensor:
    """Pack the indices ``want``. A part is what a tensor holds, what to take from it, and the tensor; gaps are zero."""
    like = parts[0][2]
    blocks = [
        (start, tensor.narrow(axis, held.position(start), stop - start))
        for held, taken, tensor in parts
        for start, stop in taken
    ]
    for start, stop in want - Spans.union(taken for _, taken, _ in parts):
        blocks.append((start, like.new_zeros((*like.shape[:axis], stop - start, *like.shape[axis + 1 :]))))
    ordered = [block for _, block in sorted(blocks, key=lambda entry: entry[0])]
    return ordered[0] if len(ordered) == 1 else torch.cat(ordered, axis)
