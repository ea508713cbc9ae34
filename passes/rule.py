"""What a sharding rule is: the factors of an op's dimensions, as in einsum."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from .call import Call, Spec
from .extents import Extent
from .placement import WHOLE, Cut, Placement, cut, place, reshaped
from .spans import Spans

Factor = Hashable
Slot = str | int  # an operand's name, or a result's position


@dataclass(frozen=True)
class Part:
    """A dimension that is not simply its factor: its index ``i`` stands for ``repeat`` indices from ``offset`` on."""

    factor: Factor
    offset: int = 0
    repeat: int = 1
    whole_blocks: bool = False  # a rank must hold all ``repeat`` indices or none
    tiled: bool = False  # instead, the dimension holds the whole factor several times over


Dims = Sequence[Factor | Part | None]  # ``None`` marks a dimension that is needed whole


@dataclass
class Rule:
    """An op may run on any cut of one factor, with each tensor cut along the dimension that carries it.

    Dimensions align from the right and those of size 1 broadcast. A tensor that is not listed is needed whole.
    """

    call: Call
    operands: Mapping[str, Dims]
    results: Sequence[Dims]
    linear: Sequence[Sequence[str]] = ()  # groups of operands in which the op is jointly linear
    summed: Collection[Factor] = ()  # cut along these, results that lack the factor are partial sums
    apart: Collection[Factor] = ()  # the same, but only for disjoint cuts and with no operand partial
    coupled: Collection[Factor] = ()  # cut along these, the local op communicates by itself
    idempotent: bool = False  # a coupled op may meet an index on several ranks, as a maximum may
    ignored: Collection[str] = ()  # only their type and device are read
    pinned: str | None = None  # the op must be cut as this operand already is
    _axes: dict[Slot, dict[Factor, tuple[int, Part]]] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.summed, self.apart, self.coupled, self._axes = set(self.summed), set(self.apart), set(self.coupled), {}
        listed: list[tuple[Slot, Dims]] = [*self.operands.items(), *enumerate(self.results)]
        for slot, dims in listed:
            if spec := self.spec(slot):
                axes = self._axes[slot] = {}
                for dim, entry in zip(reversed(range(spec.ndim)), reversed(dims), strict=False):
                    part = entry if isinstance(entry, Part) else Part(entry)
                    window = isinstance(entry, Part) and entry.repeat == 1
                    if entry is not None and (window or spec.shape[dim] != 1):
                        axes[part.factor] = (dim, part)
        present = ([name for name in group if name in self.call.operands] for group in self.linear)
        self.linear = [g for g in present if g and all(self.call.operands[n].dtype.is_floating_point for n in g)]

    def __str__(self) -> str:
        def show(slot: Slot) -> str:
            spec, by_dim = self.spec(slot), dict(self._axes.get(slot, {}).values())
            return "".join(str(by_dim[d].factor) if d in by_dim else "." for d in range(spec.ndim if spec else 0))

        return f"{','.join(map(show, self.call.operands))}->{','.join(map(show, range(len(self.call.results))))}"

    def spec(self, slot: Slot) -> Spec | None:
        if isinstance(slot, str):
            return self.call.operands.get(slot)
        return self.call.results[slot] if slot < len(self.call.results) else None

    def dim_of(self, slot: Slot, factor: Factor) -> int | None:
        axis = self._axes.get(slot, {}).get(factor)
        return axis[0] if axis else None

    def lift(self, slot: Slot, placement: Placement, holes: bool = False) -> tuple[Factor, Cut] | None:
        """The cut of a factor that a tensor's placement stands for.

        What lies outside the tensor goes to every rank, or with ``holes`` to none.
        """
        for factor, (dim, part) in self._axes.get(slot, {}).items():
            if placement.cut is None or dim != placement.dim or part.tiled:
                continue
            length, total = self._length(slot, dim), self._extent(factor)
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
        if factor not in self._axes.get(slot, {}):
            return WHOLE
        dim, part = self._axes[slot][factor]
        length, total = self._length(slot, dim), self._extent(factor)
        if total is None or length == total or part.tiled:
            return place(along, dim)
        inside = Spans.span(0, length * part.repeat)
        pieces = tuple(piece.shift(-part.offset) & inside for piece in along.over(total))
        projected = tuple(piece.coarsen(part.repeat) for piece in pieces)
        if part.whole_blocks:
            if any(blocks.scale(part.repeat) != piece for piece, blocks in zip(pieces, projected, strict=True)):
                return None
        elif part.repeat > 1:  # kernels pair heads by position, so each of a rank's groups must be equally full
            for piece, groups in zip(pieces, projected, strict=True):
                blocks = (Spans.span(k, k + 1).scale(part.repeat) for span in groups for k in range(*span))
                if len({(piece & block).count for block in blocks}) > 1:
                    return None
        return place(cut(length, projected), dim) if length else WHOLE

    def _length(self, slot: Slot, dim: int) -> Extent:
        spec = self.spec(slot)
        assert spec is not None
        return spec.shape[dim]

    def _extent(self, factor: Factor) -> int | None:
        """The factor's size, unless it is symbolic. Rules use :class:`Part` only where it is not."""
        found = [(slot, *axes[factor]) for slot, axes in self._axes.items() if factor in axes]
        lengths = [self._length(slot, dim) for slot, dim, part in found if not part.tiled]
        return max(lengths) if lengths and all(isinstance(length, int) for length in lengths) else None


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
        return (
            operand if operand and reshaped(operand, self.call.first.shape, self.call.result.shape) == result else None
        )
