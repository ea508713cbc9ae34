"""What a sharding rule is: the factors of an op's dimensions, as in einsum."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..call import Call, Spec
from ..extents import Extent
from ..placement import WHOLE, Cut, Placement, cut, place, reshaped
from ..spans import Spans

Factor = Hashable
Slot = str | int  # an operand's name, or a result's position


@dataclass(frozen=True)
class Part:
    """A dimension that is not simply its factor, as that of a slice or of grouped key heads is not.

    Each of its indices stands for ``repeat`` of the factor's, and the first of those is ``offset``.
    """

    factor: Factor
    offset: int = 0
    repeat: int = 1
    whole_blocks: bool = False  # a rank must hold all ``repeat`` indices or none
    tiled: bool = False  # instead, the dimension holds the whole factor several times over


Dims = Sequence[Factor | Part | None]  # ``None`` marks a dimension that is needed whole


class _Carrier(NamedTuple):
    """The dimension of one tensor that carries a factor."""

    dim: int
    part: Part


@dataclass
class Rule:
    """Says along which dimensions one call of an op can run on pieces.

    The op may run on any cut of one factor, with each tensor cut along the dimension that carries it.
    Dimensions align from the right and those of size 1 broadcast. A tensor that is not listed is needed whole.

    Where a result lacks an operand's factor, the rule must say whether the ranks then hold terms of it or copies.
    If it does not say, that factor is never cut: a forgotten sum costs a gather, and not a wrong gradient.
    """

    call: Call
    operands: Mapping[str, Dims]
    results: Sequence[Dims]
    linear: Sequence[Sequence[str]] = ()  # groups of operands in which the op is jointly linear
    summed: Collection[Factor] = ()  # cut along these, results that lack the factor are partial sums
    apart: Collection[Factor] = ()  # the same, but only for disjoint cuts and with no operand partial
    copied: Collection[Factor] = ()  # cut along these, results that lack the factor are the same on every rank
    coupled: Collection[Factor] = ()  # cut along these, the local op communicates by itself
    idempotent: bool = False  # a coupled op may meet an index on several ranks, as a maximum may
    rounds: bool = False  # it is linear only in parts of an operand, as rounded terms would not add up
    ignored: Collection[str] = ()  # only their type and device are read
    pinned: str | None = None  # the op must be cut as this operand already is
    blocks: Mapping[Any, Extent] = field(default_factory=dict)  # a rank must hold such a factor in blocks of this size
    _carriers: dict[Slot, dict[Factor, _Carrier]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.summed, self.apart, self.coupled = set(self.summed), set(self.apart), set(self.coupled)
        self._carriers = {}
        listed: list[tuple[Slot, Dims]] = [*self.operands.items(), *enumerate(self.results)]
        for slot, dims in listed:
            if spec := self.spec(slot):
                self._carriers[slot] = _find_carriers(spec, dims)
        for factor in self._unexplained_factors():
            for carriers in self._carriers.values():
                carriers.pop(factor, None)
        self.linear = self._usable_linear_groups()

    def _unexplained_factors(self) -> set[Factor]:
        """The operands' factors that a result lacks, or has only in groups, though the rule does not say why."""
        factors = {factor for name in self.operands for factor in self._carriers.get(name, {})}
        factors -= {*self.summed, *self.apart, *self.copied, *self.coupled}
        unexplained = set()
        for index, spec in enumerate(self.call.results):
            if spec and spec.numel and spec.dtype.is_floating_point:  # seeds and workspaces are whole numbers
                carriers = self._carriers.get(index, {})
                unexplained |= {each for each in factors if each not in carriers or _is_grouped(carriers[each].part)}
        return unexplained

    def _usable_linear_groups(self) -> list[list[str]]:
        """Only operands that were given, and only floating-point ones, can be partial."""
        groups = []
        for group in self.linear:
            given = [name for name in group if name in self.call.operands]
            if given and all(self.call.operands[name].dtype.is_floating_point for name in given):
                groups.append(given)
        return groups

    def __str__(self) -> str:
        operands = ",".join(self._show(name) for name in self.call.operands)
        results = ",".join(self._show(index) for index in range(len(self.call.results)))
        return f"{operands}->{results}"

    def _show(self, slot: Slot) -> str:
        spec = self.spec(slot)
        symbols = ["_"] * spec.ndim if spec else []
        for factor, carrier in self._carriers.get(slot, {}).items():
            symbols[carrier.dim] = str(factor)
        return "".join(symbols)

    def spec(self, slot: Slot) -> Spec | None:
        if isinstance(slot, str):
            return self.call.operands.get(slot)
        return self.call.results[slot] if slot < len(self.call.results) else None

    def dim_of(self, slot: Slot, factor: Factor) -> int | None:
        """The tensor's dimension that carries the factor, if it has one."""
        carrier = self._carriers.get(slot, {}).get(factor)
        return carrier.dim if carrier else None

    def factor_at(self, slot: Slot, dim: int) -> Factor | None:
        """The factor that a tensor's dimension carries, if it has one."""
        return next((factor for factor, carrier in self._carriers.get(slot, {}).items() if carrier.dim == dim), None)

    def repeats(self, factor: Factor) -> dict[Slot, int] | None:
        """For each tensor that has the factor, how many of the factor's indices one of its own stands for.

        ``None`` unless each of them has all of the factor, and has it once.
        """
        if self.blocks.get(factor, 1) != 1:
            return None
        repeats, lengths = {}, set()
        for slot, carriers in self._carriers.items():
            if factor in carriers:
                dim, part = carriers[factor]
                if part.offset or part.tiled or part.whole_blocks:
                    return None
                repeats[slot] = part.repeat
                lengths.add(self._length(slot, dim) * part.repeat)
        return repeats if len(lengths) == 1 else None

    def lift(self, slot: Slot, placement: Placement, holes: bool = False) -> tuple[Factor, Cut] | None:
        """The cut of a factor that a tensor's placement stands for.

        What lies outside the tensor goes to every rank, or with ``holes`` to none.
        """
        for factor, (dim, part) in self._carriers.get(slot, {}).items():
            if placement.cut is None or dim != placement.dim or part.tiled:
                continue
            length = self._length(slot, dim)
            total = self._extent(factor)
            if total is None or length == total:
                return factor, placement.cut
            inside = Spans.span(part.offset, part.offset + length * part.repeat)
            outside = Spans() if holes else Spans.span(0, total) - inside
            pieces = (piece.scale(part.repeat).shift(part.offset) | outside for piece in placement.cut.over(length))
            lifted = cut(total, tuple(pieces))
            return (factor, lifted) if lifted else None
        return None

    def project(self, slot: Slot, factor: Factor, along: Cut) -> Placement | None:
        """A tensor's placement when ``factor`` is cut ``along``; ``None`` if the op cannot run that way."""
        if factor not in self._carriers.get(slot, {}):
            return WHOLE
        dim, part = self._carriers[slot][factor]
        length = self._length(slot, dim)
        total = self._extent(factor)
        if (block := self.blocks.get(factor, 1)) != 1:
            whole = Part(factor, repeat=int(block), whole_blocks=True)
            if total is None or not all(_fits_blocks(piece, whole) for piece in along.over(total)):
                return None
        if total is None or length == total or part.tiled:
            return place(along, dim)
        inside = Spans.span(0, length * part.repeat)
        pieces = [piece.shift(-part.offset) & inside for piece in along.over(total)]
        if not all(_fits_blocks(piece, part) for piece in pieces):
            return None
        if length == 0:
            return WHOLE
        return place(cut(length, tuple(piece.coarsen(part.repeat) for piece in pieces)), dim)

    def _length(self, slot: Slot, dim: int) -> Extent:
        spec = self.spec(slot)
        assert spec is not None
        return spec.shape[dim]

    def _extent(self, factor: Factor) -> int | None:
        """The factor's size, unless it is symbolic. Rules use :class:`Part` only where it is not."""
        lengths = []
        for slot, carriers in self._carriers.items():
            if factor in carriers and not carriers[factor].part.tiled:
                lengths.append(self._length(slot, carriers[factor].dim))
        if not lengths or not all(isinstance(length, int) for length in lengths):
            return None
        return max(lengths)


def _find_carriers(spec: Spec, dims: Dims) -> dict[Factor, _Carrier]:
    carriers = {}
    for dim, entry in zip(reversed(range(spec.ndim)), reversed(dims), strict=False):
        part = entry if isinstance(entry, Part) else Part(entry)
        is_window = isinstance(entry, Part) and entry.repeat == 1  # a slice of length 1 does not broadcast
        if entry is not None and (is_window or spec.shape[dim] != 1):
            carriers[part.factor] = _Carrier(dim, part)
    return carriers


def _is_grouped(part: Part) -> bool:
    """Whether ranks with different indices of the factor may hold the same index of this dimension."""
    return part.repeat > 1 and not part.whole_blocks


def _fits_blocks(piece: Spans, part: Part) -> bool:
    """Whether a rank can hold this piece of a factor whose indices the tensor has in blocks of ``part.repeat``."""
    blocks = piece.coarsen(part.repeat)
    if part.whole_blocks:
        return blocks.scale(part.repeat) == piece
    if part.repeat == 1:
        return True
    # Kernels pair heads by position, so each of a rank's groups must be equally full.
    counts = set()
    for start, stop in blocks:
        for block in range(start, stop):
            counts.add((piece & Spans.span(block, block + 1).scale(part.repeat)).count)
    return len(counts) <= 1


class Reshape(Rule):
    """The rule of a reshape. Its factors are the result's dimensions, located in the operand by position in memory."""

    def __init__(self, call: Call) -> None:
        super().__init__(call, {}, [range(call.result.ndim)], linear=[["self"]])

    def dim_of(self, slot: Slot, factor: Factor) -> int | None:
        return super().dim_of(0, factor)

    def lift(self, slot: Slot, placement: Placement, holes: bool = False) -> tuple[Factor, Cut] | None:
        moved = placement if slot == 0 else reshaped(placement, self.call.first.shape, self.call.result.shape)
        return (moved.dim, moved.cut) if moved and moved.cut else None

    def project(self, slot: Slot, factor: Factor, along: Cut) -> Placement | None:
        assert isinstance(factor, int)
        result = place(along, factor)
        if slot == 0:
            return result
        operand = reshaped(result, self.call.result.shape, self.call.first.shape)
        if operand is None or reshaped(operand, self.call.first.shape, self.call.result.shape) != result:
            return None  # the operand's pieces would hold more than the result's
        return operand
