"""Which elements of a parameter a rank holds."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .mesh import Ranks
from .passes.placement import WHOLE, Placement, owners
from .passes.redistribute import redistribute

_ATTRIBUTE = "_autotp_layout"


@dataclass(frozen=True)
class Layout:
    """The one description that the accessors and the gradient norm read. It fits gradients and moments too."""

    name: str
    shape: tuple[int, ...]
    placement: Placement
    ranks: Ranks

    def attach(self, parameter: Tensor) -> None:
        setattr(parameter, _ATTRIBUTE, self)

    def piece_of(self, whole: Tensor) -> Tensor:
        return redistribute(whole, WHOLE, self.placement, self.ranks.tp)

    def whole_from(self, piece: Tensor) -> Tensor:
        """Every rank must call this."""
        return redistribute(piece, self.placement, WHOLE, self.ranks.tp)

    def owned(self, piece: Tensor) -> list[Tensor]:
        """The parts of a piece that this rank answers for. Over all ranks, they hold each element once."""
        along, dim, rank = self.placement.cut, self.placement.dim, self.ranks.topology.tp_rank
        if along is None:
            return [piece] if rank == 0 else []
        if along.disjoint:
            return [piece]
        held = along.over(self.shape[dim])
        return [piece.narrow(dim, held[rank].position(start), stop - start) for start, stop in owners(held)[rank]]


def layout_of(parameter: Tensor) -> Layout | None:
    return getattr(parameter, _ATTRIBUTE, None)
